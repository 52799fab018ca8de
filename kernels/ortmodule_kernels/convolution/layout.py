"""Images keep PyTorch's axes, [N, C, ...], while in memory the channels of a pixel are adjacent."""

import functools
from collections.abc import Callable, Hashable, Sequence
from ctypes import c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from .. import buffers, toolchain
from ..choice import Choice, random_like
from .native import cpp_refusal, cpp_source, image_class, sample_count, threads_for


def empty_channels_last(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _allocator(tuple(shape), dtype)()


@functools.lru_cache(maxsize=1024)
def _allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
    strides = [shape[1]]
    for size in reversed(shape[2:]):
        strides.insert(0, strides[0] * size)
    return buffers.allocator(shape, dtype, (strides[0], 1, *strides[1:]))


def is_channels_last(image: Tensor) -> bool:
    if image.dim() == 4:
        return image.is_contiguous(memory_format=torch.channels_last)
    return image.movedim(1, -1).is_contiguous()


def channels_last(image: Tensor) -> Tensor:
    return image if is_channels_last(image) else interleave(image, 0)


def with_adjacent_channels(image: Tensor) -> Tensor:
    """For a kernel that takes any other strides."""
    return image if image.stride(1) == 1 else channels_last(image)


def _aten_interleave(image: Tensor, margin: int) -> Tensor:
    """A channels-last copy, with a `margin` of zeros on both sides of the last axis."""
    result = empty_channels_last((*image.shape[:-1], image.shape[-1] + 2 * margin), image.dtype)
    (result.zero_()[..., margin:-margin] if margin else result).copy_(image)
    return result


def _size_class(image: Tensor, _: int) -> Hashable:
    return image_class(image)


def _sample(image: Tensor, margin: int) -> Any:
    return (random_like(image[: sample_count(image)]), margin), {}


def _refusal(image: Tensor, _: int) -> str | None:
    return cpp_refusal(image) or (None if image.dim() > 2 and image.is_contiguous() else "not in planes")


interleave = Choice("channels_last", _aten_interleave, _size_class, _sample, may_draw=False)


@interleave.candidate("cpp", _refusal)
def _cpp_interleave(image: Tensor, margin: int) -> Tensor:
    result = empty_channels_last((*image.shape[:-1], image.shape[-1] + 2 * margin), image.dtype)
    width = image.shape[-1] if margin else image.shape[2:].numel()
    sizes = *image.shape[:2], image.shape[2:].numel() // width, width, margin
    _kernel(image.dtype)(image.data_ptr(), result.data_ptr(), *sizes, threads_for(image.numel()))
    return result


@functools.cache
def _kernel(dtype: torch.dtype) -> Callable[..., None]:
    code = cpp_source("interleave.cpp", dtype)
    return toolchain.function(code, "interleave", c_void_p, c_void_p, *[c_int64] * 5, c_int)
