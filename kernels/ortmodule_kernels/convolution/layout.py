"""Images keep PyTorch's axes, [N, C, ...], while in memory the channels of a pixel are adjacent."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import buffers


class Geometry(NamedTuple):
    """How a window moves over an image; one entry for each spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1

    def result_size(self, image: Tensor, weight: Tensor) -> tuple[int, ...]:
        axes = zip(image.shape[2:], weight.shape[2:], self.stride, self.padding, self.dilation)
        return tuple((size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes)


def empty_channels_last(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    batch, channels, *size = shape
    image = buffers.empty((batch, *size, channels), dtype)
    *outer, inner = image.stride()
    return image.as_strided_(shape, (outer[0], inner, *outer[1:]))  # in place, so that autograd sees no view


def is_channels_last(image: Tensor) -> bool:
    return image.movedim(1, -1).is_contiguous()


def channels_last(image: Tensor) -> Tensor:
    return image if is_channels_last(image) else empty_channels_last(image.shape, image.dtype).copy_(image)
