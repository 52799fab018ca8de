"""The parts of batch and group normalization that are not elementwise. Generated kernels do the rest:

    y = (x - mean) * scale + shift
    dx = dy * scale - ((x - mean) * slope + offset)

Each of those factors is float32, has the rank of `x`, and holds one number for each channel; in group normalization,
for each sample too. `groups` is 0 for batch normalization. The variance is the biased one.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Hashable
from ctypes import c_double, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from .. import buffers, toolchain
from ..choice import Choice, random_like
from .layout import channels_last
from .native import address, cpp_refusal, cpp_source, image_class, sample_count, threads_for

Four = tuple[Tensor, Tensor, Tensor, Tensor]


def _aten_statistics(x: Tensor, weight: Tensor, bias: Tensor, groups: int, epsilon: float) -> Four:
    """Mean, variance, scale and shift."""
    (batch, channels), ones = x.shape[:2], [1] * (x.dim() - 2)
    width = channels // (groups or channels)
    grouped = x.to(weight.dtype).reshape(batch, channels // width, width * x.shape[2:].numel())
    moments = torch.var_mean(grouped, 2 if groups else (0, 2), correction=0, keepdim=True)
    variance, mean = (each.repeat_interleave(width, 1).view(len(each), channels, *ones) for each in moments)
    scale = weight.view(-1, *ones) * (variance + epsilon).rsqrt()
    return mean, variance, scale, bias.view(-1, *ones).expand_as(scale).clone()


def _aten_coefficients(
    sums: Tensor, products: Tensor, weight: Tensor, variance: Tensor, pixels: int, groups: int, epsilon: float
) -> Four:
    """Offset, slope, and the gradients of weight and bias, from `dy` and `dy * (x - mean)` summed over `pixels`."""
    factor, width = (variance + epsilon).rsqrt(), len(weight) // (groups or len(weight))

    def mean_in_group(total: Tensor) -> Tensor:
        weighted = (total.flatten(1) * weight).unflatten(1, (-1, width))
        return weighted.mean(2).repeat_interleave(width, 1).view_as(total) / pixels

    gradients = (products * factor).sum(0).flatten(), sums.sum(0).flatten()
    return mean_in_group(sums) * factor, mean_in_group(products) * factor**3, *gradients


def _size_class(x: Tensor, *others: Any) -> Hashable:
    return image_class(x), bool(others[-2])


def _sample(x: Tensor, *others: Any) -> Any:
    """Real means are zero but for rounding after another normalization."""
    return (random_like(x[: sample_count(x)]), *others), {}


def _sample_sums(sums: Tensor, products: Tensor, *others: Any) -> Any:
    return (random_like(sums), random_like(products, 1), *others), {}


def _refusal(x: Tensor, *_: Any) -> str | None:
    return cpp_refusal(x)


statistics = Choice("norm_statistics", _aten_statistics, _size_class, _sample, timed=False, may_draw=False)
coefficients = Choice("norm_coefficients", _aten_coefficients, _size_class, _sample_sums, timed=False, may_draw=False)


class _Norm(ctypes.Structure):
    _fields_ = (*((name, c_int64) for name in ("sets", "pixels", "channels", "width")), ("epsilon", c_double))


@statistics.candidate("cpp", _refusal)
def _cpp_statistics(x: Tensor, weight: Tensor, bias: Tensor, groups: int, epsilon: float) -> Four:
    threads, channels, sets = threads_for(x.numel()), x.shape[1], len(x) if groups else 1
    norm, allocate = _plan(sets, x.numel() // (sets * channels), channels, x.dim(), groups, epsilon)
    slices = threads // math.gcd(sets, threads) if sets < 8 * threads else 1
    scratch = buffers.empty((sets * slices, 2, channels + -channels % 16), torch.float64)
    results = allocate(), allocate(), allocate(), allocate()
    tensors = channels_last(x), weight.contiguous(), bias.contiguous(), *results, scratch
    _kernels(x.dtype)[0](norm, *map(address, tensors), slices, threads)
    return results


@coefficients.candidate("cpp", _refusal)
def _cpp_coefficients(
    sums: Tensor, products: Tensor, weight: Tensor, variance: Tensor, pixels: int, groups: int, epsilon: float
) -> Four:
    norm, allocate = _plan(len(sums), pixels, len(weight), sums.dim(), groups, epsilon)
    results = allocate(), allocate(), weight.new_empty(weight.shape), weight.new_empty(weight.shape)
    tensors = sums.contiguous(), products.contiguous(), weight.contiguous(), variance.contiguous(), *results
    _kernels(torch.float32)[1](norm, *map(address, tensors))
    return results


@functools.lru_cache(maxsize=1024)
def _plan(
    sets: int, pixels: int, channels: int, rank: int, groups: int, epsilon: float
) -> tuple[Any, Callable[[], Tensor]]:
    norm = _Norm(sets, pixels, channels, channels // (groups or channels), epsilon)
    return ctypes.pointer(norm), buffers.allocator((sets, channels, *[1] * (rank - 2)), torch.float32)


@functools.cache
def _kernels(dtype: torch.dtype) -> tuple[Callable[..., None], Callable[..., None]]:
    code = cpp_source("norms.cpp", dtype)
    return (
        toolchain.function(code, "statistics", *[c_void_p] * 9, c_int64, c_int),
        toolchain.function(code, "coefficients", *[c_void_p] * 9),
    )
