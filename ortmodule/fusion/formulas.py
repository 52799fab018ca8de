"""ONNX operators as steps of a generated kernel: functions of (builder, node, *operands) that give the result."""

import functools
from collections.abc import Callable

import onnx_ir as ir
import torch

from graph_transformers.inference import constant_of
from ortmodule.graph.values import TORCH_DTYPES, dtype_of
from ortmodule_kernels import rng
from ortmodule_kernels.generated import Builder


def _primitive(op: str) -> Callable[..., int]:
    return lambda b, node, *operands: b.apply(op, *operands)


def _folded(op: str) -> Callable[..., int]:
    return lambda b, node, *operands: functools.reduce(functools.partial(b.apply, op), operands)


def _like(b: Builder, x: int, value: float) -> int:
    return b.constant(value, b.dtype(x))


def _reciprocal(b: Builder, x: int) -> int:
    return b.apply("div", _like(b, x, 1), x)


POWERS: dict[float, Callable[[Builder, int], int]] = {
    1: lambda b, x: x,
    2: lambda b, x: b.apply("mul", x, x),
    3: lambda b, x: b.apply("mul", POWERS[2](b, x), x),
    0.5: lambda b, x: b.apply("sqrt", x),
    -0.5: lambda b, x: _reciprocal(b, b.apply("sqrt", x)),
    -1: _reciprocal,
    -2: lambda b, x: _reciprocal(b, POWERS[2](b, x)),
}


def _power(b: Builder, node: ir.Node, x: int) -> int:
    exponent = constant_of(node.inputs[1])
    assert exponent is not None
    return b.cast(POWERS[float(exponent)](b, b.cast(x, torch.float32)), b.dtype(x))


def _sign(b: Builder, node: ir.Node, x: int) -> int:
    zero = _like(b, x, 0)
    return b.apply("sub", *(b.cast(b.apply("lt", *pair), b.dtype(x)) for pair in [(zero, x), (x, zero)]))


def _leaky_relu(b: Builder, node: ir.Node, x: int) -> int:
    scaled = b.apply("mul", x, b.constant(node.attributes.get_float("alpha", 0.01)))
    return b.apply("where", b.apply("lt", _like(b, x, 0), x), x, scaled)


def _clip(b: Builder, node: ir.Node, x: int, *bounds: int) -> int:
    ops = [op for op, bound in zip(("maximum", "minimum"), node.inputs[1:]) if bound is not None]
    for op, bound in zip(ops, bounds):
        x = b.apply(op, x, bound)
    return x


def _keep_mask(b: Builder, node: ir.Node, seed: int) -> int:
    return b.apply("keep", seed, b.constant(rng.drop_threshold(node.attributes["rate"].as_float()), torch.int64))


def _scatter_add(b: Builder, node: ir.Node, x: int, index: int, update: int) -> int:
    return b.apply("where", b.apply("is_column", index), b.apply("add", x, update), x)


_SAME_NAME = "Add Sub Mul Div Neg Abs Sqrt Exp Log Tanh Erf Sigmoid Where And Or Not"

FORMULAS: dict[str, Callable[..., int]] = {
    **{name: _primitive(name.lower()) for name in _SAME_NAME.split()},
    "Equal": _primitive("eq"),
    "Less": _primitive("lt"),
    "LessOrEqual": _primitive("le"),
    "Greater": lambda b, node, x, y: b.apply("lt", y, x),
    "GreaterOrEqual": lambda b, node, x, y: b.apply("le", y, x),
    "IsNaN": lambda b, node, x: b.apply("ne", x, x),
    "Sum": _folded("add"),
    "Max": _folded("maximum"),
    "Min": _folded("minimum"),
    "Reciprocal": lambda b, node, x: _reciprocal(b, x),
    "Pow": _power,
    "Sign": _sign,
    "Relu": lambda b, node, x: b.apply("maximum", x, _like(b, x, 0)),
    "LeakyRelu": _leaky_relu,
    "Clip": _clip,
    "Cast": lambda b, node, x: b.cast(x, TORCH_DTYPES[dtype_of(node.outputs[0])]),
    "GatherElements": _primitive("pick"),
    "ScatterElements": _scatter_add,
    "ortmodule::KeepMask": _keep_mask,
}
