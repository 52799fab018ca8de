"""Arithmetic, logic, activations and casts."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from ortmodule.interchange.definitions.table import DTYPES, DataType, define, define_each, widened

define_each(
    {
        "Expm1": lambda x: x.expm1().to(x.dtype),
        "Log1p": lambda x: x.log1p().to(x.dtype),
        "Mean": lambda first, *others: sum(others, first) / (1 + len(others)),
        "Sign": lambda x: torch.where(x != x, x, x.sign()),
        "BitwiseAnd": lambda a, b: a & b,
        "BitwiseOr": lambda a, b: a | b,
        "BitwiseXor": lambda a, b: a ^ b,
        "BitwiseNot": lambda x: ~x,
        "CastLike": lambda x, like, *, saturate=1, round_mode="up": x.to(like.dtype),
        "Elu": lambda x, *, alpha=1.0: functional.elu(x, alpha),
        "Celu": lambda x, *, alpha=1.0: functional.celu(x, alpha),
        "Selu": lambda x, *, alpha=1.6732631921768188, gamma=1.0507010221481323: gamma * functional.elu(x, alpha),
        "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
        "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
        "HardSwish": lambda x: functional.hardswish(x),
        "Softplus": lambda x: functional.softplus(x).to(x.dtype),
    }
)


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
