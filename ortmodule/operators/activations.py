"""Piecewise activations as selections, which fuse and, unlike Clip, have torch's gradient at the corners."""

from typing import Any

import onnx_ir as ir

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import FLOATS, Type, dtype_of
from ortmodule.operators.table import aten, translation


def _between(
    g: Builder, x: ir.Value, low: float, high: float, below: float, inside: ir.Value, above: float
) -> ir.Value:
    upper = g.Where(g.GreaterOrEqual(x, high), g.constant(above, dtype_of(x)), inside)
    return g.Where(g.LessOrEqual(x, low), g.constant(below, dtype_of(x)), upper)


@translation(aten.hardtanh.default)
def _hardtanh(g: Builder, out: Type, x: ir.Value, low: Any, high: Any) -> ir.Value | None:
    if out.dtype not in FLOATS or isinstance(low, ir.Value) or isinstance(high, ir.Value) or not low < high:
        return None
    x = g.widen(x)
    return _between(g, x, low, high, low, x, high)


@translation(aten.hardsigmoid.default)
def _hardsigmoid(g: Builder, out: Type, x: ir.Value) -> ir.Value:
    x = g.widen(x)
    return _between(g, x, -3, 3, 0, g.Div(g.Add(x, 3), 6), 1)


@translation(aten.hardswish.default)
def _hardswish(g: Builder, out: Type, x: ir.Value) -> ir.Value:
    x = g.widen(x)
    return g.Mul(x, _hardsigmoid(g, out, x))
