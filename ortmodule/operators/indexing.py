"""Embeddings and other look-ups by index."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import Type, inputs_of, rank_of, shape_of
from ortmodule.operators.table import aten, gradient, kernel, translation
from ortmodule_kernels import buffers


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


@kernel("GatherElements")
def gather_elements(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    return torch.gather(x, axis, index)


@kernel("ScatterElements")
def scatter_elements(x: Tensor, index: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return {"none": torch.scatter, "add": torch.scatter_add}[reduction](x, axis, index, updates)


@gradient("Gather")
def _gather_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    x, index = inputs_of(node)
    axis = node.attributes.get_int("axis", 0) % rank_of(x)
    return [g.op("ortmodule::GatherGrad", dy, index, shape_of(x), axis=axis, like=x)]


@gradient("GatherElements")
def _gather_elements_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    x, index = inputs_of(node)
    return [g.ScatterElements(g.full(x, 0), index, dy, axis=node.attributes.get_int("axis"), reduction="add", like=x)]
