"""What the C++ kernels of this package have in common."""

from collections.abc import Hashable, Sequence
from ctypes import Array, c_int64
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..choice import bucket
from ..toolchain import CPP_TYPES

_SAMPLE_ELEMENTS = 1 << 19
_MANY_CHANNELS = 64  # they fill whole vectors, and more change nothing
_PARALLEL_ELEMENTS = 1 << 15


class Geometry(NamedTuple):
    """How a window moves over an image; one entry for each spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1

    def result_size(self, images: Sequence[int], filters: Sequence[int]) -> tuple[int, ...]:
        axes = zip(images[2:], filters[2:], self.stride, self.padding, self.dilation)
        return tuple((size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes)

    def smallest_image(self, results: Sequence[int], filters: Sequence[int]) -> tuple[int, ...]:
        axes = zip(results[2:], filters[2:], self.stride, self.padding, self.dilation)
        return tuple((size - 1) * step - 2 * pad + gap * (taps - 1) + 1 for size, taps, step, pad, gap in axes)


def cpp_source(file_name: str, dtype: torch.dtype) -> str:
    return f"#define ELEMENT {CPP_TYPES[dtype]}\n{Path(__file__).with_name(file_name).read_text()}"


def cpp_refusal(image: Tensor) -> str | None:
    fits = image.is_cpu and image.dtype in CPP_TYPES and image.numel()
    return None if fits else "not a non-empty float32 or 16-bit image on the CPU"


def filter_refusal(image: Tensor, weight: Tensor, geometry: Geometry) -> str | None:
    return window_refusal(image, weight, geometry) if geometry.groups == 1 else "the channels are in groups"


def window_refusal(image: Tensor, weight: Tensor, geometry: Geometry) -> str | None:
    if image.dim() != 4:
        return "not two-dimensional"
    if image.shape[1] != weight.shape[1] * geometry.groups or not weight.numel():
        return "the filters do not fit the channels"
    return cpp_refusal(image) or (
        None if min(geometry.result_size(image.shape, weight.shape)) > 0 else "no window fits"
    )


def image_class(images: Tensor) -> tuple[Hashable, ...]:
    """The size class for work that is the same in each channel. Past the size of a sample, all batches share one."""
    elements, channels = min(images.numel(), _SAMPLE_ELEMENTS), min(images.shape[1], _MANY_CHANNELS)
    return images.device.type, images.dtype, bucket(elements), bucket(channels), images.stride(1) == 1


def sample_count(images: Tensor) -> int:
    """How many images of a batch are enough for a trial of such work."""
    return max(2, _SAMPLE_ELEMENTS // images.shape[1:].numel())


def describe_windows(shape: Sequence[int], *by_axis: Sequence[int]) -> Array[c_int64]:
    """`Windows` of images.h, from the images' shape and the result's size, taps, stride, padding and dilation."""
    down, across = zip(shape[2:], *by_axis)
    return (c_int64 * 14)(*shape[:2], *down, *across)


def threads_for(elements: int) -> int:
    return torch.get_num_threads() if elements >= _PARALLEL_ELEMENTS else 1


def as_floats(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
