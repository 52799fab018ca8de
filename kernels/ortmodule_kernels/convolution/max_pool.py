"""Two-dimensional max pooling and its gradient. The places of the maxima are ATen's indices, in int32."""

import functools
from collections.abc import Callable, Hashable, Sequence
from ctypes import Array, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import buffers, toolchain
from ..choice import Choice, random_like
from .layout import channels_last, empty_channels_last, is_channels_last
from .native import address, cpp_refusal, cpp_source, describe_windows, image_class, sample_count, threads_for


class Window(NamedTuple):
    """In the order of ATen's arguments."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool


def _aten_forward(x: Tensor, window: Window, with_places: bool) -> tuple[Tensor, Tensor | None]:
    y, places = torch.ops.aten.max_pool2d_with_indices(x, *window)
    return y, places.int() if with_places else None


def _aten_backward(places: Tensor, window: Window, grad: Tensor, size: Sequence[int]) -> Tensor:
    """`size` is the height and width of the images."""
    outline = grad.new_zeros(()).expand(*grad.shape[:2], *size)
    return torch.ops.aten.max_pool2d_with_indices_backward(grad, outline, *window, places.long())


def _size_class(images: Tensor, window: Window, third: Tensor | bool, *_: Any) -> Hashable:
    return *image_class(images), window, third.dtype if isinstance(third, Tensor) else third


def _sample(x: Tensor, *others: Any) -> Any:
    return (random_like(x[: sample_count(x)]), *others), {}


def _sample_backward(places: Tensor, window: Window, grad: Tensor, size: Sequence[int]) -> Any:
    count = sample_count(places)
    return (places[:count], window, random_like(grad[:count]), size), {}


def _refusal(x: Tensor, *_: Any) -> str | None:
    return cpp_refusal(x) or (None if is_channels_last(x) else "not channels-last")


def _backward_refusal(places: Tensor, window: Window, grad: Tensor, _: Sequence[int]) -> str | None:
    return cpp_refusal(grad) or (None if is_channels_last(places) else "not channels-last")


forward = Choice("max_pool", _aten_forward, _size_class, _sample, may_draw=False)
backward = Choice("max_pool_gradient", _aten_backward, _size_class, _sample_backward, may_draw=False)


@forward.candidate("cpp", _refusal)
def _cpp_forward(x: Tensor, window: Window, with_places: bool) -> tuple[Tensor, Tensor | None]:
    shape, problem = _problem(tuple(x.shape), window)
    results = empty_channels_last(shape, x.dtype), empty_channels_last(shape, torch.int32) if with_places else None
    _kernels(x.dtype)[0](problem, x.data_ptr(), *map(address, results), threads_for(x.numel()))
    return results


@backward.candidate("cpp", _backward_refusal)
def _cpp_backward(places: Tensor, window: Window, grad: Tensor, size: Sequence[int]) -> Tensor:
    shape = *grad.shape[:2], *size
    x_grad = empty_channels_last(shape, grad.dtype)
    tensors = channels_last(grad), places, x_grad, buffers.empty((sum(size), 2), torch.int32)
    _kernels(grad.dtype)[1](_problem(shape, window)[1], *map(address, tensors), threads_for(x_grad.numel()))
    return x_grad


@functools.lru_cache(maxsize=256)
def _problem(shape: tuple[int, ...], window: Window) -> tuple[tuple[int, ...], Array[c_int64]]:
    """The result's shape, and what max_pool.cpp reads. ATen works out the first, and rejects a window that is wrong."""
    size = torch.max_pool2d(torch.empty((0, 1, *shape[2:]), device="cpu"), *window).shape[2:]
    return (*shape[:2], *size), describe_windows(shape, size, *window[:4])


@functools.cache
def _kernels(dtype: torch.dtype) -> tuple[Callable[..., None], Callable[..., None]]:
    code = cpp_source("max_pool.cpp", dtype)
    return (
        toolchain.function(code, "forward", *[c_void_p] * 4, c_int),
        toolchain.function(code, "backward", *[c_void_p] * 5, c_int),
    )
