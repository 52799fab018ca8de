"""Sums, means, extremes and softmax."""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.inference import constant_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.sizes import product_of
from ortmodule.graph.values import BOOL, FLOATS, Dim, Type, dtype_of, inputs_of, rank_of, shape_of
from ortmodule.operators.table import aten, gradient, kernel, traits, translation

# Translations


def _reduce(
    operator: str, g: Builder, out: Type, x: ir.Value, axes: Any = None, keepdims: bool = False, _: Any = None
) -> ir.Value | None:
    if out.dtype == BOOL:
        return None
    rank = rank_of(x)
    axes = [axis % rank for axis in axes] if isinstance(axes, list) and axes and rank else range(rank)
    return g.reduce(operator, g.cast(x, out.dtype), axes, keepdims) if rank else None


translation(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_reduce, "ReduceSum"))
translation(aten.mean.default, aten.mean.dim)(functools.partial(_reduce, "ReduceMean"))
translation(aten.amax.default)(functools.partial(_reduce, "ReduceMax"))
translation(aten.amin.default)(functools.partial(_reduce, "ReduceMin"))


@translation(aten.argmax.default)
def _argmax(g: Builder, out: Type, x: ir.Value, axis: int | None, keepdims: bool) -> ir.Value | None:
    return None if axis is None or not rank_of(x) else g.ArgMax(x, axis=axis, keepdims=int(keepdims), like=out)


@translation(aten.cumsum.default)
def _cumsum(g: Builder, out: Type, x: ir.Value, axis: int, _: Any) -> ir.Value | None:
    return g.CumSum(g.cast(x, out.dtype), g.size(axis), like=out) if rank_of(x) and out.dtype != BOOL else None


def _softmax(operator: str, g: Builder, out: Type, x: ir.Value, axis: int, _: bool) -> ir.Value | None:
    if not rank_of(x) or out.dtype not in FLOATS:
        return None
    return g.op(operator, g.cast(x, out.dtype), axis=axis % rank_of(x) - rank_of(x), like=out)


translation(aten._softmax.default)(functools.partial(_softmax, "Softmax"))
translation(aten._log_softmax.default)(functools.partial(_softmax, "LogSoftmax"))


# Kernels


def _extreme(sign: int, x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if any(x.shape[axis] == 0 for axis in axes):  # of nothing, it is the dtype's far end
        if x.is_floating_point() or x.dtype == torch.bool:
            return torch.full_like(x.sum(axes, keep), -sign * torch.inf if x.is_floating_point() else sign < 0)
        return torch.full_like(x.sum(axes, keep), torch.iinfo(x.dtype).min if sign > 0 else torch.iinfo(x.dtype).max)
    return x.amax(axes, keep) if sign > 0 else x.amin(axes, keep)


def as_real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def reduction(function: Callable[[Tensor, list[int], bool], Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes and (noop_with_empty_axes or not x.dim()):
            return function(x[None], [0], False).to(x.dtype)
        return function(x, [axis % x.dim() for axis in axes or range(x.dim())], bool(keepdims)).to(x.dtype)

    return reduce


def place_of(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def find(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return find


def running(function: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def scan(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        y = function(x.flip(axis) if reverse else x, axis, dtype=x.dtype)
        if exclusive:
            y = torch.cat([torch.full_like(y.narrow(axis, 0, 1), neutral), y], axis).narrow(axis, 0, x.shape[axis])
        return y.flip(axis) if reverse else y

    return scan


for _name, _function in {
    "ReduceSum": reduction(torch.sum),
    "ReduceMean": reduction(lambda x, axes, keep: as_real(x).mean(axes, keep)),
    "ReduceMax": reduction(functools.partial(_extreme, 1)),
    "ReduceMin": reduction(functools.partial(_extreme, -1)),
    "ArgMax": place_of(torch.argmax),
    "CumSum": running(torch.cumsum, 0),
}.items():
    _function.__name__ = _name.lower().replace("reduce", "reduce_")
    kernel(_name)(_function)
    traits(_name, importable=True)
traits("Softmax", importable=True)


@kernel("Softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@kernel("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.log_softmax(axis)


@kernel("ortmodule::SoftmaxGrad")
def softmax_grad(dy: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
    return aten._softmax_backward_data(dy, y, axis, y.dtype)


@kernel("ortmodule::LogSoftmaxGrad")
def log_softmax_grad(dy: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
    return aten._log_softmax_backward_data(dy, y, axis, y.dtype)


# Gradients


def _reduced(node: ir.Node) -> tuple[ir.Value, list[int], list[Dim]]:
    """The operand, the axes, and the result's shape with those axes kept."""
    x, *rest = inputs_of(node)
    listed = constant_of(rest[0]) if rest else None
    if rest and listed is None:
        raise NotImplementedError(f"{node.op_type} is differentiated for constant axes only")
    unlisted = range(0 if node.attributes.get_int("noop_with_empty_axes") else rank_of(x))
    axes = list(unlisted) if listed is None or not listed.size else (listed % rank_of(x)).tolist()
    return x, axes, [1 if axis in axes else dim for axis, dim in enumerate(shape_of(x))]


@gradient("ReduceSum", "ReduceMean")
def _sum_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    x, axes, kept = _reduced(node)
    dy = g.reshape(dy, kept)
    if node.op_type == "ReduceMean":
        dy = g.widen(dy)
        count = g.size(product_of([shape_of(x)[axis] for axis in axes]))
        dy = g.cast(g.Div(dy, g.cast(count, dtype_of(dy))), dtype_of(x))
    return [g.expand(dy, shape_of(x))]


@gradient("ReduceMax", "ReduceMin")
def _extreme_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    """Equal elements share it."""
    (x, axes, kept), dy = _reduced(node), g.widen(dy)
    hits = g.cast(g.Equal(x, g.reshape(node.outputs[0], kept)), dtype_of(dy))
    return [g.Mul(g.Div(g.reshape(dy, kept), g.reduce("ReduceSum", hits, axes, keepdims=True)), hits)]


@gradient("CumSum")
def _cumsum_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    exclusive, reverse = (node.attributes.get_int(name, 0) for name in ("exclusive", "reverse"))
    return [g.CumSum(dy, node.inputs[1], exclusive=exclusive, reverse=1 - reverse, like=dy)]


@gradient("Softmax", "LogSoftmax")
def _softmax_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    return [g.op(f"ortmodule::{node.op_type}Grad", dy, node.outputs[0], axis=node.attributes.get_int("axis", -1))]
