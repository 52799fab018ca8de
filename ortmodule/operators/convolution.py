"""Convolution and pooling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import FLOATS, Type, attributes_of, device_of, inputs_of, rank_of
from ortmodule.operators.table import (
    ATEN_ON_GPU,
    Call,
    Wants,
    aten,
    bind,
    binder,
    gradient,
    kernel,
    traits,
    translation,
)
from ortmodule_kernels.choice import Choice
from ortmodule_kernels.convolution import filters
from ortmodule_kernels.convolution import max_pool as pooling
from ortmodule_kernels.convolution.layout import Geometry

traits("Conv", flops=lambda node, y, x, weight, *_: 2 * y.numel() * math.prod(weight.shape[1:]))
for _name in ("ortmodule::ConvInputGrad", "ortmodule::ConvWeightGrad"):
    traits(_name, flops=lambda node, result, dy, x, weight: 2 * dy.numel() * math.prod(weight.shape[1:]))


def _per_axis(sizes: list[Any], rank: int) -> list[Any]:
    return sizes * rank if len(sizes) == 1 else sizes


def _window(rank: int, strides: list[Any], padding: list[Any], dilations: list[Any]) -> dict[str, Any] | None:
    """ONNX's attributes for a sliding window, unless one of them is symbolic."""
    if not all(isinstance(size, int) for size in strides + padding + dilations):
        return None
    strides, padding, dilations = (_per_axis(sizes, rank) for sizes in (strides, padding, dilations))
    return {"strides": strides, "pads": padding * 2, "dilations": dilations}


def _symmetric(pads: list[int]) -> list[int]:
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if before != after:
        raise NotImplementedError(f"uneven padding {pads}")
    return before


@translation(aten.convolution.default)
def _convolution(g: Builder, out: Type, x: ir.Value, weight: ir.Value, bias: ir.Value | None, *options: Any) -> Any:
    strides, padding, dilations, transposed, _, groups = options
    window = _window(rank_of(x) - 2, strides, padding, dilations)
    if transposed or window is None or out.dtype not in FLOATS or not isinstance(groups, int):
        return None
    return g.Conv(x, weight, *([bias] if bias else []), group=groups, **window, like=out)


@kernel("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    group: int = 1,
) -> Tensor:
    return torch.convolution(x, weight, bias, strides, _symmetric(pads), dilations, False, [0] * len(strides), group)


def _backward(dy: Tensor, x: Tensor, weight: Tensor, wanted: int, *options: Any) -> Tensor:
    strides, pads, dilations, group = options
    window = strides, _symmetric(pads), dilations, False, [0] * len(strides), group
    return aten.convolution_backward(dy, x, weight, None, *window, [wanted == 0, wanted == 1, False])[wanted]


@kernel("ortmodule::ConvInputGrad")
def convolve_input_grad(
    dy: Tensor, x: Tensor, weight: Tensor, *, strides: list[int], pads: list[int], dilations: list[int], group: int = 1
) -> Tensor:
    return _backward(dy, x, weight, 0, strides, pads, dilations, group)


@kernel("ortmodule::ConvWeightGrad")
def convolve_weight_grad(
    dy: Tensor, x: Tensor, weight: Tensor, *, strides: list[int], pads: list[int], dilations: list[int], group: int = 1
) -> Tensor:
    return _backward(dy, x, weight, 1, strides, pads, dilations, group)


def _bind_images(operator: Choice, node: ir.Node) -> Call:
    """Two-dimensional convolutions on the CPU choose among kernels that hand on channels-last images."""
    result, attributes = node.outputs[0], attributes_of(node)
    if device_of(result) != "cpu" or rank_of(result) != 4:
        return bind(node, fast=False)
    strides, pads, dilations = (tuple(attributes[name]) for name in ("strides", "pads", "dilations"))
    geometry = Geometry(strides, tuple(_symmetric(list(pads))), dilations, attributes.get("group", 1))

    def convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return operator(x, weight, bias, geometry)

    def convolution_gradient(dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return operator(x, weight, dy, geometry)

    convolution_gradient.__name__ = f"convolution_{'input' if operator is filters.input_gradient else 'weight'}_grad"
    return Call(convolution if node.op_type == "Conv" else convolution_gradient, [Wants.TENSOR] * len(node.inputs))


binder("Conv", fast=True)(functools.partial(_bind_images, filters.forward))
binder("ortmodule::ConvInputGrad", fast=True)(functools.partial(_bind_images, filters.input_gradient))
binder("ortmodule::ConvWeightGrad", fast=True)(functools.partial(_bind_images, filters.weight_gradient))


@gradient("Conv")
def _convolution_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    x, weight, *_ = inputs_of(node)
    return [
        g.op("ortmodule::ConvInputGrad", dy, x, weight, like=x, **attributes_of(node)),
        g.op("ortmodule::ConvWeightGrad", dy, x, weight, like=weight, **attributes_of(node)),
        g.reduce("ReduceSum", dy, [0, *range(2, rank_of(dy))]),
    ]


ATEN_ON_GPU.add(aten.max_pool2d.default)


@translation(aten.max_pool2d.default)
def _max_pool(g: Builder, out: Type, x: ir.Value, size: list[Any], strides: list[Any], *options: Any) -> Any:
    padding, dilations, ceil_mode = options
    window = _window(2, strides or size, padding, dilations)
    if window is None or rank_of(x) != 4 or out.dtype not in FLOATS:
        return None
    attributes = {"kernel_shape": _per_axis(size, 2), "ceil_mode": int(ceil_mode), **window}
    return g.MaxPool(x, like=out, **attributes)


def _bind_pool(operator: Callable[..., Tensor], node: ir.Node) -> Call:
    attributes = attributes_of(node)
    sizes = attributes["kernel_shape"], attributes["strides"], _symmetric(attributes["pads"]), attributes["dilations"]
    size, stride, padding, dilation = map(tuple, sizes)
    window = pooling.Window(size, stride, padding, dilation, bool(attributes.get("ceil_mode")))

    def max_pool(x: Tensor, *dy: Tensor) -> Tensor:
        return operator(x, window, *dy)

    max_pool.__name__ += "_grad" * (node.op_type != "MaxPool")
    return Call(max_pool, [Wants.TENSOR] * len(node.inputs))


for _name, _operator in ("MaxPool", pooling.forward), ("ortmodule::MaxPoolGrad", pooling.backward):
    binder(_name)(functools.partial(_bind_pool, _operator.reference.run))
    binder(_name, fast=True)(functools.partial(_bind_pool, _operator))


@gradient("MaxPool")
def _max_pool_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    (x,) = inputs_of(node)
    return [g.op("ortmodule::MaxPoolGrad", x, dy, **attributes_of(node))]
