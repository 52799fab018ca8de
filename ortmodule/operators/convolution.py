"""Convolutions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import FLOATS, Type, attributes_of, device_of, inputs_of, rank_of
from ortmodule.operators.table import (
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
from ortmodule_kernels.convolution.native import Geometry

traits("Conv", flops=lambda node, y, x, weight, *_: 2 * y.numel() * math.prod(weight.shape[1:]))
traits("ConvTranspose", flops=lambda node, y, x, weight, *_: 2 * x.numel() * math.prod(weight.shape[1:]))
for _name in ("ortmodule::ConvInputGrad", "ortmodule::ConvWeightGrad"):
    traits(_name, flops=lambda node, result, dy, x, weight: 2 * dy.numel() * math.prod(weight.shape[1:]))


def per_axis(sizes: list[Any], rank: int) -> list[Any]:
    return sizes * rank if len(sizes) == 1 else sizes


def window_attributes(rank: int, strides: list[Any], padding: list[Any], dilations: list[Any]) -> dict[str, Any] | None:
    """ONNX's attributes for a sliding window, unless one of them is symbolic."""
    if not all(isinstance(size, int) for size in strides + padding + dilations):
        return None
    strides, padding, dilations = (per_axis(sizes, rank) for sizes in (strides, padding, dilations))
    return {"strides": strides, "pads": padding * 2, "dilations": dilations}


def symmetric(pads: list[int]) -> list[int]:
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if before != after:
        raise NotImplementedError(f"uneven padding {pads}")
    return before


@translation(aten.convolution.default)
def _convolution(g: Builder, out: Type, x: ir.Value, weight: ir.Value, bias: ir.Value | None, *options: Any) -> Any:
    strides, padding, dilations, transposed, extra, groups = options
    window = window_attributes(rank_of(x) - 2, strides, padding, dilations)
    operands = [x, weight, *([bias] if bias else [])]
    if window is None or out.dtype not in FLOATS or not isinstance(groups, int):
        return None
    if not transposed:
        return g.Conv(*operands, group=groups, **window, like=out)
    extra = per_axis(extra, rank_of(x) - 2)  # with more than a stride of it, it is no convolution's gradient
    fits = all(isinstance(size, int) and size < stride for size, stride in zip(extra, window["strides"]))
    if not fits or out.device != "cpu" or 0 in out.shape:
        return None
    return g.ConvTranspose(*operands, group=groups, output_padding=extra, **window, like=out)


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
    return torch.convolution(x, weight, bias, strides, symmetric(pads), dilations, False, [0] * len(strides), group)


@kernel("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    output_padding: list[int],
    group: int = 1,
) -> Tensor:
    return torch.convolution(x, weight, bias, strides, symmetric(pads), dilations, True, output_padding, group)


def _backward(dy: Tensor, x: Tensor, weight: Tensor, wanted: int, *options: Any) -> Tensor:
    strides, pads, dilations, group = options
    window = strides, symmetric(pads), dilations, False, [0] * len(strides), group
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


def _on_images(operator: Choice, node: ir.Node) -> tuple[Callable[..., Tensor], Geometry]:
    """`operator` for the node's window. To the kernels, a sequence is an image of one row."""
    attributes, run = attributes_of(node), operator.prepare()
    stride, padding, dilation = map(
        tuple, (attributes["strides"], symmetric(attributes["pads"]), attributes["dilations"])
    )
    geometry = Geometry(stride, padding, dilation, attributes.get("group", 1))
    if len(stride) > 1:
        return lambda x, weight, third: run(x, weight, third, geometry), geometry
    in_a_row = Geometry((1, *stride), (0, *padding), (1, *dilation), geometry.groups)

    def run_on_rows(x: Tensor, weight: Tensor, third: Tensor | None) -> Tensor:
        third = third if third is None or third.dim() == 1 else third.unsqueeze(2)
        return run(x.unsqueeze(2), weight.unsqueeze(2), third, in_a_row).squeeze_(2)

    return run_on_rows, geometry


def _convolution_on_cpu(node: ir.Node) -> Callable[..., Tensor]:
    run, _ = _on_images(filters.smooth_forward if facts(node).smooth else filters.forward, node)

    def convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return run(x, weight, bias)

    return convolution


def _transposed_on_cpu(node: ir.Node) -> Callable[..., Tensor]:
    (run, geometry), extra = _on_images(filters.input_gradient, node), node.attributes["output_padding"].as_ints()

    def transposed_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        size = map(sum, zip(geometry.smallest_image(x.shape, weight.shape), extra))
        y = run(x.new_empty(()).expand(len(x), weight.shape[1] * geometry.groups, *size), weight, x)
        return y if bias is None else y.add_(bias.view(-1, *[1] * len(extra)))

    return transposed_convolution


def _gradient_on_cpu(operator: Choice, node: ir.Node) -> Callable[..., Tensor]:
    run, _ = _on_images(operator, node)

    def convolution_gradient(dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return run(x, weight, dy)

    convolution_gradient.__name__ = operator.name.replace("gradient", "grad")
    return convolution_gradient


def _bind_images(on_cpu: Callable[[ir.Node], Callable[..., Tensor]], node: ir.Node) -> Call:
    """On the CPU, convolutions choose among kernels that hand on channels-last images."""
    if device_of(node.outputs[0]) != "cpu":
        return bind(node, fast=False)
    return Call(on_cpu(node), [Wants.TENSOR] * len(node.inputs))


for _name, _on_cpu in (
    ("Conv", _convolution_on_cpu),
    ("ConvTranspose", _transposed_on_cpu),
    ("ortmodule::ConvInputGrad", functools.partial(_gradient_on_cpu, filters.input_gradient)),
    ("ortmodule::ConvWeightGrad", functools.partial(_gradient_on_cpu, filters.weight_gradient)),
):
    binder(_name, fast=True)(functools.partial(_bind_images, _on_cpu))


@gradient("Conv")
def _convolution_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    x, weight, *_ = inputs_of(node)
    # Only its shape is read. So `x` can be computed again later, in the kernel that reads its gradient.
    outline = g.full(x, 0) if device_of(x) == "cpu" else x
    return [
        g.op("ortmodule::ConvInputGrad", dy, outline, weight, like=x, **attributes_of(node)),
        g.op("ortmodule::ConvWeightGrad", dy, x, weight, like=weight, **attributes_of(node)),
        g.reduce("ReduceSum", dy, [0, *range(2, rank_of(dy))]),
    ]


@gradient("ConvTranspose")
def _transposed_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    x, weight, *_ = inputs_of(node)
    window = {name: value for name, value in attributes_of(node).items() if name != "output_padding"}
    return [
        g.Conv(dy, weight, like=x, **window),
        g.op("ortmodule::ConvWeightGrad", x, dy, weight, like=weight, **window),
        g.reduce("ReduceSum", dy, [0, *range(2, rank_of(dy))]),
    ]
