"""Quantization, and the operators that compute on quantized tensors. Rounding passes no gradient."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from ortmodule.interchange.definitions import windows
from ortmodule.interchange.definitions.table import DTYPES, Ints, along, define


def _per_element(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return values.reshape(()) if values.numel() == 1 else along(values, axis, x.dim())


@define("QuantizeLinear", "com.microsoft::QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 2, 3, 5] = 0,
) -> Tensor:
    dtype = DTYPES.get(output_dtype, torch.uint8) if zero is None else zero.dtype
    steps = (x / _per_element(scale, x, axis, block_size)).round().float()
    return _saturated(steps if zero is None else steps + _per_element(zero, x, axis, block_size), dtype)


@define("DequantizeLinear", "com.microsoft::DequantizeLinear")
def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0) -> Tensor:
    steps = x.float() if zero is None else x.float() - _per_element(zero, x, axis, block_size)
    return (steps * _per_element(scale, x, axis, block_size)).to(scale.dtype)


def _saturated(steps: Tensor, dtype: torch.dtype) -> Tensor:
    return steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _centered(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """In float64, whose sums of these products are exact, and which every device can multiply."""
    return x.double() if zero is None else x.double() - _spread(zero, x, axis)


def _spread(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values if values.dim() > 1 else _per_element(values, x, axis, 0)


def _requantized(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    return _saturated((sums * factor).round() + zero.reshape(()), zero.dtype)


@define("MatMulInteger")
def multiply(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return (_centered(a, a_zero, -2) @ _centered(b, b_zero, -1)).long().int()


@define("QLinearMatMul")
def multiply_and_quantize(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    factor = _spread(a_scale, a, -2).float() * _spread(b_scale, b, -1) / scale.reshape(())
    return _requantized(multiply(a, b, a_zero, b_zero), factor, zero)


@define("ConvInteger")
def convolve(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: windows.AutoPad = "NOTSET",
    group: int = 1,
) -> Tensor:
    x, weight = _centered(x, x_zero, 1), _centered(weight, weight_zero, 0)
    y = windows.convolve(x, weight, strides=strides, pads=pads, dilations=dilations, auto_pad=auto_pad, group=group)
    return y.round().long().int()  # an algorithm that transforms its operands is not exact


@define("QLinearConv")
def convolve_and_quantize(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: windows.AutoPad = "NOTSET",
    group: int = 1,
) -> Tensor:
    window: dict[str, Any] = {"strides": strides, "pads": pads, "dilations": dilations, "auto_pad": auto_pad}
    sums = convolve(x, weight, x_zero, weight_zero, group=group, **window)
    sums = sums if bias is None else sums + along(bias, 1, x.dim())
    return _requantized(sums, x_scale.reshape(()) * _spread(weight_scale, x, 1) / scale.reshape(()), zero)


@define("com.microsoft::MatMulIntegerToFloat")
def multiply_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = multiply(a, b, a_zero, b_zero) * (_spread(a_scale, a, -2).float() * _spread(b_scale, b, -1))
    return (y if bias is None else y + bias).to(a_scale.dtype)


@define("com.microsoft::DynamicQuantizeMatMul")
def quantize_and_multiply(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    low, high = a.amin().clamp(max=0), a.amax().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = _saturated((-low / scale).round(), torch.uint8)
    return multiply_to_float(quantize(a, scale, zero), b, scale, b_scale, zero, b_zero, bias)


@define("com.microsoft::QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = multiply(a.mT if transA else a, b.mT if transB else b, a_zero, b_zero)
    sums, factor = sums if bias is None else sums + bias, alpha * a_scale * b_scale
    return sums * factor if scale is None or zero is None else _requantized(sums, factor / scale, zero)


def _on_real_values(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def compute(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        y = function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return quantize(y, scale, a.new_zeros(()) if zero is None else zero)

    return compute


define("com.microsoft::QLinearAdd")(_on_real_values(torch.add))
define("com.microsoft::QLinearMul")(_on_real_values(torch.mul))


@define("com.microsoft::QLinearGlobalAveragePool")
def average(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, *, channels_last: Literal[0] = 0
) -> Tensor:
    return quantize(dequantize(x, x_scale, x_zero).mean(list(range(2, x.dim())), keepdim=True), scale, zero)
