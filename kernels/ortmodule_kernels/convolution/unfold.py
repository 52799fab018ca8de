"""Convolution as a matrix product: each window of a few images becomes a row, while those still fit the cache."""

import functools
from collections.abc import Callable, Iterator
from ctypes import c_int, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from .. import buffers, toolchain
from ..matmul import matmul
from .layout import channels_last, empty_channels_last
from .native import Geometry, cpp_source, describe_windows, filter_refusal

_CHUNK_ELEMENTS = 1 << 20
_MOST_ELEMENTS = 1 << 23  # for one image


def refusal(image: Tensor, weight: Tensor, _: Tensor | None, geometry: Geometry) -> str | None:
    if reason := filter_refusal(image, weight, geometry):
        return reason
    windows = _Windows(image, weight, geometry)
    return None if windows.are_pixels or windows.elements <= _MOST_ELEMENTS else "the unfolded image is too large"


def forward(image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    windows, image, filters = _Windows(image, weight, geometry), channels_last(image), _by_tap(weight, image.dtype)
    result = empty_channels_last((len(image), len(weight), *windows.size), image.dtype)
    for part in windows.chunks():
        matmul(windows.unfold(image[part]), filters, bias, transpose_b=True, dtype=image.dtype, out=_rows(result[part]))
    return result


def input_gradient(image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> Tensor:
    windows, grad, filters = _Windows(image, weight, geometry), channels_last(grad), _by_tap(weight, image.dtype)
    result = empty_channels_last(image.shape, image.dtype)
    for part in windows.chunks():
        if windows.are_pixels:
            matmul(_rows(grad[part]), filters, dtype=image.dtype, out=_rows(result[part]))
        else:
            windows.fold(matmul(_rows(grad[part]), filters, dtype=image.dtype, out_dtype=torch.float32), result[part])
    return result


def weight_gradient(image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> Tensor:
    windows, image, grad = _Windows(image, weight, geometry), channels_last(image), channels_last(grad)
    total = buffers.empty((len(weight), weight[0].numel()), torch.float32)
    for part in windows.chunks():
        matmul(
            _rows(grad[part]), windows.unfold(image[part]), total if part.start else None, transpose_a=True, out=total
        )
    return _swap_axes(total, weight.shape[1], image.dtype).resize_(weight.shape).to(weight.dtype)


class _Windows:
    def __init__(self, image: Tensor, weight: Tensor, geometry: Geometry) -> None:
        self.batch, self.taps, self.geometry = len(image), weight.shape[2:], geometry
        self.size = geometry.result_size(image.shape, weight.shape)
        self.count, self.width = self.size[0] * self.size[1], weight.shape[1:].numel()
        self.elements = self.count * self.width
        self.are_pixels = (self.taps, geometry.stride, geometry.padding) == ((1, 1), (1, 1), (0, 0))

    def chunks(self) -> Iterator[slice]:
        budget = _CHUNK_ELEMENTS * max(1, torch.get_num_threads() // 2)
        step = self.batch if self.are_pixels else max(1, budget // self.elements)
        return (slice(first, first + step) for first in range(0, self.batch, step))

    def unfold(self, images: Tensor) -> Tensor:
        if self.are_pixels:
            return _rows(images)
        matrix = buffers.empty((len(images) * self.count, self.width), images.dtype)
        windows = describe_windows(images.shape, self.size, self.taps, *self.geometry[:3])
        _kernels(images.dtype).unfold(windows, images.data_ptr(), matrix.data_ptr(), torch.get_num_threads())
        return matrix

    def fold(self, matrix: Tensor, images: Tensor) -> None:
        (_, channels, _, width), threads = images.shape, torch.get_num_threads()
        scratch = buffers.empty((threads, width, channels), torch.float32)
        windows = describe_windows(images.shape, self.size, self.taps, *self.geometry[:3])
        _kernels(images.dtype).fold(windows, matrix.data_ptr(), images.data_ptr(), scratch.data_ptr(), threads)


def _rows(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).view(-1, images.shape[1])


def _by_tap(weight: Tensor, element: torch.dtype) -> Tensor:
    """A row for each filter, in the order of an unfolded window."""
    return _swap_axes(weight.float().contiguous().flatten(1), weight.shape[2:].numel(), element)


def _swap_axes(matrix: Tensor, inner: int, element: torch.dtype) -> Tensor:
    """Each row, read as a matrix of `inner` columns, transposed. `element` picks a library built anyway."""
    rows, width = matrix.shape
    if inner in (1, width):
        return matrix
    result, threads = buffers.empty(matrix.shape, torch.float32), torch.get_num_threads()
    _kernels(element).swap_axes(matrix.data_ptr(), result.data_ptr(), rows, width // inner, inner, threads)
    return result


class _Kernels(NamedTuple):
    unfold: Callable[..., None]
    fold: Callable[..., None]
    swap_axes: Callable[..., None]


@functools.cache
def _kernels(dtype: torch.dtype) -> _Kernels:
    code = cpp_source("unfold.cpp", dtype)
    return _Kernels(
        toolchain.function(code, "unfold", *[c_void_p] * 3, c_int),
        toolchain.function(code, "fold", *[c_void_p] * 4, c_int),
        toolchain.function(code, "swap_axes", c_void_p, c_void_p, *[c_int64] * 3, c_int),
    )
