"""Two-dimensional convolution on the CPU and its two gradients. Images come out channels-last.

A weight or bias may be float32 beside 16-bit images, as under autocast; its gradient then is too.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..choice import Choice, bucket
from . import winograd
from .layout import Geometry, channels_last

_SAMPLE_MULTIPLICATIONS = 1 << 30  # larger batches are timed on their first images
_LARGE_WEIGHT = 1 << 18


def _arranged(image: Tensor, layout: torch.memory_format) -> Tensor:
    return channels_last(image) if layout == torch.channels_last else image.contiguous()


def _window(geometry: Geometry) -> tuple[Any, ...]:
    return geometry.stride, geometry.padding, geometry.dilation, False, (0, 0), geometry.groups


def _forward(layout: torch.memory_format, image: Tensor, weight: Tensor, bias: Any, geometry: Geometry) -> Tensor:
    weight, bias = weight.to(image.dtype), None if bias is None else bias.to(image.dtype)
    return channels_last(torch.convolution(_arranged(image, layout), weight, bias, *_window(geometry)))


def _input_gradient(
    layout: torch.memory_format, image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry
) -> Tensor:
    operands = _arranged(grad, layout), torch.empty_like(image, memory_format=layout), weight.to(image.dtype)
    result, _, _ = torch.ops.aten.convolution_backward(*operands, None, *_window(geometry), [True, False, False])
    return channels_last(result)


def _weight_gradient(
    layout: torch.memory_format, image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry
) -> Tensor:
    unread = torch.empty_like(weight, dtype=image.dtype, memory_format=layout)
    operands = _arranged(grad, layout), _arranged(image, layout), unread
    _, result, _ = torch.ops.aten.convolution_backward(*operands, None, *_window(geometry), [False, True, False])
    return result.to(weight.dtype).contiguous()


def _size_class(image: Tensor, weight: Tensor, _: Tensor | None, geometry: Geometry) -> Hashable:
    return image.dtype, weight.dtype, weight.shape, geometry, bucket(len(image)), bucket(image.shape[2:].numel())


def _sample(image: Tensor, weight: Tensor, third: Tensor | None, geometry: Geometry) -> Any:
    height, width = geometry.result_size(image, weight)
    count = max(torch.get_num_threads(), _SAMPLE_MULTIPLICATIONS // max(1, height * width * weight.numel()))
    return (image[:count], weight, third if third is None or third.dim() == 1 else third[:count], geometry), {}


def _channels_first_refusal(*arguments: Any) -> str | None:
    """It can win only where oneDNN reorders large channels-last weights slowly; elsewhere it would just cost a trial."""
    _, weight, *_ = arguments
    return None if weight.numel() >= _LARGE_WEIGHT and winograd.refusal(*arguments) else "not worth timing"


def _choice(name: str, direct: Callable[..., Tensor], fast: Callable[..., Tensor | None], *sides: int) -> Choice:
    """The operator takes an image, a weight, then a bias or the result's gradient, and the geometry."""
    reference = functools.partial(direct, torch.channels_last)

    def by_winograd(side: int, *arguments: Any) -> Tensor:
        result = fast(side, *arguments)
        return reference(*arguments) if result is None else result

    operator = Choice(name, reference, _size_class, _sample)
    for side in sides:
        operator.candidate(f"winograd{side}", winograd.refusal)(functools.partial(by_winograd, side))
    operator.candidate("aten_channels_first", _channels_first_refusal)(functools.partial(direct, torch.contiguous_format))
    return operator


# Tiles of 2 round no worse than a direct sum, and tiles of 4 about 2.5 times worse. That is kept out of the forward
# pass, where a ReLU can turn a last bit into a different gradient.
forward = _choice("convolution", _forward, winograd.forward, 2)
input_gradient = _choice("convolution_input_gradient", _input_gradient, winograd.input_gradient, 4, 2)
weight_gradient = _choice("convolution_weight_gradient", _weight_gradient, winograd.weight_gradient, 4, 2)
