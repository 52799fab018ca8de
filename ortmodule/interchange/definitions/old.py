"""What operators meant in opsets before 13, where today's definition does not cover it.

An attribute that has since become an input, such as `axes`, needs nothing here: it binds to that parameter by name.
"""

from collections.abc import Callable
from typing import Any, Literal

import onnx_ir as ir
from torch import Tensor

from ortmodule.interchange.definitions import indexing, layers, reductions, resampling, shapes
from ortmodule.interchange.definitions.table import DEFINITIONS, DTYPES, Ints, Kind, along, define
from ortmodule.operators import logic

define("Scatter", before=11)(indexing.scatter_elements)


def _over_trailing_axes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def over(x: Tensor, *, axis: int = 1, **context: Any) -> Tensor:
        if axis in (-1, x.dim() - 1):  # no reshape, which would hide attention from its rule
            return function(x, **context)
        return function(x.flatten(axis), **context).reshape(x.shape)

    return over


define("Softmax", before=13)(_over_trailing_axes(DEFINITIONS["Softmax"].function))
define(reductions.GUARDED_SOFTMAX, before=13)(_over_trailing_axes(reductions.guarded_softmax))
define("Hardmax", before=13)(_over_trailing_axes(reductions.hardmax))


@define("LogSoftmax", before=13)
def log_softmax(x: Tensor, *, training: bool, axis: int = 1) -> Tensor:
    return _over_trailing_axes(reductions.log_softmax)(x, axis=axis, training=training)


def _broadcasting_from_axis(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def combine(a: Tensor, b: Tensor, *, axis: int | None = None) -> Tensor:
        if axis is not None and b.dim():
            b = b.reshape(*b.shape, *[1] * (a.dim() - b.dim() - axis % a.dim()))
        return function(a, b)

    return combine


for _name in ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater"):
    define(_name, before=7)(_broadcasting_from_axis(DEFINITIONS[_name].function))


@define("PRelu", before=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return DEFINITIONS["PRelu"].function(x, along(slope, 1, x.dim()) if slope.dim() == 1 else slope)


@define("Clip", before=11)
def clip(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    return logic.clip(x, min, max)


@define("Cast", before=6)
def cast(x: Tensor, *, to: Literal["BOOL", "UINT8", "INT8", "INT32", "INT64", "FLOAT16", "FLOAT", "DOUBLE"]) -> Tensor:
    return x.to(DTYPES[ir.DataType[to]])


@define("Dropout", kind=Kind.TENSORS_ONLY, before=10)
def dropout(x: Tensor, *, outputs: int, training: bool, ratio: float = 0.5) -> Any:
    results = layers.dropout(x, ratio, outputs=outputs, training=training)
    return results if outputs == 1 else (results[0], results[1].to(x.dtype))


@define("BatchNormalization", kind=Kind.TENSORS_ONLY, before=9)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    training: bool,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
) -> Tensor:
    """Some exporters clear `spatial` by mistake, so the shapes tell whether each element has statistics of its own."""
    operands = [x, scale, bias, mean, variance]
    if scale.dim() > 1:
        operands = [x.flatten(1), *(part.view(-1) for part in operands[1:])]
    y = layers.batch_norm(*operands, training=training, epsilon=epsilon, momentum=momentum)[0]
    return y.reshape(x.shape) if scale.dim() > 1 else y


@define("Concat", kind=Kind.MOVING, before=4)
def concatenate(*parts: Tensor, axis: int = 1) -> Tensor:
    return DEFINITIONS["Concat"].function(*parts, axis=axis)


@define("Pad", kind=Kind.GROWING, before=11)
def pad(
    x: Tensor, *, pads: Ints, value: float = 0.0, mode: Literal["constant", "reflect", "edge"] = "constant"
) -> Tensor:
    return shapes.pad(x, pads, value, mode=mode)


@define("Upsample", "Resize", kind=Kind.GROWING, before=11)
def resize(
    x: Tensor,
    scales: list[float] | None = None,
    *,
    mode: Literal["nearest", "linear", "bilinear"] = "nearest",
    height_scale: float = 1.0,
    width_scale: float = 1.0,
) -> Tensor:
    return resampling.resize(
        x,
        scales=scales or [1.0, 1.0, height_scale, width_scale],
        mode="nearest" if mode == "nearest" else "linear",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
