"""Max pooling."""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import FLOATS, Type, attributes_of, inputs_of, rank_of, shape_of
from ortmodule.operators.convolution import per_axis, symmetric, window_attributes
from ortmodule.operators.table import ATEN_ON_GPU, Call, Wants, aten, binder, gradient, translation
from ortmodule_kernels.convolution import max_pool as kernels

# A MaxPool that also gives each maximum's place in its image, in int32. Backward then has no need of the input.
MAX_POOL_WITH_PLACES = "ortmodule::MaxPoolWithPlaces"

ATEN_ON_GPU.add(aten.max_pool2d.default)


@translation(aten.max_pool2d.default)
def _max_pool(g: Builder, out: Type, x: ir.Value, size: list[Any], strides: list[Any], *options: Any) -> Any:
    padding, dilations, ceil_mode = options
    window = window_attributes(2, strides or size, padding, dilations)
    if window is None or rank_of(x) != 4 or out.dtype not in FLOATS:
        return None
    attributes = {"kernel_shape": per_axis(size, 2), "ceil_mode": int(ceil_mode), **window}
    return g.MaxPool(x, like=out, **attributes)


def _window_of(node: ir.Node) -> kernels.Window:
    attributes = attributes_of(node)
    sizes = attributes["kernel_shape"], attributes["strides"], symmetric(attributes["pads"]), attributes["dilations"]
    size, stride, padding, dilation = map(tuple, sizes)
    return kernels.Window(size, stride, padding, dilation, bool(attributes.get("ceil_mode")))


def _bind_pool(fast: bool, node: ir.Node) -> Call:
    run, window = kernels.forward.prepare() if fast else kernels.forward.reference.run, _window_of(node)
    with_places = len(node.outputs) > 1

    def max_pool(x: Tensor) -> Any:
        results = run(x, window, with_places)
        return results if with_places else results[0]

    return Call(max_pool, [Wants.TENSOR])


def _bind_unpool(fast: bool, node: ir.Node) -> Call:
    run, window = kernels.backward.prepare() if fast else kernels.backward.reference.run, _window_of(node)

    def max_pool_grad(dy: Tensor, places: Tensor, size: list[int]) -> Tensor:
        return run(places, window, dy, size)

    return Call(max_pool_grad, [Wants.TENSOR, Wants.TENSOR, Wants.PYTHON])


_BINDERS: dict[str, Callable[..., Call]] = {
    "MaxPool": _bind_pool,
    MAX_POOL_WITH_PLACES: _bind_pool,
    "ortmodule::Unpool": _bind_unpool,
}
for _name, _bind in _BINDERS.items():
    binder(_name)(functools.partial(_bind, False))
    binder(_name, fast=True)(functools.partial(_bind, True))


@binder("ortmodule::MaxPoolGrad")
def _bind_gradient(node: ir.Node) -> Call:
    window = _window_of(node)

    def max_pool_grad(x: Tensor, dy: Tensor) -> Tensor:
        _, places = aten.max_pool2d_with_indices(x.detach(), *window)
        return aten.max_pool2d_with_indices_backward(dy, x, *window, places)

    return Call(max_pool_grad, [Wants.TENSOR] * 2)


@gradient("MaxPool")
def _max_pool_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    (x,) = inputs_of(node)
    return [g.op("ortmodule::MaxPoolGrad", x, dy, **attributes_of(node))]


@gradient(MAX_POOL_WITH_PLACES)
def _gradient_by_places(g: Builder, node: ir.Node, dy: ir.Value, _: None) -> list[ir.Value]:
    (x,) = inputs_of(node)
    return [g.op("ortmodule::Unpool", dy, node.outputs[1], shape_of(x)[2:], like=x, **attributes_of(node))]
