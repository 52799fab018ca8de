"""Two-dimensional max pooling and its gradient, which needs only the input."""

import functools
from collections.abc import Callable, Hashable
from ctypes import Array, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import toolchain
from ..choice import Choice, random_like
from .layout import channels_last, empty_channels_last, is_channels_last
from .native import cpp_refusal, cpp_source, describe_windows, image_class, sample_count


class Window(NamedTuple):
    """In the order of ATen's arguments."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool


def _aten_backward(x: Tensor, window: Window, grad: Tensor) -> Tensor:
    _, indices = torch.ops.aten.max_pool2d_with_indices(x.detach(), *window)
    return torch.ops.aten.max_pool2d_with_indices_backward(grad, x, *window, indices)


def _size_class(x: Tensor, window: Window, *_: Tensor) -> Hashable:
    return *image_class(x), window


def _sample(x: Tensor, window: Window, *grad: Tensor) -> Any:
    count = sample_count(x)
    return (x[:count], window, *(random_like(given[:count]) for given in grad)), {}


def _refusal(x: Tensor, *_: Any) -> str | None:
    return cpp_refusal(x) or (None if x.dim() == 4 and is_channels_last(x) else "not channels-last")


forward = Choice("max_pool", lambda x, window: torch.max_pool2d(x, *window), _size_class, _sample, may_draw=False)
backward = Choice("max_pool_gradient", _aten_backward, _size_class, _sample, may_draw=False)


@forward.candidate("cpp", _refusal)
def _cpp_forward(x: Tensor, window: Window) -> Tensor:
    shape, problem = _problem(x.shape, window)
    y = empty_channels_last(shape, x.dtype)
    _kernels(x.dtype)[0](problem, x.data_ptr(), y.data_ptr(), torch.get_num_threads())
    return y


@backward.candidate("cpp", _refusal)
def _cpp_backward(x: Tensor, window: Window, grad: Tensor) -> Tensor:
    (_, problem), grad, x_grad = _problem(x.shape, window), channels_last(grad), empty_channels_last(x.shape, x.dtype)
    _kernels(x.dtype)[1](problem, x.data_ptr(), grad.data_ptr(), x_grad.data_ptr(), torch.get_num_threads())
    return x_grad


@functools.lru_cache(maxsize=256)
def _problem(shape: torch.Size, window: Window) -> tuple[tuple[int, ...], Array[c_int64]]:
    """The result's shape, and what max_pool.cpp reads. ATen works out the first, and rejects a window that is wrong."""
    size = torch.max_pool2d(torch.empty((0, 1, *shape[2:]), device="cpu"), *window).shape[2:]
    return (*shape[:2], *size), describe_windows(shape, size, *window[:4])


@functools.cache
def _kernels(dtype: torch.dtype) -> tuple[Callable[..., None], Callable[..., None]]:
    code = cpp_source("max_pool.cpp", dtype)
    return (
        toolchain.function(code, "forward", *[c_void_p] * 3, c_int),
        toolchain.function(code, "backward", *[c_void_p] * 4, c_int),
    )
