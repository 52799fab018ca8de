"""Arithmetic, comparisons, activations and casts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.inference import constant_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import (
    BOOL,
    FLOAT,
    FLOATS,
    HALVES,
    HOST,
    ONNX_DTYPES,
    TORCH_DTYPES,
    Type,
    device_of,
    dtype_of,
    inputs_of,
    rank_of,
)
from ortmodule.operators.table import PIECEWISE_LINEAR, aten, gradient, kernel, no_gradient, translation

# Translations


def promote(g: Builder, dtype: ir.DataType, *operands: Any) -> list[ir.Value]:
    """The operands in one dtype. Torch computes halves in float32, so an operand that is finer is not rounded first."""
    if dtype in HALVES and not all(_fits(operand, dtype) for operand in operands):
        dtype = FLOAT
    return [g.cast(operand, dtype) for operand in operands]


def _fits(operand: Any, dtype: ir.DataType) -> bool:
    if isinstance(operand, ir.Value):
        return operand.dtype in (dtype, BOOL)
    with np.errstate(over="ignore"):
        return float(np.asarray(operand, dtype.numpy())) == operand


def _common_dtype(a: ir.Value, b: Any) -> ir.DataType:
    def example(x: Any) -> Any:
        if not isinstance(x, ir.Value):
            return x
        if device_of(x) == HOST:
            return 0.0 if dtype_of(x).is_floating_point() else 0
        return torch.empty([1] * min(rank_of(x), 1), dtype=TORCH_DTYPES[dtype_of(x)])

    return ONNX_DTYPES[torch.result_type(example(a), example(b))]


def _arithmetic(operator: str, g: Builder, out: Type, a: Any, b: Any, alpha: Any = 1) -> ir.Value | None:
    if out.dtype == BOOL or (operator in ("Div", "Pow") and out.dtype not in FLOATS):
        return None
    if isinstance(alpha, ir.Value) or alpha != 1:
        b = g.Mul(*promote(g, FLOAT if out.dtype in HALVES else out.dtype, b, alpha))
    return g.op(operator, *promote(g, out.dtype, a, b))


def _comparison(operator: str, g: Builder, out: Type, a: ir.Value, b: Any) -> ir.Value | None:
    dtype = _common_dtype(a, b)
    if dtype == BOOL and not operator.endswith("Equal"):
        return None
    result = g.op(operator.removeprefix("Not"), g.cast(a, dtype), g.cast(b, dtype))
    return g.Not(result) if operator == "NotEqual" else result


def _logical(operator: str, g: Builder, out: Type, *operands: Any) -> ir.Value | None:
    return g.op(operator, *(g.cast(operand, BOOL) for operand in operands)) if out.dtype == BOOL else None


def _unary(operator: str, g: Builder, out: Type, x: ir.Value) -> ir.Value | None:
    return g.op(operator, g.cast(x, out.dtype), like=out) if out.dtype in FLOATS else None


def _translate(rule: Callable[..., Any], operators: dict[str, list[Any]]) -> None:
    for operator, overloads in operators.items():
        translation(*overloads)(functools.partial(rule, operator))


_translate(
    _arithmetic,
    {
        "Add": [aten.add.Tensor, aten.add.Scalar],
        "Sub": [aten.sub.Tensor, aten.sub.Scalar],
        "Mul": [aten.mul.Tensor, aten.mul.Scalar],
        "Div": [aten.div.Tensor, aten.div.Scalar],
        "Pow": [aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar],
        "Max": [aten.maximum.default],
        "Min": [aten.minimum.default],
    },
)
_translate(
    _comparison,
    {
        "Equal": [aten.eq.Tensor, aten.eq.Scalar],
        "NotEqual": [aten.ne.Tensor, aten.ne.Scalar],
        "Less": [aten.lt.Tensor, aten.lt.Scalar],
        "LessOrEqual": [aten.le.Tensor, aten.le.Scalar],
        "Greater": [aten.gt.Tensor, aten.gt.Scalar],
        "GreaterOrEqual": [aten.ge.Tensor, aten.ge.Scalar],
    },
)
_translate(
    _logical,
    {
        "And": [aten.logical_and.default, aten.bitwise_and.Tensor],
        "Or": [aten.logical_or.default, aten.bitwise_or.Tensor],
        "Xor": [aten.logical_xor.default, aten.bitwise_xor.Tensor],
        "Not": [aten.logical_not.default, aten.bitwise_not.default],
    },
)

# Each of these has the same name in ONNX, in ATen and in `torch`.
_UNARY = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid Sin"
for _name in [*_UNARY.split(), "Sinh", "Sqrt", "Tan", "Tanh"]:
    _translate(_unary, {_name: [getattr(aten, _name.lower()).default]})
    kernel(_name)(getattr(torch, _name.lower()))


@translation(aten.rsub.Scalar, aten.rsub.Tensor)
def _rsub(g: Builder, out: Type, a: Any, b: Any, alpha: Any) -> ir.Value | None:
    return _arithmetic("Sub", g, out, b, a, alpha)


@translation(aten.rsqrt.default)
def _rsqrt(g: Builder, out: Type, x: ir.Value) -> ir.Value:
    return g.Reciprocal(g.Sqrt(g.widen(g.cast(x, out.dtype))))


@translation(aten.silu.default)
def _silu(g: Builder, out: Type, x: ir.Value) -> ir.Value:
    x = g.widen(x)
    return g.Mul(x, g.Sigmoid(x))


@translation(aten.gelu.default)
def _gelu(g: Builder, out: Type, x: ir.Value, approximate: str) -> ir.Value:
    return g.Gelu(x, approximate=approximate)


@translation(aten.leaky_relu.default)
def _leaky_relu(g: Builder, out: Type, x: ir.Value, slope: Any) -> ir.Value | None:
    return None if isinstance(slope, ir.Value) else g.LeakyRelu(x, alpha=float(slope))


@translation(aten.clamp.default)
def _clamp(g: Builder, out: Type, x: ir.Value, *bounds: Any) -> ir.Value | None:
    if out.dtype == BOOL:
        return None
    return g.Clip(g.cast(x, out.dtype), *(None if bound is None else g.cast(bound, out.dtype) for bound in bounds))


@translation(aten.hardtanh.default)
def _hardtanh(g: Builder, out: Type, x: ir.Value, low: Any, high: Any) -> ir.Value | None:
    """Not Clip, whose gradient at the bounds is another."""
    if out.dtype not in FLOATS:
        return None
    low, high = g.cast(low, out.dtype), g.cast(high, out.dtype)
    y = g.Where(g.LessOrEqual(x, low), low, g.Where(g.GreaterOrEqual(x, high), high, x))
    y.producer().metadata_props[PIECEWISE_LINEAR] = ""  # type: ignore[union-attr]
    return y


@translation(aten.isnan.default)
def _isnan(g: Builder, out: Type, x: ir.Value) -> ir.Value | None:
    return g.IsNaN(x) if x.dtype in FLOATS else None


@translation(aten.where.self)
def _where(g: Builder, out: Type, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return g.Where(g.cast(condition, BOOL), g.cast(a, out.dtype), g.cast(b, out.dtype))


@translation(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(g: Builder, out: Type, x: ir.Value, mask: ir.Value, fill: Any) -> ir.Value:
    return g.Where(mask, g.cast(fill, out.dtype), x)


def convert(g: Builder, x: ir.Value, to: Type) -> ir.Value:
    """`x` with the dtype and on the device of `to`."""
    if device_of(x) != to.device and x.const_value is None:
        x = g.op("ortmodule::Memcpy", x, device=to.device)
    return g.cast(x, to.dtype)


# Kernels

_TORCH_KERNELS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Equal": torch.eq,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "Not": torch.logical_not,
    "IsNaN": torch.isnan,
    "Sign": torch.sign,
    "Where": torch.where,
}
for _name, _function in _TORCH_KERNELS.items():
    kernel(_name)(_function)


@kernel("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@kernel("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@kernel("Pow")
def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    return torch.pow(base, exponent)


@kernel("Max")
def maximum(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(torch.maximum, others or [first], first)


@kernel("Min")
def minimum(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(torch.minimum, others or [first], first)


@kernel("Sum")
def total(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(torch.add, others, first) if others else first.clone()


@kernel("Clip")
def clip(x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None) -> Tensor:
    return x.clone() if low is None and high is None else torch.clamp(x, low, high)  # type: ignore[arg-type]


@kernel("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return torch.nn.functional.gelu(x, approximate=approximate)


@kernel("ortmodule::GeluGrad")
def gelu_grad(dy: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return aten.gelu_backward(dy, x, approximate=approximate)


@kernel("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return torch.nn.functional.leaky_relu(x, alpha)


@kernel("Cast")
def cast(x: Tensor, *, to: int) -> Tensor:
    return x.to(TORCH_DTYPES[to], copy=True)


@kernel("ortmodule::Memcpy")
def memcpy(x: Tensor, *, device: torch.device) -> Tensor:
    return x.to(device, copy=True)


# Gradients: (g, dy, y, *inputs) for the operators that have no attributes.


def _power_gradient(g: Builder, dy: ir.Value, y: ir.Value, x: ir.Value, exponent: ir.Value) -> list[ir.Value | None]:
    if (known := constant_of(exponent, 1)) is not None:
        n = float(known.item())
        if n == 0:
            return [g.Where(g.constant(False), dy, 0)]
        wide = g.widen(x)
        return [g.Mul(g.widen(dy), g.Mul(wide if n == 2 else g.Pow(wide, n - 1), n))]
    by_base = g.Where(g.Equal(exponent, 0), 0, g.Mul(exponent, g.Pow(x, g.Sub(exponent, 1))))
    by_exponent = g.Where(g.And(g.Equal(x, 0), g.GreaterOrEqual(exponent, 0)), 0, g.Mul(y, g.Log(x)))
    return [g.Mul(dy, by_base), g.Mul(dy, by_exponent)]


def _erf_gradient(g: Builder, dy: ir.Value, y: ir.Value, x: ir.Value) -> list[ir.Value]:
    x = g.widen(x)
    return [g.Mul(g.widen(dy), g.Mul(g.Exp(g.Neg(g.Mul(x, x))), 2 / math.sqrt(math.pi)))]


def _tanh_gradient(g: Builder, dy: ir.Value, y: ir.Value, x: ir.Value) -> list[ir.Value]:
    y = g.widen(y)
    return [g.Mul(g.widen(dy), g.Sub(1, g.Mul(y, y)))]


def _sigmoid_gradient(g: Builder, dy: ir.Value, y: ir.Value, x: ir.Value) -> list[ir.Value]:
    y = g.widen(y)
    return [g.Mul(g.Mul(g.widen(dy), g.Sub(1, y)), y)]


_FORMULAS: dict[str, Any] = {
    "Add": lambda g, dy, y, a, b: [dy, dy],
    "Sub": lambda g, dy, y, a, b: [dy, g.Neg(dy)],
    "Sum": lambda g, dy, y, *terms: [dy] * len(terms),
    "Mul": lambda g, dy, y, a, b: [g.Mul(dy, b), g.Mul(dy, a)],
    "Div": lambda g, dy, y, a, b: [g.Div(dy, b), g.Mul(g.Neg(dy), g.Div(g.Div(a, b), b))],
    "Pow": _power_gradient,
    "Neg": lambda g, dy, y, x: [g.Neg(dy)],
    "Abs": lambda g, dy, y, x: [g.Mul(dy, g.Sign(x))],
    "Exp": lambda g, dy, y, x: [g.Mul(dy, y)],
    "Log": lambda g, dy, y, x: [g.Div(dy, x)],
    "Sqrt": lambda g, dy, y, x: [g.Div(dy, g.Mul(y, 2))],
    "Reciprocal": lambda g, dy, y, x: [g.Mul(g.Neg(dy), g.Mul(y, y))],
    "Sin": lambda g, dy, y, x: [g.Mul(dy, g.Cos(x))],
    "Cos": lambda g, dy, y, x: [g.Mul(dy, g.Neg(g.Sin(x)))],
    "Erf": _erf_gradient,
    "Tanh": _tanh_gradient,
    "Sigmoid": _sigmoid_gradient,
    "Relu": lambda g, dy, y, x: [g.Where(g.LessOrEqual(y, 0), 0, dy)],
    "Where": lambda g, dy, y, condition, a, b: [None, g.Where(condition, dy, 0), g.Where(condition, 0, dy)],
    "Cast": lambda g, dy, y, x: [dy],
    "ortmodule::Memcpy": lambda g, dy, y, x: [dy],
}


def _apply_formula(formula: Callable[..., Any], g: Builder, node: ir.Node, dy: ir.Value) -> Any:
    return formula(g, dy, node.outputs[0], *node.inputs)


for _name, _formula in _FORMULAS.items():
    gradient(_name)(functools.partial(_apply_formula, _formula))
no_gradient("IsNaN")


@gradient("Gelu")
def _gelu_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    return [g.op("ortmodule::GeluGrad", dy, node.inputs[0], approximate=node.attributes.get_string("approximate"))]


@gradient("LeakyRelu")
def _leaky_relu_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    dy, slope = g.widen(dy), node.attributes.get_float("alpha", 0.01)
    return [g.Where(g.Greater(inputs_of(node)[0], 0), dy, g.Mul(dy, slope))]
