"""Calls depthwise.cpp."""

import functools
from collections.abc import Callable
from ctypes import Array, c_bool, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from .. import toolchain
from .layout import Geometry, channels_last, empty_channels_last
from .native import address, cpp_source, describe_windows, window_refusal

_MOST_TAPS = 32


def refusal(image: Tensor, weight: Tensor, _: Tensor | None, geometry: Geometry) -> str | None:
    if not geometry.groups == image.shape[1] == len(weight) or max(weight.shape[2:]) > _MOST_TAPS:
        return "not one small filter for each channel"
    return window_refusal(image, weight, geometry)


def forward(image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    result = empty_channels_last((*image.shape[:2], *geometry.result_size(image, weight)), image.dtype)
    return _convolve(_windows(image, weight, geometry), False, image, weight, bias, result)


def input_gradient(image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> Tensor:
    result = empty_channels_last(image.shape, image.dtype)
    return _convolve(_windows(image, weight, geometry), True, grad, weight, None, result)


def weight_gradient(image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> Tensor:
    image, grad, threads = channels_last(image), channels_last(grad), torch.get_num_threads()
    sums = weight.new_zeros((threads, *weight.shape[1:], len(weight)), dtype=torch.float32)
    pointers = map(address, (image, grad, sums))
    _kernels(image.dtype)[1](_windows(image, weight, geometry), *pointers, threads)
    return weight.new_empty(weight.shape).copy_(sums.sum(0).movedim(-1, 0))


def _convolve(
    windows: Array[c_int64], backward: bool, source: Tensor, weight: Tensor, bias: Tensor | None, result: Tensor
) -> Tensor:
    by_tap, bias = weight.movedim(0, -1).float().contiguous(), None if bias is None else bias.float().contiguous()
    tensors = channels_last(source), by_tap, bias, result
    _kernels(source.dtype)[0](windows, backward, *map(address, tensors), torch.get_num_threads())
    return result


def _windows(image: Tensor, weight: Tensor, geometry: Geometry) -> Array[c_int64]:
    return describe_windows(image.shape, geometry.result_size(image, weight), weight.shape[2:], *geometry[:3])


@functools.cache
def _kernels(dtype: torch.dtype) -> tuple[Callable[..., None], Callable[..., None]]:
    code = cpp_source("depthwise.cpp", dtype)
    return (
        toolchain.function(code, "convolve", c_void_p, c_bool, *[c_void_p] * 4, c_int),
        toolchain.function(code, "correlate", *[c_void_p] * 4, c_int),
    )
