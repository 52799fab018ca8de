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
from ortmodule.graph.values import BOOL, FLOATS, Type, dtype_of, inputs_of, rank_of, shape_of
from ortmodule.operators.table import aten, gradient, kernel, translation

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


def _reduction_kernel(operator: str, function: Callable[..., Tensor]) -> None:
    def reduce(x: Tensor, axes: list[int] | None = None, *, keepdims: int = 1) -> Tensor:
        return function(x, axes or list(range(x.dim())), bool(keepdims)).to(x.dtype)

    reduce.__name__ = f"reduce_{function.__name__}"
    kernel(operator)(reduce)


_reduction_kernel("ReduceSum", torch.sum)
_reduction_kernel("ReduceMean", torch.mean)
_reduction_kernel("ReduceMax", torch.amax)
_reduction_kernel("ReduceMin", torch.amin)


@kernel("ArgMax")
def argmax(x: Tensor, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    return x.argmax(axis, bool(keepdims))


@kernel("CumSum")
def cumsum(x: Tensor, axis: int) -> Tensor:
    return x.cumsum(axis, dtype=x.dtype)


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


@gradient("ReduceSum", "ReduceMean")
def _sum_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    x, *rest = inputs_of(node)
    listed = constant_of(rest[0]) if rest else None
    axes = range(rank_of(x)) if listed is None or not listed.size else (listed % rank_of(x)).tolist()
    dy = g.reshape(dy, [1 if axis in axes else dim for axis, dim in enumerate(shape_of(x))])
    if node.op_type == "ReduceMean":
        dy = g.widen(dy)
        count = g.size(product_of([shape_of(x)[axis] for axis in axes]))
        dy = g.cast(g.Div(dy, g.cast(count, dtype_of(dy))), dtype_of(x))
    return [g.expand(dy, shape_of(x))]


@gradient("Softmax", "LogSoftmax")
def _softmax_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    return [g.op(f"ortmodule::{node.op_type}Grad", dy, node.outputs[0], axis=node.attributes.get_int("axis", -1))]
