"""Arithmetic on sizes, on Python numbers and lists. A node runs so when its inputs are on the host or constant."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from torch import Tensor

from graph_transformers.facts import facts
from ortmodule.graph.values import (
    DOUBLE,
    HOST,
    INT64,
    TORCH_DTYPES,
    device_of,
    dtype_of,
    inputs_of,
    operator_of,
    rank_of,
    shape_of,
)
from ortmodule.operators.table import kernel, no_gradient, traits, traits_of


@kernel("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> list[int]:
    return list(x.shape[start:end])


@kernel("Size")
def size(x: Tensor) -> int:
    return math.prod(x.shape)


@kernel("ortmodule::Item")
def item(x: Tensor) -> Any:
    return x.item()


_ON_HOST = {"Shape", "Size", "ortmodule::Item"}
no_gradient(*_ON_HOST)
traits("Shape", "Size", importable=True)
traits("ortmodule::Item", needs_host=True)


def place_on_host(graph: ir.Graph) -> None:
    """Mark the values that are computed from sizes alone."""
    for node in graph:
        operator, output = operator_of(node), node.outputs[0] if node.outputs else None
        if output is None or output.is_graph_output() or operator == "Identity":
            continue
        exact = output.dtype in (INT64, DOUBLE) or (operator == "Cast" and dtype_of(output).is_floating_point())
        from_sizes = can_run_on_host(node) and any(device_of(value) == HOST for value in inputs_of(node))
        if operator in _ON_HOST or (from_sizes and exact and rank_of(output) <= 1):
            facts(output).device = HOST


def can_run_on_host(node: ir.Node) -> bool:
    return traits_of(node).on_host is not None and all(
        device_of(value) == HOST or value.const_value is not None for value in inputs_of(node)
    )


def as_expression(node: ir.Node, operands: list[str]) -> str | None:
    """The commonest nodes on the host, in Python. Between kernels, which empty the caches, a call is slow."""
    result, given = node.outputs[0], inputs_of(node)
    if node.op_type == "Shape":
        return f"[*{operands[0]}.shape[{node.attributes.get_int('start', 0)}:{node.attributes.get_int('end')}]]"
    if node.op_type in _LIST_EXPRESSIONS:
        return _LIST_EXPRESSIONS[node.op_type](operands)
    if any(shape_of(value) not in ((), (1,)) for value in given):
        return None
    numbers = [f"{text}[0]" if rank_of(value) else text for text, value in zip(operands, given)]
    if node.op_type == "Cast":
        number = f"{'float' if dtype_of(result).is_floating_point() else 'int'}({numbers[0]})"
    elif node.op_type in _SIGNS:
        number = _SIGNS[node.op_type].join(numbers)
    else:
        return None
    return f"[{number}]" if rank_of(result) else number


_SIGNS = {"Add": " + ", "Sub": " - ", "Mul": " * "}
_LIST_EXPRESSIONS: dict[str, Callable[[list[str]], str]] = {
    "Squeeze": lambda operands: f"{operands[0]}[0]",
    "Unsqueeze": lambda operands: f"[{operands[0]}]",
    "Concat": " + ".join,
}


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        if list not in map(type, operands):
            return function(*operands)
        columns = [x if isinstance(x, list) else [x] for x in operands]
        length = max(map(len, columns))
        return [function(*row) for row in zip(*(x * length if len(x) == 1 else x for x in columns))]

    return apply


def _divide(a: Any, b: Any) -> Any:
    return a / b if isinstance(a, float) else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _cast(x: Any, *, to: int) -> Any:
    return _elementwise(float if TORCH_DTYPES[to].is_floating_point else int)(x)


def _gather(x: list[Any], index: Any, *, axis: int = 0) -> Any:
    return _elementwise(x.__getitem__)(index)


def _slice(x: list[Any], starts: list[int], ends: list[int], _: Any = None, steps: list[int] | None = None) -> Any:
    return x[starts[0] : ends[0] : steps[0] if steps else 1]


_SCALAR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": operator.mod,
    "Pow": operator.pow,
    "Neg": operator.neg,
    "Abs": abs,
    "Max": max,
    "Min": min,
    "Sqrt": math.sqrt,
    "Floor": lambda x: float(math.floor(x)),
    "Ceil": lambda x: float(math.ceil(x)),
}
_LIST_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Cast": _cast,
    "Squeeze": lambda x, axes=None: x[0],
    "Unsqueeze": lambda x, axes: [x],
    "Concat": lambda *parts, axis: functools.reduce(operator.add, parts),
    "Gather": _gather,
    "Slice": _slice,
}
for _name, _function in _SCALAR_FUNCTIONS.items():
    traits(_name, on_host=_elementwise(_function))
for _name, _function in _LIST_FUNCTIONS.items():
    traits(_name, on_host=_function)
