"""Sums, products, powers and extremes."""

import functools
from collections.abc import Callable
from typing import Any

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
    INT64,
    Type,
    inputs_of,
)
from ortmodule.operators.autograd import gradient_by_rerunning
from ortmodule.operators.elementwise import elementwise, like, promote, unary, zeros
from ortmodule.operators.table import aten, gradient, translation
from ortmodule_kernels import generated


def _translate(name: str, g: Builder, out: Type, a: Any, b: Any, alpha: Any = 1) -> ir.Value | None:
    if out.dtype == BOOL or (name in ("Div", "Pow") and out.dtype not in FLOATS):
        return None
    if isinstance(alpha, ir.Value) or alpha != 1:
        b = g.Mul(*promote(g, FLOAT if out.dtype in HALVES else out.dtype, b, alpha))
    return g.op(name, *promote(g, out.dtype, a, b))


def _binary(name: str, overloads: list[Any], *definition: Any, **more_traits: Any) -> None:
    translation(*overloads)(functools.partial(_translate, name))
    elementwise(name, *definition, **more_traits)


def _folded(op: str) -> Callable[..., int]:
    return lambda b, node, *operands: functools.reduce(functools.partial(b.apply, op), operands)


_SIMPLE = {"formula_takes": (INT64,), "cheap": True}
_binary("Add", [aten.add.Tensor, aten.add.Scalar], torch.add, lambda g, dy, y, a, b: [dy, dy], "add", **_SIMPLE)
_binary("Sub", [aten.sub.Tensor, aten.sub.Scalar], torch.sub, lambda g, dy, y, a, b: [dy, g.Neg(dy)], "sub", **_SIMPLE)
translation(aten.rsub.Scalar, aten.rsub.Tensor)(lambda g, out, a, b, alpha: _translate("Sub", g, out, b, a, alpha))
unary("Neg", lambda g, dy, y, x: g.Neg(dy), "neg", cheap=True)


def _product_gradient(g: Builder, dy: ir.Value, y: ir.Value, a: ir.Value, b: ir.Value) -> list[ir.Value]:
    return [g.Mul(dy, b), g.Mul(dy, a)]


def div(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _quotient_gradient(g: Builder, dy: ir.Value, y: ir.Value, a: ir.Value, b: ir.Value) -> list[ir.Value]:
    return [g.Div(dy, b), g.Mul(g.Neg(dy), g.Div(g.Div(a, b), b))]


def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


def total(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(torch.add, others, first) if others else first.clone()


_binary("Mul", [aten.mul.Tensor, aten.mul.Scalar], torch.mul, _product_gradient, "mul", **_SIMPLE)
_binary("Div", [aten.div.Tensor, aten.div.Scalar], div, _quotient_gradient, "div")
elementwise("Mod", mod)
elementwise("Sum", total, lambda g, dy, y, *terms: [dy] * len(terms), _folded("add"))

# Powers


def _reciprocal(b: generated.Builder, x: int) -> int:
    return b.apply("div", like(b, x, 1), x)


POWERS: dict[float, Callable[[generated.Builder, int], int]] = {
    1: lambda b, x: x,
    2: lambda b, x: b.apply("mul", x, x),
    3: lambda b, x: b.apply("mul", POWERS[2](b, x), x),
    0.5: lambda b, x: b.apply("sqrt", x),
    -0.5: lambda b, x: _reciprocal(b, b.apply("sqrt", x)),
    -1: _reciprocal,
    -2: lambda b, x: _reciprocal(b, POWERS[2](b, x)),
}


def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    return torch.pow(base, exponent).to(base.dtype)


def _power_gradient(g: Builder, dy: ir.Value, y: ir.Value, x: ir.Value, exponent: ir.Value) -> list[ir.Value | None]:
    if (known := constant_of(exponent, 1)) is not None:
        n = float(known.item())
        if n == 0:
            return [zeros(g, dy)]
        wide = g.widen(x)
        return [g.Mul(g.widen(dy), g.Mul(wide if n == 2 else g.Pow(wide, n - 1), n))]
    by_base = g.Where(g.Equal(exponent, 0), 0, g.Mul(exponent, g.Pow(x, g.Sub(exponent, 1))))
    by_exponent = g.Where(g.And(g.Equal(x, 0), g.GreaterOrEqual(exponent, 0)), 0, g.Mul(y, g.Log(x)))
    return [g.Mul(dy, by_base), g.Mul(dy, by_exponent)]


def _power_step(b: generated.Builder, node: ir.Node, x: int) -> int:
    exponent = constant_of(node.inputs[1])
    assert exponent is not None
    return b.cast(POWERS[float(exponent)](b, b.cast(x, torch.float32)), b.dtype(x))


_binary("Pow", [aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar], power, _power_gradient, _power_step)
unary("Sqrt", lambda g, dy, y, x: g.Div(dy, g.Mul(y, 2)), "sqrt")
unary("Reciprocal", lambda g, dy, y, x: g.Mul(g.Neg(dy), g.Mul(y, y)), lambda b, node, x: _reciprocal(b, x))
translation(aten.rsqrt.default)(lambda g, out, x: g.Reciprocal(g.Sqrt(g.widen(g.cast(x, out.dtype)))))

# Extremes and signs


def maximum(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(torch.maximum, others or [first], first)


def minimum(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(torch.minimum, others or [first], first)


_binary("Max", [aten.maximum.default], maximum, None, _folded("maximum"))
_binary("Min", [aten.minimum.default], minimum, None, _folded("minimum"))


@gradient("Max", "Min")
def _extreme_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> Any:
    """Equal operands share it."""
    if len(node.inputs) != 2:
        return gradient_by_rerunning(g, node, dy)
    (a, b), loses = inputs_of(node), "Less" if node.op_type == "Max" else "Greater"
    shared = g.Where(g.Equal(a, b), g.Div(dy, 2), dy)
    return [g.Where(g.op(loses, *pair), 0, shared) for pair in ((a, b), (b, a))]


def _sign_step(b: generated.Builder, node: ir.Node, x: int) -> int:
    zero = like(b, x, 0)
    return b.apply("sub", *(b.cast(b.apply("lt", *pair), b.dtype(x)) for pair in [(zero, x), (x, zero)]))


unary("Abs", lambda g, dy, y, x: g.Mul(dy, g.Sign(x)), "abs")
elementwise("Sign", torch.sign, zeros, _sign_step, importable=False)  # of NaN, ONNX wants NaN
for _name in ("Ceil", "Floor", "Round"):
    unary(_name, zeros)
