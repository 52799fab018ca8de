"""Declares an elementwise operator in one call, and the casts that all of them need."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import BOOL, FLOAT, FLOATS, HALVES, INT64, TORCH_DTYPES, Type, device_of, dtype_of
from ortmodule.operators.table import aten, formula, gradient, kernel, traits, translation
from ortmodule_kernels import generated


def elementwise(
    name: str,
    function: Callable[..., Tensor],
    derivative: Callable[..., Any] | None = None,
    step: str | Callable[..., int] | None = None,
    **more_traits: Any,
) -> None:
    """`function` is the kernel. `derivative(g, dy, y, *inputs)` gives the gradient of the input, or a list of them.
    `step` is a primitive of generated kernels, or a formula.
    """

    def differentiate(g: Builder, node: ir.Node, dy: ir.Value) -> Any:
        found = derivative(g, dy, node.outputs[0], *node.inputs)  # type: ignore[misc]
        return [found] if isinstance(found, ir.Value) else found

    traits(name, elementwise=True, importable=True)
    traits(name, **more_traits)
    kernel(name)(function)
    if derivative:
        gradient(name)(differentiate)
    if step:
        formula(name)(primitive(step) if isinstance(step, str) else step)


def unary(name: str, derivative: Callable[..., Any], step: Any = None, **more_traits: Any) -> None:
    """A function of floats that has the same name in ONNX, in ATen and in `torch`."""

    @translation(getattr(aten, name.lower()).default)
    def translate(g: Builder, out: Type, x: ir.Value) -> ir.Value | None:
        return g.op(name, g.cast(x, out.dtype), like=out) if out.dtype in FLOATS else None

    elementwise(name, getattr(torch, name.lower()), derivative, step, **more_traits)


def primitive(op: str) -> Callable[..., int]:
    return lambda b, node, *operands: b.apply(op, *operands)


def like(b: generated.Builder, x: int, value: float) -> int:
    return b.constant(value, b.dtype(x))


def zeros(g: Builder, dy: ir.Value, *_: Any) -> ir.Value:
    """A gradient of zero, which is not the same as none: it still depends on `dy`."""
    return g.Where(g.constant(False), dy, 0)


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


def convert(g: Builder, x: ir.Value, to: Type) -> ir.Value:
    """`x` with the dtype and on the device of `to`."""
    if device_of(x) != to.device and x.const_value is None:
        x = g.op("ortmodule::Memcpy", x, device=to.device)
    return g.cast(x, to.dtype)


def cast(x: Tensor, *, to: int) -> Tensor:
    return x.to(TORCH_DTYPES[to], copy=True)


def _cast_step(b: generated.Builder, node: ir.Node, x: int) -> int:
    return b.cast(x, TORCH_DTYPES[dtype_of(node.outputs[0])])


def memcpy(x: Tensor, *, device: torch.device) -> Tensor:
    return x.to(device, copy=True)


elementwise("Cast", cast, lambda g, dy, y, x: dy, _cast_step, formula_takes=(BOOL, INT64), cheap=True, importable=False)
elementwise("ortmodule::Memcpy", memcpy, lambda g, dy, y, x: dy, elementwise=False, importable=False)
