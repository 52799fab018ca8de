"""Transposes, casts, biases and running sums go into matrix products; weight casts go into convolutions too."""

from collections.abc import Container, Sequence

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.inference import constant_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.neighbours import added_to, only_user, replace, source_of
from ortmodule.graph.values import (
    FLOAT,
    HALVES,
    attributes_of,
    device_of,
    dtype_of,
    inputs_of,
    operator_of,
    rank_of,
    shape_of,
)

_CASTING_READERS = ("Transpose", "MatMul", "Product", "Conv", "ConvInputGrad", "ConvWeightGrad")
_MOST_READERS = 4  # a weight that is read more often, as in a recurrent layer, is better cast once


def fold_product(node: ir.Node, computed: Container[ir.Value]) -> ir.Node:
    (a, transpose_a), (b, transpose_b) = _unwidened(*map(_untransposed, inputs_of(node)))
    result, addend = node.outputs[0], None
    if facts(result).is_gradient:
        result = _widened(result)
    found = added_to(result, computed)
    if found and shape_of(found[0])[-1:] == shape_of(result)[-1:]:
        addend, result = None if _is_zero(found[0]) else _uncast(found[0]), found[1]
    options = {"transA": int(transpose_a), "transB": int(transpose_b), "precision": int(dtype_of(node.outputs[0]))}
    return replace(node, "ortmodule::Product", [a, _uncast(b), addend], [result], **options)


def fold_convolution(node: ir.Node, _: Container[ir.Value]) -> ir.Node | None:
    operands, position = inputs_of(node), 1 if node.op_type == "Conv" else 2
    weight, result = operands[position], node.outputs[0]
    if rank_of(weight) != 4:
        return None
    if node.op_type != "ConvWeightGrad":
        weight = _uncast(weight)
    elif (result := _widened(result)) is not node.outputs[0]:  # of the weight it reads the shape and the result's type
        weight = Builder(node.graph, before=node).full(result, 0)  # type: ignore[arg-type]
    if weight is operands[position]:
        return None
    operands[position] = weight
    return replace(node, operator_of(node), operands, [result], **attributes_of(node))


def _untransposed(x: ir.Value) -> tuple[ir.Value, bool]:
    node, rank = x.producer(), rank_of(x)
    swap = [*range(rank - 2), rank - 1, rank - 2]
    if node is not None and operator_of(node) == "Transpose" and list(attributes_of(node).get("perm", ())) == swap:
        return inputs_of(node)[0], True
    return x, False


def _unwidened(*factors: tuple[ir.Value, bool]) -> Sequence[tuple[ir.Value, bool]]:
    """The bfloat16 factors, with whether they are transposed, of which both given ones are float32 copies."""
    narrow = []
    for x, is_transposed in factors:
        source = source_of(x, "Cast")
        if source is None or (source.dtype, x.dtype, device_of(x)) != (ir.DataType.BFLOAT16, FLOAT, "cpu"):
            return factors
        source, again = _untransposed(source)
        narrow.append((source, is_transposed != again))
    return narrow


def _is_zero(x: ir.Value) -> bool:
    while (source := source_of(x, "Expand") or source_of(x, "Slice")) is not None:
        x = source
    return (known := constant_of(x, 1)) is not None and not known.any()


def _uncast(x: ir.Value) -> ir.Value:
    """The float32 input that `x` is a 16-bit copy of, if the kernels had better read that; otherwise `x`."""
    source = source_of(x, "Cast")
    if source is None or (source.dtype, device_of(source)) != (FLOAT, "cpu") or x.dtype not in HALVES:
        return x
    readers = [
        *x.consumers(),
        *(n for t in x.consumers() if t.op_type == "Transpose" for n in t.outputs[0].consumers()),
    ]
    suits = rank_of(x) == 1 or all(reader.op_type in _CASTING_READERS for reader in readers)
    is_saved = x.is_graph_output() or any(
        reader.outputs[0].is_graph_output() for reader in readers if reader.op_type == "Transpose"
    )
    return source if source.is_graph_input() and suits and not is_saved and len(readers) <= _MOST_READERS else x


def _widened(result: ir.Value) -> ir.Value:
    """The float32 copy that is all a 16-bit result is needed for, or else the result."""
    cast = only_user(result, "Cast") if result.dtype in HALVES and device_of(result) == "cpu" else None
    return cast.outputs[0] if cast and cast.outputs[0].dtype == FLOAT else result
