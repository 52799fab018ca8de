"""Reductions, scans and softmax."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from ortmodule.interchange.definitions.table import Ints, along, define, define_each, widened

GUARDED_SOFTMAX = "ortmodule::GuardedSoftmax"  # gives zeros for a row that is all masked


def _extreme(sign: int, x: Tensor, axes: Ints, keep: bool) -> Tensor:
    if any(x.shape[axis] == 0 for axis in axes):  # of nothing, it is the dtype's far end
        if x.is_floating_point() or x.dtype == torch.bool:
            return torch.full_like(x.sum(axes, keep), -sign * torch.inf if x.is_floating_point() else sign < 0)
        return torch.full_like(x.sum(axes, keep), torch.iinfo(x.dtype).min if sign > 0 else torch.iinfo(x.dtype).max)
    return x.amax(axes, keep) if sign > 0 else x.amin(axes, keep)


def _product(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keep)
    return x


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _reduction(function: Callable[[Tensor, Ints, bool], Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes and (noop_with_empty_axes or not x.dim()):
            return function(x[None], [0], False).to(x.dtype)
        return function(x, [axis % x.dim() for axis in axes or range(x.dim())], bool(keepdims)).to(x.dtype)

    return reduce


define_each(
    {
        "ReduceSum": _reduction(torch.sum),
        "ReduceMean": _reduction(lambda x, axes, keep: _real(x).mean(axes, keep)),
        "ReduceMax": _reduction(functools.partial(_extreme, 1)),
        "ReduceMin": _reduction(functools.partial(_extreme, -1)),
        "ReduceProd": _reduction(_product),
        "ReduceL1": _reduction(lambda x, axes, keep: x.abs().sum(axes, keep)),
        "ReduceL2": _reduction(lambda x, axes, keep: torch.linalg.vector_norm(_real(x), 2, axes, keep)),
        "ReduceSumSquare": _reduction(lambda x, axes, keep: (x * x).sum(axes, keep)),
        "ReduceLogSum": _reduction(lambda x, axes, keep: x.sum(axes, keep).log()),
        "ReduceLogSumExp": _reduction(lambda x, axes, keep: widened(x).logsumexp(axes, keep)),
        "Softmax": lambda x, *, axis=-1: x.softmax(axis),
        "Det": lambda x: torch.linalg.det(x),
    }
)


def _place_of(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def find(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return find


def _running(function: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def scan(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        y = function(x.flip(axis) if reverse else x, axis, dtype=x.dtype)
        if exclusive:
            y = torch.cat([torch.full_like(y.narrow(axis, 0, 1), neutral), y], axis).narrow(axis, 0, x.shape[axis])
        return y.flip(axis) if reverse else y

    return scan


define_each({"ArgMax": _place_of(torch.argmax), "ArgMin": _place_of(torch.argmin)})
define_each({"CumSum": _running(torch.cumsum, 0), "CumProd": _running(torch.cumprod, 1)})


@define(GUARDED_SOFTMAX)
def guarded_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    is_empty = x.amax(axis, keepdim=True) == -torch.inf
    return torch.where(is_empty, 0, torch.where(is_empty, 0, x).softmax(axis))


@define("LogSoftmax")
def log_softmax(x: Tensor, *, training: bool, axis: int = -1) -> Tensor:
    """Torch rounds the log of a near certainty to zero. That is of no account in training, but ONNX asks for better."""
    if training:
        return x.log_softmax(axis)
    y = widened(x).log_softmax(axis)
    is_sure = y > -0.1
    doubt = torch.where(is_sure, 0, y.exp()).sum(axis, keepdim=True).clamp(max=0.5)
    return torch.where(is_sure, (-doubt).log1p(), y).to(x.dtype)


@define("Hardmax")
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return (x.argmax(axis, True) == along(torch.arange(x.shape[axis], device=x.device), axis, x.dim())).to(x.dtype)


@define("LpNormalization")
def normalize(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / torch.where(norm == 0, 1, norm)
