"""Calls direct.cpp."""

import functools
from collections.abc import Callable
from ctypes import Array, c_bool, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from .. import buffers, toolchain
from .layout import empty_channels_last, interleave, with_adjacent_channels
from .native import Geometry, address, as_floats, cpp_source, describe_windows, threads_for, window_refusal

_MOST_TAPS, _LARGEST_FILTER = 64, 1024  # along an axis, and in all
_FEW_CHANNELS = 16
_TILE_ROWS = 6
_MULTIPLICATIONS_PER_ELEMENT = 16  # that take as long as streaming it


def refusal(image: Tensor, weight: Tensor, _: Tensor | None, geometry: Geometry) -> str | None:
    if image.dtype != torch.float32 or image.dim() != 4:
        return "not float32 in two dimensions"
    if max(weight.shape[2:]) > _MOST_TAPS or weight.shape[2:].numel() > _LARGEST_FILTER:
        return "the filter is too large"
    if geometry.groups > 1 and weight.shape[1] < _TILE_ROWS:
        return "too few channels in a group"
    return window_refusal(image, weight, geometry)


def weight_gradient_refusal(image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> str | None:
    if reason := refusal(image, weight, grad, geometry):
        return reason
    channels = weight.shape[1] * (weight.shape[3] if _joins_taps(weight, geometry) else 1)
    return "too few channels for a tile" if channels < _TILE_ROWS else None


def forward(image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    shape = len(image), len(weight), *geometry.result_size(image.shape, weight.shape)
    if _joins_taps(weight, geometry):
        image, geometry = _joined(image, weight, geometry)
        weight = weight.permute(0, 3, 1, 2).flatten(1, 2)[..., None]
    image, result = with_adjacent_channels(image), empty_channels_last(shape, image.dtype)
    _launch(image, weight.shape, result, geometry, False, image, as_floats(weight), as_floats(bias), result)
    return result


def input_gradient(image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> Tensor:
    grad, result = with_adjacent_channels(grad), empty_channels_last(image.shape, image.dtype)
    _launch(result, weight.shape, grad, geometry, True, grad, as_floats(weight), None, result)
    return result


def weight_gradient(image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> Tensor:
    if _joins_taps(weight, geometry):
        outputs, inputs, rows, taps = weight.shape
        image, geometry = _joined(image, weight, geometry)
        joined = _correlate(image, torch.Size((outputs, taps * inputs, rows, 1)), grad, geometry)
        return weight.new_empty(weight.shape).copy_(joined.view(outputs, taps, inputs, rows).permute(0, 2, 3, 1))
    return _correlate(image, weight.shape, grad, geometry)


def _correlate(image: Tensor, filters: torch.Size, grad: Tensor, geometry: Geometry) -> Tensor:
    image, grad, result = (
        with_adjacent_channels(image),
        with_adjacent_channels(grad),
        buffers.empty(filters, image.dtype),
    )
    _launch(image, filters, grad, geometry, None, image, grad, result)
    return result


def _joins_taps(weight: Tensor, geometry: Geometry) -> bool:
    return weight.shape[1] < _FEW_CHANNELS and weight.shape[3] > 1 and geometry.groups == geometry.dilation[1] == 1


def _joined(image: Tensor, weight: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """A row of a window is one run of memory, so it can stand for one pixel with that many more channels."""
    padded, taps = interleave(image, geometry.padding[1]), weight.shape[3]
    batch, channels, height, width = padded.shape
    strides = height * width * channels, 1, width * channels, channels
    runs = padded.as_strided((batch, taps * channels, height, width - taps + 1), strides)
    return runs, geometry._replace(padding=(geometry.padding[0], 0))


def _launch(
    image: Tensor,
    filters: torch.Size,
    result: Tensor,
    geometry: Geometry,
    backward: bool | None,
    *tensors: Tensor | None,
) -> None:
    """`backward` is None for the filters' gradient."""
    problem, work = _problem(image.shape, image.stride(), filters, result.stride(), geometry)
    convolve, correlate = _kernels()
    kernel, threads = correlate if backward is None else convolve, threads_for(work)
    arguments = problem, *(() if backward is None else (backward,)), *map(address, tensors)
    scratch = buffers.empty((kernel(*arguments, None, threads),), torch.float32)
    kernel(*arguments, scratch.data_ptr(), threads)


@functools.lru_cache(maxsize=1024)
def _problem(
    images: torch.Size, strides: tuple[int, ...], filters: torch.Size, results: tuple[int, ...], geometry: Geometry
) -> tuple[Array[c_int64], int]:
    """`Problem` of direct.cpp, and how much work it is."""
    size = geometry.result_size(images, filters)
    windows = describe_windows((images[0], filters[1], *images[2:]), size, filters[2:], *geometry[:3])
    fields = (
        *windows,
        filters[0] // geometry.groups,
        geometry.groups,
        strides[0],
        *strides[2:],
        results[0],
        *results[2:],
    )
    work = images[0] * size[0] * size[1] * filters.numel() // _MULTIPLICATIONS_PER_ELEMENT
    return (c_int64 * len(fields))(*fields), work


@functools.cache
def _kernels() -> tuple[Callable[..., int], Callable[..., int]]:
    code = cpp_source("direct.cpp", torch.float32)
    return (
        toolchain.function(code, "convolve", c_void_p, c_bool, *[c_void_p] * 5, c_int, returns=c_int64),
        toolchain.function(code, "correlate", *[c_void_p] * 5, c_int, returns=c_int64),
    )
