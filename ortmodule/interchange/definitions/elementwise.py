"""Arithmetic, logic, activations and casts."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from ortmodule.interchange.definitions.table import DTYPES, DataType, define, define_each, widened


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x).to(x.dtype)


def _folding(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda first, *others: functools.reduce(function, others, first)


_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Reciprocal Relu Round"
)
_SAME_NAME += " Sigmoid Sin Sinh Sqrt Tan Tanh"
define_each({name: _unary(getattr(torch, name.lower())) for name in _SAME_NAME.split()})
define_each(
    {
        "Add": lambda a, b: a + b,
        "Sub": lambda a, b: a - b,
        "Mul": lambda a, b: a * b,
        "Div": lambda a, b: a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc"),
        "Mod": lambda a, b, *, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
        "Sum": _folding(torch.add),
        "Max": _folding(torch.maximum),
        "Min": _folding(torch.minimum),
        "Mean": lambda first, *others: sum(others, first) / (1 + len(others)),
        "Sign": lambda x: torch.where(x != x, x, x.sign()),
        "Equal": lambda a, b: a == b,
        "Less": lambda a, b: a < b,
        "LessOrEqual": lambda a, b: a <= b,
        "Greater": lambda a, b: a > b,
        "GreaterOrEqual": lambda a, b: a >= b,
        "And": lambda a, b: a & b,
        "Or": lambda a, b: a | b,
        "Xor": lambda a, b: a ^ b,
        "Not": lambda x: ~x,
        "BitwiseAnd": lambda a, b: a & b,
        "BitwiseOr": lambda a, b: a | b,
        "BitwiseXor": lambda a, b: a ^ b,
        "BitwiseNot": lambda x: ~x,
        "IsNaN": lambda x: x.isnan(),
        "Where": lambda condition, a, b: torch.where(condition, a, b),
        "CastLike": lambda x, like, *, saturate=1, round_mode="up": x.to(like.dtype),
        "Elu": lambda x, *, alpha=1.0: functional.elu(x, alpha),
        "Celu": lambda x, *, alpha=1.0: functional.celu(x, alpha),
        "Selu": lambda x, *, alpha=1.6732631921768188, gamma=1.0507010221481323: gamma * functional.elu(x, alpha),
        "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
        "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
        "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
        "HardSwish": _unary(functional.hardswish),
        "Softplus": _unary(functional.softplus),
    }
)


@define("Pow")
def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    return (base**exponent).to(base.dtype)


@define("Clip")
def clip(x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None) -> Tensor:
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        x = x if low is None else x.clamp(min=low)
        return x if high is None else x.clamp(max=high)
    return x if low is None and high is None else x.clamp(low, high)


@define("Gelu", "com.microsoft::Gelu")
def gelu(x: Tensor, *, training: bool, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """Torch's 1 + erf and 1 + tanh lose the negative tail. Training can bear that, but ONNX asks for better."""
    if training:
        return functional.gelu(x, approximate=approximate)
    wide = widened(x)
    if approximate == "tanh":
        return (wide * (wide * (1 + 0.044715 * wide * wide) * (8 / math.pi) ** 0.5).sigmoid()).to(x.dtype)
    return (0.5 * wide * (wide * -(0.5**0.5)).erfc()).to(x.dtype)


@define("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == -torch.inf) & bool(detect_negative)) | ((x == torch.inf) & bool(detect_positive))


@define("BitShift")
def shift(x: Tensor, bits: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << bits if direction == "LEFT" else x >> bits


@define("Cast")
def cast(x: Tensor, *, to: DataType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(DTYPES[to])


@define("BitCast")
def reinterpret(x: Tensor, *, to: DataType) -> Tensor:
    return x.detach().view(DTYPES[to]).clone()
