"""Calls depthwise.cpp, which is compiled for each width and stride of the filter."""

import functools
from collections.abc import Callable
from ctypes import Array, c_bool, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from .. import buffers, toolchain
from .layout import channels_last, empty_channels_last
from .native import Geometry, address, as_floats, cpp_source, describe_windows, threads_for, window_refusal

_MOST_ROWS, _MOST_COLUMNS = 64, 64  # of a filter, and of what a block of pixels reads
_BLOCK, _MOST_LANES = 8, 16


def source(dtype: torch.dtype, taps: int, stride: int) -> str:
    return f"#define TAPS {taps:d}\n#define STRIDE {stride:d}\n{cpp_source('depthwise.cpp', dtype)}"


def fits(taps: int, stride: int) -> bool:
    return (_BLOCK + -_BLOCK % stride - 1) * stride + taps <= _MOST_COLUMNS


def refusal(image: Tensor, weight: Tensor, _: Tensor | None, geometry: Geometry) -> str | None:
    if not geometry.groups == image.shape[1] == len(weight):
        return "not one filter for each channel"
    if reason := window_refusal(image, weight, geometry):
        return reason
    (rows, taps), stride = weight.shape[2:], geometry.stride[1]
    if rows > _MOST_ROWS or not fits(taps, stride):
        return "the filter or its stride is too large"
    return "strided and dilated" if min(stride, geometry.dilation[1]) > 1 else None


def forward(image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    shape = *image.shape[:2], *geometry.result_size(image.shape, weight.shape)
    return _convolve(image.shape, geometry, False, image, weight, bias, shape)


def input_gradient(image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> Tensor:
    return _convolve(image.shape, geometry, True, grad, weight, None, image.shape)


def weight_gradient(image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> Tensor:
    threads, result = threads_for(grad.numel()), buffers.empty(weight.shape, torch.float32)
    tensors = channels_last(image), channels_last(grad), result, _sets_of_filters(threads, weight.shape)
    kernel = _kernels(image.dtype, weight.shape[3], geometry.stride[1])[1]
    kernel(_windows(image.shape, weight.shape, geometry), *map(address, tensors), threads)
    return result.to(weight.dtype)


def _convolve(
    images: torch.Size,
    geometry: Geometry,
    backward: bool,
    given: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: tuple[int, ...],
) -> Tensor:
    result = empty_channels_last(shape, given.dtype)
    tensors = channels_last(given), as_floats(weight), as_floats(bias), result, _sets_of_filters(1, weight.shape)
    kernel = _kernels(given.dtype, weight.shape[3], geometry.stride[1])[0]
    kernel(_windows(images, weight.shape, geometry), backward, *map(address, tensors), threads_for(images.numel()))
    return result


def _sets_of_filters(count: int, shape: torch.Size) -> Tensor:
    return buffers.empty((count, shape[0] + _MOST_LANES, *shape[2:]), torch.float32)


@functools.lru_cache(maxsize=1024)
def _windows(images: torch.Size, filters: torch.Size, geometry: Geometry) -> Array[c_int64]:
    return describe_windows(images, geometry.result_size(images, filters), filters[2:], *geometry[:3])


@functools.cache
def _kernels(dtype: torch.dtype, taps: int, stride: int) -> tuple[Callable[..., None], Callable[..., None]]:
    code = source(dtype, taps, stride)
    return (
        toolchain.function(code, "convolve", c_void_p, c_bool, *[c_void_p] * 5, c_int),
        toolchain.function(code, "correlate", *[c_void_p] * 5, c_int),
    )
