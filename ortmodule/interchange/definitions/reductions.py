"""Reductions, scans and softmax."""

from typing import Literal

import torch
from torch import Tensor

from ortmodule.interchange.definitions.table import Ints, along, define, define_each, widened
from ortmodule.operators.reduction import as_real, place_of, reduction, running

GUARDED_SOFTMAX = "ortmodule::GuardedSoftmax"  # gives zeros for a row that is all masked


def _product(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keep)
    return x


define_each(
    {
        "ReduceProd": reduction(_product),
        "ReduceL1": reduction(lambda x, axes, keep: x.abs().sum(axes, keep)),
        "ReduceL2": reduction(lambda x, axes, keep: torch.linalg.vector_norm(as_real(x), 2, axes, keep)),
        "ReduceSumSquare": reduction(lambda x, axes, keep: (x * x).sum(axes, keep)),
        "ReduceLogSum": reduction(lambda x, axes, keep: x.sum(axes, keep).log()),
        "ReduceLogSumExp": reduction(lambda x, axes, keep: widened(x).logsumexp(axes, keep)),
        "ArgMin": place_of(torch.argmin),
        "CumProd": running(torch.cumprod, 1),
        "Det": lambda x: torch.linalg.det(x),
    }
)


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
