"""`Resample` and `ResampleGrad`: an ATen operator that is linear along each axis of an image, and its transpose.

Both take images and the height and width of their result. The attribute `method` is a `resample.Method`, in JSON.
"""

import functools
import json
import re
from typing import Any

import onnx_ir as ir
from torch import Tensor

from graph_transformers.inference import constant_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import attributes_of, inputs_of, shape_of
from ortmodule.operators.aten import aten_name
from ortmodule.operators.convolution import per_axis
from ortmodule.operators.table import Call, Wants, binder, gradient
from ortmodule_kernels.choice import Choice
from ortmodule_kernels.convolution import resample
from ortmodule_kernels.convolution.resample import Method

RESAMPLE = "ortmodule::Resample"

_UPSAMPLING = re.compile("_?upsample_(nearest|nearest_exact|bilinear|bicubic)2d")


def method_of(node: ir.Node) -> Method | None:
    """What an ATen node does, if it is such an operator and none of its options is symbolic."""
    name = aten_name(node)
    if _UPSAMPLING.fullmatch(name) and node.attributes.get_string("overload_name") == "vec":
        *flags, scales = options = list(map(_known, node.inputs[-1 if "nearest" in name else -2 :]))
        down, across = zip(scales) if isinstance(scales, list) else ((), ())
        return None if ... in options or isinstance(scales, float) else Method(name, down, across, tuple(flags))
    match name, list(map(_known, node.inputs[1:] if name else ())):
        case "_adaptive_avg_pool2d", _:
            return Method(name)
        case "reflection_pad2d" | "replication_pad2d", [[left, right, top, bottom]]:
            return Method(name, (top, bottom), (left, right))
        case "avg_pool2d", [[*size], [*padding], bool(ceil_mode), bool(counts_padding), None]:  # with no strides
            return _pool(size, size, padding, (ceil_mode, counts_padding))
        case "avg_pool2d", [[*size], [*strides], [*padding], bool(ceil_mode), bool(counts_padding), None]:
            return _pool(size, strides, padding, (ceil_mode, counts_padding))
    return None


def _pool(size: list[int], strides: list[int], padding: list[int], flags: tuple[bool, bool]) -> Method:
    down, across = zip(*(per_axis(each, 2) for each in (size, strides, padding)))
    return Method("avg_pool2d", down, across, flags)


def _known(value: ir.Value | None) -> Any:
    """As a Python value, or an ellipsis if it is not a constant."""
    return None if value is None else ... if (data := constant_of(value)) is None else data.tolist()


def _bind(choice: Choice, fast: bool, node: ir.Node) -> Call:
    operator, *options = json.loads(node.attributes["method"].as_string())
    run, method = choice.prepare() if fast else choice.reference.run, Method(operator, *map(tuple, options))

    def resample_images(images: Tensor, size: list[int]) -> Tensor:
        return run(images, method, size)

    resample_images.__name__ = operator.strip("_") + "_grad" * (choice is resample.backward)
    return Call(resample_images, [Wants.TENSOR, Wants.PYTHON])


for _name, _choice in (RESAMPLE, resample.forward), (f"{RESAMPLE}Grad", resample.backward):
    binder(_name)(functools.partial(_bind, _choice, False))
    binder(_name, fast=True)(functools.partial(_bind, _choice, True))


@gradient(RESAMPLE)
def _resample_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    x = inputs_of(node)[0]
    return [g.op(f"{RESAMPLE}Grad", dy, shape_of(x)[2:], like=x, **attributes_of(node))]
