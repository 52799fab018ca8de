"""Calls winograd.cpp. Each function gives `None` where the result is not finite, which only a direct sum gets right."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from .. import buffers, toolchain
from .layout import channels_last, empty_channels_last
from .native import Geometry, address, cpp_source, filter_refusal

_FEWEST_CHANNELS = 16  # below this the transforms cost more than they save


def source(dtype: torch.dtype, side: int) -> str:
    return f"#define SIDE {side}\n{cpp_source('winograd.cpp', dtype)}"


def refusal(image: Tensor, weight: Tensor, _: Tensor | None, geometry: Geometry) -> str | None:
    if weight.shape[2:] != (3, 3) or (geometry.stride, geometry.dilation) != ((1, 1), (1, 1)):
        return "not a plain 3x3 filter of stride 1"
    return "too few channels" if min(weight.shape[:2]) < _FEWEST_CHANNELS else filter_refusal(image, weight, geometry)


def forward(side: int, image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor | None:
    shape = len(image), len(weight), *geometry.result_size(image.shape, weight.shape)
    return _convolve(side, image, geometry.padding, weight, bias, False, shape)


def input_gradient(side: int, image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> Tensor | None:
    return _convolve(side, grad, tuple(2 - pad for pad in geometry.padding), weight, None, True, image.shape)


def weight_gradient(side: int, image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> Tensor | None:
    grad, image, result = channels_last(grad), channels_last(image), buffers.empty(weight.shape, torch.float32)
    arguments = _describe(image, geometry.padding), _describe(grad), result.data_ptr(), len(image)
    return result.to(weight.dtype) if _launch(_kernels(image.dtype, side)[1], *arguments) else None


def _convolve(
    side: int,
    image: Tensor,
    padding: tuple[int, ...],
    weight: Tensor,
    bias: Tensor | None,
    backward: bool,
    shape: tuple[int, ...],
) -> Tensor | None:
    image, weight, result = channels_last(image), weight.float().contiguous(), empty_channels_last(shape, image.dtype)
    bias = None if bias is None else bias.float().contiguous()
    arguments = _describe(image, padding), weight.data_ptr(), address(bias), backward, _describe(result), len(image)
    return result if _launch(_kernels(image.dtype, side)[0], *arguments) else None


def _describe(image: Tensor, padding: tuple[int, ...] = (0, 0)) -> ctypes.Array[c_int64]:
    _, channels, height, width = image.shape
    return (c_int64 * 6)(image.data_ptr(), height, width, channels, *padding)


def _launch(kernel: Callable[..., int], *arguments: Any) -> bool:
    threads = torch.get_num_threads()
    scratch = buffers.empty((kernel(*arguments, None, threads),), torch.float32)
    return bool(kernel(*arguments, scratch.data_ptr(), threads))


@functools.cache
def _kernels(dtype: torch.dtype, side: int) -> tuple[Callable[..., int], Callable[..., int]]:
    code, last = source(dtype, side), (c_void_p, c_int64, c_void_p, c_int)
    return (
        toolchain.function(code, "convolve", c_void_p, c_void_p, c_void_p, c_bool, *last, returns=c_int64),
        toolchain.function(code, "correlate", c_void_p, c_void_p, *last, returns=c_int64),
    )
