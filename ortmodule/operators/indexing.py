"""Embeddings and other look-ups by index."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import HALVES, Type, inputs_of, is_private, operator_of, rank_of, shape_of
from ortmodule.operators.elementwise import primitive
from ortmodule.operators.table import Call, Wants, aten, bind, binder, formula, gradient, kernel, translation
from ortmodule_kernels import buffers, generated

ADD_ROWS = "ortmodule::AddRows"  # (table, dy, index): a sum with a GatherGrad, without its table of zeros


@translation(aten.embedding.default)
def _embedding(
    g: Builder, out: Type, table: ir.Value, index: ir.Value, padding: Any, scale_by_frequency: bool, sparse: bool
) -> ir.Value | None:
    if scale_by_frequency or sparse or not isinstance(padding, int):
        return None
    rows = g.Gather(table, index, like=out)
    if padding < 0:
        return rows
    is_padding = g.reshape(g.Equal(index, padding), (*shape_of(index), 1))
    return g.Where(is_padding, g.op("ortmodule::StopGradient", rows), rows)


@translation(aten.index_select.default)
def _index_select(g: Builder, out: Type, x: ir.Value, axis: int, index: ir.Value) -> ir.Value | None:
    return g.Gather(x, index, axis=axis % rank_of(x), like=out) if rank_of(x) and rank_of(index) else None


@translation(aten.gather.default)
def _gather(g: Builder, out: Type, x: ir.Value, axis: int, index: ir.Value, sparse: bool) -> ir.Value | None:
    if sparse or not rank_of(x) == rank_of(index) > 0:
        return None
    return g.GatherElements(x, index, axis=axis % rank_of(x), like=out)


@kernel("Gather")
def gather(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.dim()
    return x.index_select(axis, index.reshape(-1)).view(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


@kernel("ortmodule::GatherGrad")
def gather_grad(dy: Tensor, index: Tensor, shape: list[int], *, axis: int = 0) -> Tensor:
    if axis == 0 and len(shape) == 2:
        return aten.embedding_dense_backward(dy, index, shape[0], -1, False)
    rows = dy.reshape(*shape[:axis], index.numel(), *shape[axis + 1 :])
    return dy.new_zeros(shape).index_add_(axis, index.reshape(-1), rows)


@kernel("ortmodule::GatherGrad", fast=True)
def gather_grad_pooled(dy: Tensor, index: Tensor, shape: list[int], *, axis: int = 0) -> Tensor:
    if dy.device.type != "cpu":
        return gather_grad(dy, index, shape, axis=axis)
    return add_rows(buffers.empty(shape, dy.dtype).zero_(), dy, index, axis)


def add_rows(table: Tensor, dy: Tensor, index: Tensor, axis: int) -> Tensor:
    index = index.reshape(-1)
    rows = dy.reshape(*table.shape[:axis], len(index), *table.shape[axis + 1 :])
    if axis == 0 and table.device.type != "cpu":  # sorts the indices, as an embedding does, so that the sum repeats
        return table.index_put_((index,), rows, accumulate=True)
    return table.index_add_(axis, index, rows)


def add_rows_rounding_once(table: Tensor, dy: Tensor, index: Tensor, axis: int) -> Tensor:
    """For 16 bits, where a large entry would swallow small terms one by one. Equal indices gather at one of them."""
    index = index.reshape(-1).long()
    places = torch.arange(len(index), device=index.device)
    leaders = index.new_empty(table.shape[axis]).scatter_(0, index, places)[index]
    sums = add_rows(table.index_select(axis, index).float(), dy.float(), leaders, axis)
    return table.index_copy_(axis, index, sums.to(table.dtype).index_select(axis, leaders))


@kernel("GatherElements")
def gather_elements(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    return torch.gather(x, axis, index)


@kernel("ScatterElements")
def scatter_elements(x: Tensor, index: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return {"none": torch.scatter, "add": torch.scatter_add}[reduction](x, axis, index, updates)


def _may_be_written(value: ir.Value) -> bool:
    while is_private(value):
        node = value.producer()
        if node is None:
            return facts(value).donated
        if operator_of(node) != "Transpose":
            return not bind(node, fast=True).is_view
        value = inputs_of(node)[0]
    return False


@kernel(ADD_ROWS)
def add_rows_to_copy(table: Tensor, dy: Tensor, index: Tensor, *, axis: int) -> Tensor:
    wide = torch.promote_types(table.dtype, torch.float32)
    return add_rows(table.to(wide, copy=True), dy.to(wide), index, axis).to(table.dtype)


@binder(ADD_ROWS, fast=True)
def _bind_in_place(node: ir.Node) -> Call:
    """If nothing else can see the table, the result is as good as new memory."""
    in_place = add_rows_rounding_once if node.outputs[0].dtype in HALVES else add_rows
    function = in_place if _may_be_written(inputs_of(node)[0]) else add_rows_to_copy
    return Call(function, [Wants.TENSOR] * 3, {"axis": node.attributes["axis"].as_int()})


formula("GatherElements")(primitive("pick"))


@formula("ScatterElements")
def _scatter_add_step(b: generated.Builder, node: ir.Node, x: int, index: int, update: int) -> int:
    return b.apply("where", b.apply("is_column", index), b.apply("add", x, update), x)


@gradient("ScatterElements")
def _scatter_elements_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value | None]:
    (_, index, updates), axis = inputs_of(node), node.attributes.get_int("axis", 0)
    adds = node.attributes.get_string("reduction") == "add"
    dx = dy if adds else g.ScatterElements(dy, index, g.full(updates, 0), axis=axis, like=dy)
    return [dx, None, g.GatherElements(dy, index, axis=axis, like=updates)]


@gradient("Gather")
def _gather_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    x, index = inputs_of(node)
    axis = node.attributes.get_int("axis", 0) % rank_of(x)
    return [g.op("ortmodule::GatherGrad", dy, index, shape_of(x), axis=axis, like=x)]


@gradient("ortmodule::GatherGrad")
def _gather_grad_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    rows, index, _ = inputs_of(node)
    return [g.Gather(dy, index, axis=node.attributes.get_int("axis", 0), like=rows)]


@gradient("GatherElements")
def _gather_elements_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    x, index = inputs_of(node)
    return [g.ScatterElements(g.full(x, 0), index, dy, axis=node.attributes.get_int("axis"), reduction="add", like=x)]
