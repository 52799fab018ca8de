"""Finds gathers and scatters of rows in a forward graph, and joins `scatter(weight * gather(x))` into one node."""

from typing import Any, NamedTuple

import onnx_ir as ir

from graph_transformers.inference import constant_of
from graph_transformers.passes import remove_dead_nodes
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import (
    FLOAT,
    INT64,
    device_of,
    inputs_of,
    is_private,
    is_zero,
    operator_of,
    rank_of,
    shape_of,
    source_of,
)
from ortmodule.operators.aten import aten_name
from ortmodule.operators.edges import PROPAGATE
from ortmodule.settings import Settings
from ortmodule_kernels import edges


class _Take(NamedTuple):
    x: ir.Value
    source: ir.Value | None
    operator: str = "index_select"


class _Put(NamedTuple):
    base: ir.Value
    target: ir.Value  # one for each message; it may have further axes of size one
    messages: ir.Value
    operator: str


def fuse_message_passing(graph: ir.Graph, _: Settings) -> list[str]:
    fired = []
    for node in graph:
        if put := _put_of(node):
            g, y = Builder.beside(node), node.outputs[0]
            take, weight = _parts_of(put.messages)
            target, rows = g.reshape(put.target, shape_of(put.messages)[:1]), g.size(shape_of(y)[0])
            new = g.op(PROPAGATE, *take[:2], weight, target, rows, take=take.operator, put=put.operator, like=y)
            y.replace_all_uses_with(new if is_zero(put.base) else g.Add(put.base, new))
            fired.append("scatter_rows" if take.source is None else "message_passing")
    if has_scatters := bool(fired):  # without any, a Gather is an embedding, which has rewrites of its own
        remove_dead_nodes(graph)
    for node in graph:
        if node.outputs and (found := _take_of(y := node.outputs[0])) and (has_scatters or node.op_type != "Gather"):
            g = Builder.beside(node)
            operands = found.x, found.source, None, None, g.size(shape_of(y)[0])
            y.replace_all_uses_with(g.op(PROPAGATE, *operands, take=found.operator, put="index_add", like=y))
            fired.append("gather_rows")
    if fired:
        remove_dead_nodes(graph)
        edges.prepare()
    return fired


def _parts_of(messages: ir.Value) -> tuple[_Take, ir.Value | None]:
    """Where the messages come from, and their weight."""
    if is_private(messages) and (take := _take_of(messages)):
        return take, None
    if is_private(messages) and (node := messages.producer()) and operator_of(node) == "Mul":
        shape = shape_of(messages)
        for rows, weight in (inputs_of(node), inputs_of(node)[::-1]):
            fits = shape_of(rows) == shape and _is_rows(weight) and _is_by_head(shape_of(weight), shape)
            if fits and is_private(rows) and (take := _take_of(rows)):
                return take, weight
    return _Take(messages, None), None


def _take_of(y: ir.Value) -> _Take | None:
    if (node := y.producer()) is None or not _is_rows(y):
        return None
    match (aten_name(node) or operator_of(node)), list(node.inputs):
        case "Gather", [x, index] if x and _is_index(index) and not node.attributes.get_int("axis", 0):
            return _Take(x, index)
        case "index", [x, index] if x and _is_index(index):
            return _Take(x, index, "index")
    return None


def _put_of(node: ir.Node) -> _Put | None:
    if len(node.outputs) != 1 or not _is_rows(y := node.outputs[0]):
        return None
    inputs: list[Any] = list(node.inputs)
    match (aten_name(node) or operator_of(node)).removesuffix("_"), inputs:
        case "index_add", [base, axis, index, new, alpha] if _is_first(axis, y) and _is(alpha, 1) and _is_index(index):
            put = _Put(base, index, new, "index_add")
        case "index_put", [base, index, new, adds] if _is(adds, True) and _is_index(index):
            put = _Put(base, index, new, "index_put")
        case "scatter_add", [base, axis, index, new] if _is_first(axis, y) and (target := _by_row(index, new)):
            put = _Put(base, target, new, "scatter_add")
        case "scatter_reduce", [base, axis, index, new, how, keeps_base] if (
            _is(how, b"sum") and (_is(keeps_base, True) or is_zero(base)) and _is_first(axis, y)
        ) and (target := _by_row(index, new)):
            put = _Put(base, target, new, "scatter_add")
        case _:
            return None
    return put if _is_rows(new) and shape_of(new) == (shape_of(put.target)[0], *shape_of(y)[1:]) else None


def _by_row(index: ir.Value, new: ir.Value) -> ir.Value | None:
    """A scatter has an index for each element. This is the one for each row that it was expanded from."""
    if shape_of(index) != shape_of(new) or index.dtype != INT64 or not rank_of(new):
        return None
    index = source_of(index, "Expand") or index
    return index if shape_of(index) == (shape_of(new)[0], *[1] * (rank_of(new) - 1)) else None


def _is_rows(value: ir.Value) -> bool:
    return value.dtype == FLOAT and device_of(value) == "cpu" and rank_of(value) > 0


def _is_index(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == INT64 and device_of(value) == "cpu" and rank_of(value) == 1


def _is_by_head(weight: tuple[Any, ...], shape: tuple[Any, ...]) -> bool:
    return any(weight == (*shape[:kept], *[1] * (len(shape) - kept)) for kept in range(1, len(shape) + 1))


def _is(value: ir.Value | None, constant: float | bytes) -> bool:
    return (known := constant_of(value)) is not None and not known.ndim and known.item() == constant


def _is_first(axis: ir.Value, of: ir.Value) -> bool:
    return _is(axis, 0) or _is(axis, -rank_of(of))
