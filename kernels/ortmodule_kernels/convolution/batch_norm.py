"""`y = relu(batch_norm(x) + residual)` and its gradients, where the residual and the ReLU are optional.

Weight, bias and statistics are float32 beside 16-bit images. The variance is the biased one.
"""

import ctypes
import functools
from collections.abc import Callable, Hashable
from ctypes import c_double, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import toolchain
from ..choice import Choice, random_like
from .layout import channels_last, empty_channels_last, is_channels_last
from .native import address, cpp_refusal, cpp_source, image_class, sample_count

_PARALLEL_ELEMENTS = 1 << 15


class Options(NamedTuple):
    epsilon: float
    training: bool  # the statistics are the batch's own, and the given ones are not read by `forward`
    relu: bool
    splits: bool = False  # `backward` also gives the gradient behind the ReLU, for the residual


def differentiable(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, residual: Tensor | None, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """`y`, and the mean and variance that it was normalized with."""
    epsilon, training, relu, _ = options
    mean, variance = (torch.zeros_like(t) if training else t.clone() for t in (mean, variance))
    y = torch.batch_norm(x, weight.contiguous(), bias.contiguous(), mean, variance, training, 1.0, epsilon, True)
    y = y if residual is None else y + residual
    return y.relu() if relu else y, mean, variance * (1 - x.shape[1] / x.numel()) if training else variance


def _aten_backward(
    x: Tensor, weight: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, y: Tensor | None, options: Options
) -> tuple[Tensor | None, ...]:
    """The gradients of `x`, weight and bias, and that of the residual or `None`."""
    grad = torch.ops.aten.threshold_backward(grad, y, 0) if options.relu else grad
    statistics = mean, variance, mean, (variance + options.epsilon).rsqrt()
    arguments = weight.contiguous(), *statistics, options.training, options.epsilon, [True] * 3
    return *torch.ops.aten.native_batch_norm_backward(grad, x, *arguments), grad if options.splits else None


def _size_class(x: Tensor, *_: Any) -> Hashable:
    return image_class(x)


def _refusal(x: Tensor, weight: Tensor, *_: Any) -> str | None:
    return cpp_refusal(x) or (None if is_channels_last(x) and weight.dtype == torch.float32 else "not channels-last")


def _sample(x: Tensor, *others: Any) -> Any:
    """Between two normalizations, real means and bias gradients are zero but for rounding."""
    count = sample_count(x)
    arguments = [
        random_like(given[:count], seed) if isinstance(given, Tensor) and given.dim() > 1 else given
        for seed, given in enumerate((x, *others))
    ]
    return arguments, {}


forward = Choice("batch_norm", differentiable, _size_class, _sample, may_draw=False)
backward = Choice("batch_norm_gradient", _aten_backward, _size_class, _sample, may_draw=False)


@forward.candidate("cpp", _refusal)
def _cpp_forward(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, residual: Tensor | None, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    y = empty_channels_last(x.shape, x.dtype)
    mean, variance = (t.clone(memory_format=torch.contiguous_format) for t in (mean, variance))
    residual = None if residual is None else channels_last(residual)
    _launch(_kernels(x.dtype)[0], x, weight, mean, variance, options, bias.contiguous(), residual, y)
    return y, mean, variance


@backward.candidate("cpp", _refusal)
def _cpp_backward(
    x: Tensor, weight: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, y: Tensor | None, options: Options
) -> tuple[Tensor | None, ...]:
    results = (
        empty_channels_last(x.shape, x.dtype),
        weight.new_empty(weight.shape),
        weight.new_empty(weight.shape),
        empty_channels_last(x.shape, x.dtype) if options.splits else None,
    )
    images = channels_last(grad), None if y is None else channels_last(y)
    _launch(_kernels(x.dtype)[1], x, weight, mean.contiguous(), variance.contiguous(), options, *images, *results)
    return results


def _launch(
    kernel: Callable[..., None], x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor, options: Options, *more: Any
) -> None:
    channels, weight = x.shape[1], weight.contiguous()
    threads = torch.get_num_threads() if x.numel() >= _PARALLEL_ELEMENTS else 1
    scratch = (c_double * (threads * 2 * (channels + 64)))()
    pointers = *(tensor.data_ptr() for tensor in (x, weight, mean, variance)), ctypes.addressof(scratch)
    problem = (c_int64 * 10)(x.numel() // channels, channels, *pointers, options.training, options.relu, threads)
    kernel(problem, options.epsilon, *map(address, more))


@functools.cache
def _kernels(dtype: torch.dtype) -> tuple[Callable[..., None], Callable[..., None]]:
    code = cpp_source("batch_norm.cpp", dtype)
    return (
        toolchain.function(code, "forward", c_void_p, c_double, *[c_void_p] * 3),
        toolchain.function(code, "backward", c_void_p, c_double, *[c_void_p] * 6),
    )
