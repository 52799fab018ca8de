"""Convolution on the CPU and its two gradients. Images come out channels-last.

A weight or bias may be float32 beside 16-bit images, as under autocast; its gradient then is too.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..choice import Choice, bucket, random_like
from . import depthwise, direct, unfold, winograd
from .layout import channels_last, empty_channels_last
from .native import Geometry

_SAMPLE_MULTIPLICATIONS = 1 << 30  # larger batches are timed on their first images
_SHORTEST_RUN = 32


def _window(geometry: Geometry) -> tuple[Any, ...]:
    return geometry.stride, geometry.padding, geometry.dilation, False, (0,) * len(geometry.stride), geometry.groups


def _forward(image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    weight, bias = weight.to(image.dtype), None if bias is None else bias.to(image.dtype)
    return channels_last(torch.convolution(channels_last(image), weight, bias, *_window(geometry)))


def _input_gradient(image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> Tensor:
    operands = channels_last(grad), empty_channels_last(image.shape, image.dtype), weight.to(image.dtype)
    result, _, _ = torch.ops.aten.convolution_backward(*operands, None, *_window(geometry), [True, False, False])
    return channels_last(result)


def _weight_gradient(image: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> Tensor:
    operands = channels_last(grad), channels_last(image), empty_channels_last(weight.shape, image.dtype)
    _, result, _ = torch.ops.aten.convolution_backward(*operands, None, *_window(geometry), [False, True, False])
    return result.to(weight.dtype).contiguous()


def _size_class(image: Tensor, weight: Tensor, _: Tensor | None, geometry: Geometry) -> Hashable:
    return image.dtype, weight.dtype, weight.shape, geometry, bucket(len(image)), bucket(image.shape[2:].numel())


def _sample(image: Tensor, weight: Tensor, third: Tensor | None, geometry: Geometry) -> Any:
    multiplications = math.prod(geometry.result_size(image.shape, weight.shape)) * weight.numel()
    count = max(torch.get_num_threads(), _SAMPLE_MULTIPLICATIONS // max(1, multiplications))
    tensors = image[:count], weight, third if third is None or third.dim() == 1 else third[:count]
    return (*(x if x is None else random_like(x, seed) for seed, x in enumerate(tensors)), geometry), {}


def _unfold_refusal(image: Tensor, weight: Tensor, *others: Any) -> str | None:
    """Spares it the trials that it always loses."""
    if weight.shape[1] * weight.shape[-1] < _SHORTEST_RUN:
        return "too few channels to copy quickly"
    is_beaten = not (winograd.refusal(image, weight, *others) and direct.refusal(image, weight, *others))
    return "another is faster" if is_beaten else unfold.refusal(image, weight, *others)


def _choice(name: str, reference: Callable[..., Tensor], *sides: int) -> Choice:
    """The operator takes an image, a weight, then a bias or the result's gradient, and the geometry."""

    def by_winograd(side: int, *arguments: Any) -> Tensor:
        result = getattr(winograd, name)(side, *arguments)
        return reference(*arguments) if result is None else result

    operator = Choice(f"convolution_{name}".removesuffix("_forward"), reference, _size_class, _sample, may_draw=False)
    for side in sides:
        operator.candidate(f"winograd{side}", winograd.refusal)(functools.partial(by_winograd, side))
    direct_refusal = direct.weight_gradient_refusal if name == "weight_gradient" else direct.refusal
    operator.candidate("direct", direct_refusal)(getattr(direct, name))
    operator.candidate("unfold", _unfold_refusal)(getattr(unfold, name))
    operator.candidate("depthwise", depthwise.refusal)(getattr(depthwise, name))
    return operator


# Tiles of 2 round no worse than a direct sum, and tiles of 4 about 2.5 times worse. That is kept out of a forward
# pass in which a ReLU can turn a last bit into a different gradient.
forward = _choice("forward", _forward, 2)
smooth_forward = _choice("forward", _forward, 4, 2)
input_gradient = _choice("input_gradient", _input_gradient, 4, 2)
weight_gradient = _choice("weight_gradient", _weight_gradient, 4, 2)
