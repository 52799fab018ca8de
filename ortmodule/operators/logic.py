"""Comparisons, logic and selections."""

import functools
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import (
    BOOL,
    FLOATS,
    HOST,
    INT64,
    ONNX_DTYPES,
    TORCH_DTYPES,
    Type,
    device_of,
    dtype_of,
    rank_of,
)
from ortmodule.operators.autograd import gradient_by_rerunning
from ortmodule.operators.elementwise import elementwise
from ortmodule.operators.table import aten, gradient, no_gradient, translation
from ortmodule_kernels import generated


def _common_dtype(a: ir.Value, b: Any) -> ir.DataType:
    def example(x: Any) -> Any:
        if not isinstance(x, ir.Value):
            return x
        if device_of(x) == HOST:
            return 0.0 if dtype_of(x).is_floating_point() else 0
        return torch.empty([1] * min(rank_of(x), 1), dtype=TORCH_DTYPES[dtype_of(x)])

    return ONNX_DTYPES[torch.result_type(example(a), example(b))]


def _compare(name: str, g: Builder, out: Type, a: ir.Value, b: Any) -> ir.Value | None:
    dtype = _common_dtype(a, b)
    return None if dtype == BOOL and not name.endswith("Equal") else g.op(name, g.cast(a, dtype), g.cast(b, dtype))


def _comparison(name: str, short: str, step: Any, takes: tuple[ir.DataType, ...] = (INT64,)) -> None:
    translation(getattr(aten, short).Tensor, getattr(aten, short).Scalar)(functools.partial(_compare, name))
    elementwise(name, getattr(torch, short), None, step, formula_takes=takes)


_comparison("Equal", "eq", "eq", takes=(BOOL, INT64))
_comparison("Less", "lt", "lt")
_comparison("LessOrEqual", "le", "le")
_comparison("Greater", "gt", lambda b, node, x, y: b.apply("lt", y, x))
_comparison("GreaterOrEqual", "ge", lambda b, node, x, y: b.apply("le", y, x))
translation(aten.ne.Tensor, aten.ne.Scalar)(lambda g, *arguments: g.Not(_compare("Equal", g, *arguments)))


def _logical(name: str, bitwise: Any, step: str | None, **more_traits: Any) -> None:
    @translation(getattr(aten, function := f"logical_{name.lower()}").default, bitwise)
    def translate(g: Builder, out: Type, *operands: Any) -> ir.Value | None:
        return g.op(name, *(g.cast(operand, BOOL) for operand in operands)) if out.dtype == BOOL else None

    elementwise(name, getattr(torch, function), None, step, formula_takes=(BOOL,), **more_traits)


_logical("And", aten.bitwise_and.Tensor, "and")
_logical("Or", aten.bitwise_or.Tensor, "or")
_logical("Xor", aten.bitwise_xor.Tensor, None)
_logical("Not", aten.bitwise_not.default, "not", cheap=True)

translation(aten.isnan.default)(lambda g, out, x: g.IsNaN(x) if x.dtype in FLOATS else None)
elementwise("IsNaN", torch.isnan, None, lambda b, node, x: b.apply("ne", x, x))
no_gradient("IsNaN")


@translation(aten.where.self)
def _where(g: Builder, out: Type, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return g.Where(g.cast(condition, BOOL), g.cast(a, out.dtype), g.cast(b, out.dtype))


@translation(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(g: Builder, out: Type, x: ir.Value, mask: ir.Value, fill: Any) -> ir.Value:
    return g.Where(mask, g.cast(fill, out.dtype), x)


def _where_gradient(g: Builder, dy: ir.Value, y: ir.Value, condition: ir.Value, *_: Any) -> list[ir.Value | None]:
    return [None, g.Where(condition, dy, 0), g.Where(condition, 0, dy)]


elementwise("Where", torch.where, _where_gradient, "where", formula_takes=(BOOL, INT64))


@translation(aten.clamp.default)
def _clamp(g: Builder, out: Type, x: ir.Value, *bounds: Any) -> ir.Value | None:
    if out.dtype == BOOL:
        return None
    return g.Clip(g.cast(x, out.dtype), *(None if bound is None else g.cast(bound, out.dtype) for bound in bounds))


def clip(x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None) -> Tensor:
    if low is not None and high is not None and isinstance(low, Tensor) != isinstance(high, Tensor):
        return x.clamp(min=low).clamp(max=high)  # type: ignore[arg-type]
    return x.clone() if low is None and high is None else torch.clamp(x, low, high)  # type: ignore[arg-type]


def _clip_step(b: generated.Builder, node: ir.Node, x: int, *bounds: int) -> int:
    ops = [op for op, bound in zip(("maximum", "minimum"), node.inputs[1:]) if bound is not None]
    for op, bound in zip(ops, bounds):
        x = b.apply(op, x, bound)
    return x


elementwise("Clip", clip, None, _clip_step)


@gradient("Clip")
def _clip_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> Any:
    x, *bounds = node.inputs
    if any(bound and facts(bound).requires_grad for bound in bounds):
        return gradient_by_rerunning(g, node, dy)
    inside = [g.op(name, x, bound) for name, bound in zip(("GreaterOrEqual", "LessOrEqual"), bounds) if bound]
    return [g.Where(functools.reduce(g.And, inside), dy, 0) if inside else dy]
