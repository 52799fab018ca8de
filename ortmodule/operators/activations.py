"""Activations, exponentials and trigonometry."""

import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import FLOATS, Type, dtype_of, inputs_of
from ortmodule.operators.elementwise import elementwise, like, unary
from ortmodule.operators.table import aten, gradient, kernel, traits, translation
from ortmodule_kernels import generated


def _erf_gradient(g: Builder, dy: ir.Value, y: ir.Value, x: ir.Value) -> list[ir.Value]:
    x = g.widen(x)
    return [g.Mul(g.widen(dy), g.Mul(g.Exp(g.Neg(g.Mul(x, x))), 2 / math.sqrt(math.pi)))]


def _tanh_gradient(g: Builder, dy: ir.Value, y: ir.Value, x: ir.Value) -> list[ir.Value]:
    y = g.widen(y)
    return [g.Mul(g.widen(dy), g.Sub(1, g.Mul(y, y)))]


def _sigmoid_gradient(g: Builder, dy: ir.Value, y: ir.Value, x: ir.Value) -> list[ir.Value]:
    y = g.widen(y)
    return [g.Mul(g.Mul(g.widen(dy), g.Sub(1, y)), y)]


def _over_root(g: Builder, dy: ir.Value, x: ir.Value, sign: int, offset: int) -> ir.Value:
    """dy / sqrt(sign * x * x + offset)"""
    x = g.widen(x)
    return g.Div(g.widen(dy), g.Sqrt(g.Add(g.Mul(g.Mul(x, x), sign), offset)))


unary("Erf", _erf_gradient, "erf")
unary("Tanh", _tanh_gradient, "tanh")
unary("Sigmoid", _sigmoid_gradient, "sigmoid")
unary("Exp", lambda g, dy, y, x: g.Mul(dy, y), "exp")
unary("Log", lambda g, dy, y, x: g.Div(dy, x), "log")
unary("Sin", lambda g, dy, y, x: g.Mul(dy, g.Cos(x)))
unary("Cos", lambda g, dy, y, x: g.Mul(dy, g.Neg(g.Sin(x))))
unary("Tan", lambda g, dy, y, x: g.Mul(dy, g.Add(g.Mul(y, y), 1)))
unary("Sinh", lambda g, dy, y, x: g.Mul(dy, g.Cosh(x)))
unary("Cosh", lambda g, dy, y, x: g.Mul(dy, g.Sinh(x)))
unary("Asin", lambda g, dy, y, x: _over_root(g, dy, x, -1, 1))
unary("Acos", lambda g, dy, y, x: _over_root(g, g.Neg(dy), x, -1, 1))
unary("Asinh", lambda g, dy, y, x: _over_root(g, dy, x, 1, 1))
unary("Acosh", lambda g, dy, y, x: _over_root(g, dy, x, 1, -1))
unary("Atan", lambda g, dy, y, x: g.Div(dy, g.Add(g.Mul(x, x), 1)))
unary("Atanh", lambda g, dy, y, x: g.Div(dy, g.Sub(1, g.Mul(x, x))))


@translation(aten.silu.default)
def _silu(g: Builder, out: Type, x: ir.Value) -> ir.Value:
    x = g.widen(x)
    return g.Mul(x, g.Sigmoid(x))


@translation(aten.gelu.default)
def _gelu(g: Builder, out: Type, x: ir.Value, approximate: str) -> ir.Value:
    return g.Gelu(x, approximate=approximate)


@kernel("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return torch.nn.functional.gelu(x, approximate=approximate)


@kernel("ortmodule::GeluGrad")
def gelu_grad(dy: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return aten.gelu_backward(dy, x, approximate=approximate)


@gradient("Gelu")
def _gelu_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    return [g.op("ortmodule::GeluGrad", dy, node.inputs[0], approximate=node.attributes.get_string("approximate"))]


traits("Gelu", elementwise=True)

# Piecewise functions are selections, which fuse and, unlike Clip, have torch's gradient at the corners.


def _relu_step(b: generated.Builder, node: ir.Node, x: int) -> int:
    return b.apply("maximum", x, like(b, x, 0))


unary("Relu", lambda g, dy, y, x: g.Where(g.LessOrEqual(y, 0), 0, dy), _relu_step)


@translation(aten.leaky_relu.default)
def _leaky_relu(g: Builder, out: Type, x: ir.Value, slope: Any) -> ir.Value | None:
    return None if isinstance(slope, ir.Value) else g.LeakyRelu(x, alpha=float(slope))


def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return torch.nn.functional.leaky_relu(x, alpha)


def _leaky_relu_step(b: generated.Builder, node: ir.Node, x: int) -> int:
    scaled = b.apply("mul", x, b.constant(node.attributes.get_float("alpha", 0.01)))
    return b.apply("where", b.apply("lt", like(b, x, 0), x), x, scaled)


elementwise("LeakyRelu", leaky_relu, None, _leaky_relu_step)


@gradient("LeakyRelu")
def _leaky_relu_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    dy, slope = g.widen(dy), node.attributes.get_float("alpha", 0.01)
    return [g.Where(g.Greater(inputs_of(node)[0], 0), dy, g.Mul(dy, slope))]


@translation(aten._prelu_kernel.default)
def _prelu(g: Builder, out: Type, x: ir.Value, slope: ir.Value) -> ir.Value:
    """The inner selection keeps a positive infinity out of the slope's gradient."""
    positive, zero = g.Greater(x, 0), g.constant(0, dtype_of(x))
    return g.Where(positive, x, g.Mul(g.Where(positive, zero, x), slope))


@translation(aten.hardtanh.default)
def _hardtanh(g: Builder, out: Type, x: ir.Value, low: Any, high: Any) -> ir.Value | None:
    if out.dtype not in FLOATS:
        return None
    low, high = g.cast(low, out.dtype), g.cast(high, out.dtype)
    y = g.Where(g.LessOrEqual(x, low), low, g.Where(g.GreaterOrEqual(x, high), high, x))
    facts(y.producer()).activation = 0  # type: ignore[arg-type]
    return y


@translation(aten.hardsigmoid.default)
def _hardsigmoid(g: Builder, out: Type, x: ir.Value) -> ir.Value:
    x = g.widen(x)
    inside, (zero, one) = g.Div(g.Add(x, 3), 6), (g.constant(bound, dtype_of(x)) for bound in (0, 1))
    upper = g.Where(g.GreaterOrEqual(x, 3), one, inside)
    return g.Where(g.LessOrEqual(x, -3), zero, upper)


@translation(aten.hardswish.default)
def _hardswish(g: Builder, out: Type, x: ir.Value) -> ir.Value:
    x = g.widen(x)
    return g.Mul(x, _hardsigmoid(g, out, x))
