"""For `export`: ATen operators in terms of others that have a standard form.

These come before translations and before torch's own decompositions. One that gives `NotImplemented` leaves it to them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ortmodule.operators.table import Function, aten

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.detach_.default: lambda x: x,
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten.max.dim: lambda x, dim, keepdim=False: (x.amax(dim, keepdim), x.argmax(dim, keepdim)),
    aten.min.dim: lambda x, dim, keepdim=False: (x.amin(dim, keepdim), x.argmin(dim, keepdim)),
    aten.sort.default: lambda x, dim=-1, descending=False: x.topk(x.shape[dim], dim, descending),
    aten.sort.stable: lambda x, *, stable, dim=-1, descending=False: x.topk(x.shape[dim], dim, descending),
    aten.trunc.default: lambda x: torch.where(x < 0, x.ceil(), x.floor()),
    aten.log2.default: lambda x: x.log() * 1.4426950408889634,
    aten.log10.default: lambda x: x.log() * 0.4342944819032518,
    aten.exp2.default: lambda x: 2.0**x,
    aten.erfc.default: lambda x: 1 - x.erf(),
    aten.isinf.default: lambda x: x.abs() == torch.inf if x.is_floating_point() else x != x,
    aten.bitwise_not.default: lambda x: NotImplemented if x.dtype == torch.bool else x * -1 - 1,
    aten.clamp.Tensor: lambda x, min=None, max=None: _clamp(x, min, max),
}


def _decomposition(*overloads: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(overloads, function))
        return function

    return register


def _clamp(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


@_decomposition(aten.log1p.default)
def log1p(x: Tensor) -> Tensor:
    """The quotient makes up for what the sum has rounded away."""
    rounded = 1 + x
    return torch.where((rounded == 1) | (x == torch.inf), x, rounded.log() * (x / (rounded - 1)))


@_decomposition(aten.expm1.default)
def expm1(x: Tensor) -> Tensor:
    return (x / 2).tanh() * (x.exp() + 1)


@_decomposition(aten.softplus.default)
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    if (beta, threshold) == (1, 20):
        return NotImplemented
    return torch.where(x * beta > threshold, x, functional.softplus(x * beta) / beta)


@_decomposition(aten.any.default, aten.any.dim, aten.any.dims)
def any_of(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return x.bool().sum(dim, keepdim) > 0


@_decomposition(aten.all.default, aten.all.dim, aten.all.dims)
def all_of(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return x.logical_not().sum(dim, keepdim) == 0


@_decomposition(aten.roll.default)
def roll(x: Tensor, shifts: list[int], dims: Any = ()) -> Tensor:
    y = x if dims else x.flatten()
    for shift, axis in zip(shifts, dims or [0]):
        y = y.index_select(axis, (torch.arange(y.shape[axis], device=x.device) - shift) % y.shape[axis])
    return y.reshape(x.shape)


@_decomposition(aten.var.correction)
def variance(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    squares = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim)
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


@_decomposition(aten.group_norm.default)
def group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, _: bool = True
) -> Tensor:
    rows = x.reshape(x.shape[0], groups, -1)
    centred = rows - rows.mean(-1, keepdim=True)
    y = (centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()).reshape(x.shape)
    per_channel = [-1] + [1] * (x.dim() - 2)
    y = y if weight is None else y * weight.view(per_channel)
    return y if bias is None else y + bias.view(per_channel)


@_decomposition(aten.instance_norm.default)
def instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, own_statistics: bool, *options: Any
) -> Tensor:
    if own_statistics:
        return group_norm(x, x.shape[1], weight, bias, options[1])
    return functional.batch_norm(x, mean, var, weight, bias, eps=options[1])


@_decomposition(aten.max_pool1d.default)
def max_pool1d(
    x: Tensor, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil: bool = False
) -> Tensor:
    window = [1, *size], [1, *(stride or size)], [0, *padding], [1, *dilation]
    return torch.max_pool2d(x.reshape(-1, 1, 1, x.shape[-1]), *window, ceil).reshape(*x.shape[:-1], -1)


@_decomposition(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average(x: Tensor, sizes: list[int]) -> Tensor:
    """A product with a matrix of windows, for each axis, holds at any size."""
    for axis, size in zip(range(-len(sizes), 0), sizes):
        length = x.shape[axis]
        cells, places = torch.arange(size, device=x.device), torch.arange(length, device=x.device)[:, None]
        windows = ((places >= cells * length // size) & (places * size < (cells + 1) * length)).to(x.dtype)
        x = (x.transpose(axis, -1) @ (windows / windows.sum(0))).transpose(axis, -1)
    return x


@_decomposition(aten.index_put.default)
def put_under_mask(x: Tensor, indices: list[Any], new: Tensor, accumulate: bool = False) -> Any:
    (*skipped, mask), skips = indices, len(indices) - 1
    if any(index is not None for index in skipped) or mask.dtype != torch.bool:
        return NotImplemented
    rest = x.dim() - skips - mask.dim()
    if new.dim() > rest and new.numel() != 1:
        return NotImplemented
    new = new.reshape(new.shape[new.dim() - min(rest, new.dim()) :]).to(x.dtype)
    return torch.where(mask.reshape(*mask.shape, *[1] * rest), x + new if accumulate else new, x)


@_decomposition(aten.cross_entropy_loss.default)
def cross_entropy(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignored: int = -100, smoothing: float = 0.0
) -> Any:
    if x.dim() == 2 and not smoothing and not target.is_floating_point():
        return NotImplemented
    return aten.cross_entropy_loss.default.decompose(x, target, weight, reduction, ignored, smoothing)
