"""What the C++ kernels of this package have in common."""

from collections.abc import Hashable, Sequence
from ctypes import Array, c_int64
from pathlib import Path

import torch
from torch import Tensor

from ..choice import bucket
from ..toolchain import CPP_TYPES
from .layout import Geometry, is_channels_last

_SAMPLE_ELEMENTS = 1 << 19
_MANY_CHANNELS = 64  # they fill whole vectors, and more change nothing


def cpp_source(file_name: str, dtype: torch.dtype) -> str:
    return f"#define ELEMENT {CPP_TYPES[dtype]}\n{Path(__file__).with_name(file_name).read_text()}"


def cpp_refusal(image: Tensor) -> str | None:
    fits = image.is_cpu and image.dtype in CPP_TYPES and image.numel()
    return None if fits else "not a non-empty float32 or 16-bit image on the CPU"


def filter_refusal(image: Tensor, weight: Tensor, geometry: Geometry) -> str | None:
    return window_refusal(image, weight, geometry) if geometry.groups == 1 else "the channels are in groups"


def window_refusal(image: Tensor, weight: Tensor, geometry: Geometry) -> str | None:
    if image.shape[1] != weight.shape[1] * geometry.groups or not weight.numel():
        return "the filters do not fit the channels"
    return cpp_refusal(image) or (None if min(geometry.result_size(image, weight)) > 0 else "no window fits")


def image_class(images: Tensor) -> tuple[Hashable, ...]:
    """The size class for work that is the same in each channel. Past the size of a sample, all batches share one."""
    elements, channels = min(images.numel(), _SAMPLE_ELEMENTS), min(images.shape[1], _MANY_CHANNELS)
    return images.device.type, images.dtype, bucket(elements), bucket(channels), is_channels_last(images)


def sample_count(images: Tensor) -> int:
    """How many images of a batch are enough for a trial of such work."""
    return max(2, _SAMPLE_ELEMENTS // images.shape[1:].numel())


def describe_windows(shape: Sequence[int], *by_axis: Sequence[int]) -> Array[c_int64]:
    """`Windows` of images.h, from the images' shape and the result's size, taps, stride, padding and dilation."""
    down, across = zip(shape[2:], *by_axis)
    return (c_int64 * 14)(*shape[:2], *down, *across)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
