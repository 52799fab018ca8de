"""Folds into a hand-written kernel the neighbours that it can do on its way, and tells the rules what they ask."""

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.predicates import predicate
from ortmodule.compiler.driver import rules
from ortmodule.graph.values import (
    FLOAT,
    HALVES,
    device_of,
    is_gpu,
    is_private,
    is_zero,
    operator_of,
    rank_of,
    shape_of,
    source_of,
)
from ortmodule.settings import Settings

_OPERANDS = {"ortmodule::Product": 3}  # their kernels take None for the last one
_CASTING_READERS = ("Transpose", "MatMul", "Product", "Conv", "ConvInputGrad", "ConvWeightGrad")
_MOST_READERS = 4  # a weight that is read more often, as in a recurrent layer, is better cast once


def fold_neighbours(graph: ir.Graph, settings: Settings) -> None:
    for node in graph if rules("ranges/rules")(graph, settings) else ():
        if count := _OPERANDS.get(operator_of(node)):
            node.resize_inputs(count)


predicate(is_private)
predicate(is_zero)


@predicate
def is_gradient(x: ir.Value) -> bool:
    return facts(x).is_gradient


@predicate
def is_flip(perm: tuple[int, ...]) -> bool:
    """Whether it swaps the last two axes, and no others."""
    return perm == (*range(len(perm) - 2), len(perm) - 1, len(perm) - 2)


@predicate
def moves_rows(rolled: ir.Value, axes: tuple[int, ...], parts: ir.Value, perm: tuple[int, ...], end: ir.Value) -> bool:
    """Whether a roll along `axes` and a transposition of `parts` leave the last axis alone, on the CPU."""
    width, *others = (shape_of(x)[-1] if rank_of(x) > 1 else 0 for x in (rolled, parts, end))
    is_kept = others == [width] * 2 and max(axes) < rank_of(rolled) - 1 and perm[-1] == len(perm) - 1
    return width != 0 and is_kept and not is_gpu(device_of(rolled)) and device_of(rolled) == "cpu"


@predicate
def is_widened(x: ir.Value, wide: ir.Value) -> bool:
    """From 16 bits to float32, which only the CPU's kernels can do on their way."""
    return x.dtype in HALVES and wide.dtype == FLOAT and not is_gpu(device_of(x)) and device_of(x) == "cpu"


@predicate
def can_widen(product: ir.Value, wide: ir.Value) -> bool:
    """On a GPU only a weight's gradient gains. The kernel that reads any other is better off with 16 bits."""
    if not is_gpu(device_of(product)):
        return is_widened(product, wide)
    return product.dtype in HALVES and wide.dtype == FLOAT and rank_of(wide) == 2 and _only_leaves(wide)


def _only_leaves(x: ir.Value) -> bool:
    while is_private(x) and (user := x.consumers()[0]).op_type in ("Identity", "Transpose", "Sum", "AddRows"):
        x = user.outputs[0]
    return x.is_graph_output()


@predicate
def adds_for_free(addend: ir.Value) -> bool:
    """cuBLAS adds a bias, or adds in place. It would copy any other addend, which a generated kernel need not."""
    is_running_sum = is_private(addend) and operator_of(addend.producer()) == "ortmodule::Product"
    return not is_gpu(device_of(addend)) or rank_of(addend) == 1 or is_running_sum or is_zero(addend)


@predicate
def can_add(term: ir.Value, x: ir.Value) -> bool:
    is_dense = term.const_value is None and not facts(term).sparse
    return is_dense and (term.dtype, device_of(term)) == (x.dtype, device_of(x))


@predicate
def uncast(x: ir.Value) -> ir.Value:
    """The float32 input that `x` is a 16-bit copy of, if the kernels had better read that; otherwise `x`."""
    cast, source = x.producer(), source_of(x, "Cast")
    if not (cast and source and source.is_graph_input() and is_widened(x, source)) or facts(cast).contested:
        return x
    views = [x, *(user.outputs[0] for user in x.consumers() if user.op_type == "Transpose")]
    readers = [reader for view in views for reader in view.consumers()]
    suits = rank_of(x) == 1 or all(reader.op_type in _CASTING_READERS for reader in readers)
    is_saved = any(view.is_graph_output() for view in views)
    return source if suits and not is_saved and len(readers) <= _MOST_READERS else x
