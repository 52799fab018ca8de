"""Proves that a mask is causal or a sliding window, by following how the graph builds it.

A value is described by how it depends on the query's index i and the key's index j: as a sum of them (`Index`), or
as a step function of the distance j - i (`Steps`). Anything else is unknown, and then the mask stays a tensor.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graph_transformers.inference import constant_of
from graph_transformers.predicates import predicate
from graph_transformers.sizes import Dim, Undecided, same, shape_of

_MAX_NODES = 200
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Abs": np.abs,
    "Log": np.log,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    "Where": np.where,
    **dict.fromkeys(("Cast", "Identity", "Copy", "Memcpy"), lambda x: x),
}

Axes = tuple[int | None, ...]  # where i and j run, counted from the end; None where the value does not vary


class Index(NamedTuple):
    """`query * i + key * j + offset`, or its absolute value."""

    query: int
    key: int
    offset: int
    absolute: bool = False


class Steps(NamedTuple):
    """`levels[n]` holds for `edges[n - 1] <= j - i < edges[n]`."""

    edges: tuple[int, ...]
    levels: tuple[Any, ...]

    def at(self, distance: float) -> Any:
        return self.levels[bisect.bisect_right(self.edges, distance)]


class Band(NamedTuple):
    causal: int
    window: int  # 0 for none
    outside: float  # the mask's value outside the band


@predicate
def band(mask: ir.Value, queries: Dim, keys: Dim) -> Band:
    """The band inside which a boolean mask is true, or an additive one is zero."""
    steps = _Reader(queries, keys).read(mask, (-2, -1))
    if not isinstance(steps, Steps):
        raise Undecided(f"{mask.name!r} holds indices")
    levels, edges = [float(level) for level in steps.levels], (-math.inf, *steps.edges, math.inf)
    middle = bisect.bisect_right(steps.edges, 0)
    behind, ahead = -edges[middle], edges[middle + 1] - 1
    before, (inside, *after) = levels[:middle], levels[middle:]
    outside = {*before, *after}
    one_band = len(before) <= 1 and len(after) <= 1 and len(outside) <= 1
    if not one_band or inside != (mask.dtype == ir.DataType.BOOL) or ahead not in (0, behind):
        raise Undecided(f"{mask.name!r} is neither causal nor a window")
    return Band(int(ahead == 0), int(behind) + 1 if before else 0, max(outside, default=-math.inf))


def _steps(edges: list[int], level_at: Callable[[float], Any]) -> Steps:
    kept, levels = [], [level_at(min(edges, default=0) - 1)]
    for edge in sorted(set(edges)):
        if (level := level_at(edge)) != levels[-1]:
            kept.append(edge)
            levels.append(level)
    return Steps(tuple(kept), tuple(levels))


class _Reader:
    def __init__(self, *sizes: Dim) -> None:
        self.sizes = sizes
        self.budget = _MAX_NODES

    def read(self, value: ir.Value | None, axes: Axes) -> Index | Steps:
        self.budget -= 1
        if (data := constant_of(value, 1)) is not None:
            return Steps((), (data.reshape(()),))
        if value is None or value.dtype is None or (node := value.producer()) is None or self.budget < 0:
            raise Undecided("the mask is not built in the graph")
        dims = shape_of(value)
        axes = tuple(None if axis is None or -axis > len(dims) or dims[axis] == 1 else axis for axis in axes)
        if not all(axis is None or same(dims[axis], size) for axis, size in zip(axes, self.sizes)):
            raise Undecided(f"{value.name!r} may be broadcast")
        first = node.inputs[0] if node.inputs else None
        match node.op_type if node.domain in ("", "ortmodule") else "":
            case "Expand":
                return self.read(first, axes)
            case "ConstantOfShape" if "value" in node.attributes:
                return Steps((), (node.attributes["value"].as_tensor().numpy().reshape(()),))
            case "Transpose" if perm := node.attributes.get_ints("perm"):
                return self.read(first, tuple(axis and perm[axis] - len(dims) for axis in axes))
            case "Reshape" | "Unsqueeze" | "Squeeze" if first is not None:
                return self.read(first, _axes_before_reshape(shape_of(first), dims, axes))
            case "Range" if value.dtype in (ir.DataType.INT64, ir.DataType.INT32):
                start, step = (_number(node.inputs[index]) for index in (0, 2))
                if -1 in axes:
                    return Index(step * (axes[0] == -1), step * (axes[1] == -1), start)
            case "Trilu" if axes in ((-2, -1), (-1, -2)):
                return self.triangle(node, self.read(first, axes), flipped=axes[0] == -1)
            case op_type if op_type in _ELEMENTWISE:
                operands = [self.read(operand, axes) for operand in node.inputs]
                if any(isinstance(operand, Index) for operand in operands):
                    return _on_indices(op_type, value.dtype, operands)
                return _on_steps(_ELEMENTWISE[op_type], value.dtype, operands)
        raise Undecided(f"the mask passes through {node.op_type}")

    def triangle(self, node: ir.Node, source: Index | Steps, flipped: bool) -> Steps:
        if not isinstance(source, Steps):
            raise Undecided("the mask is a triangle of indices")
        diagonal = _number(node.inputs[1]) if len(node.inputs) > 1 and node.inputs[1] is not None else 0
        upper = bool(node.attributes.get_int("upper", 1))
        if flipped:
            diagonal, upper = -diagonal, not upper
        inside = Steps((diagonal,), (False, True)) if upper else Steps((diagonal + 1,), (True, False))
        return _on_steps(lambda kept, x: x if kept else 0, node.outputs[0].dtype, [inside, source])


def _number(value: ir.Value | None) -> int:
    if (data := constant_of(value, 1)) is None:
        raise Undecided("an offset of the mask is not constant")
    return int(data.item())


def _axes_before_reshape(before: tuple[Dim, ...], after: tuple[Dim, ...], axes: Axes) -> Axes:
    old, new = ([axis - len(dims) for axis, dim in enumerate(dims) if dim != 1] for dims in (before, after))
    if same(tuple(before[axis] for axis in old), tuple(after[axis] for axis in new)):
        return tuple(axis and old[new.index(axis)] for axis in axes)
    if same(before[-2:], after[-2:]) and all(axis is None or axis >= -2 for axis in axes):
        return axes
    raise Undecided("the mask is reshaped")


def _on_steps(function: Callable[..., Any], dtype: Any, operands: list[Any]) -> Steps:
    def level_at(distance: float) -> Any:
        with np.errstate(all="ignore"):
            return np.asarray(function(*(operand.at(distance) for operand in operands))).astype(dtype.numpy())

    return _steps([edge for operand in operands for edge in operand.edges], level_at)


def _on_indices(op_type: str, dtype: ir.DataType, operands: list[Index | Steps]) -> Index | Steps:
    terms = [_as_index(operand) for operand in operands]
    if op_type in _COMPARISONS:
        return _compare(_COMPARISONS[op_type], *terms)
    if not any(term.absolute for term in terms) and dtype in (ir.DataType.INT64, ir.DataType.INT32):
        if op_type == "Abs":
            return terms[0]._replace(absolute=True)
        if op_type in ("Add", "Sub", "Neg", "Cast", "Identity", "Copy", "Memcpy"):
            query, key, offset = (int(_ELEMENTWISE[op_type](*parts)) for parts in zip(*(term[:3] for term in terms)))
            return Index(query, key, offset)
    raise Undecided(f"the mask's indices pass through {op_type}")


def _as_index(operand: Index | Steps) -> Index:
    if isinstance(operand, Index):
        return operand
    if operand.edges or operand.levels[0].dtype.kind != "i":
        raise Undecided("the mask's indices meet something that is no integer")
    return Index(0, 0, int(operand.levels[0]))


def _compare(compare: Callable[..., Any], left: Index, right: Index) -> Steps:
    if not left.absolute and not right.absolute:
        left, right = Index(left.query - right.query, left.key - right.key, left.offset - right.offset), Index(0, 0, 0)
        if compare is np.greater_equal and min(left[:3]) >= 0:  # `i >= 0` is a common way to say "all"
            return Steps((), (np.asarray(True),))
    varying, fixed = (left, right) if left.key else (right, left)
    if abs(varying.key) != 1 or varying.query != -varying.key or fixed.query or fixed.key:
        raise Undecided("the mask does not depend on the distance alone")

    def side(term: Index, distance: float) -> float:
        total = term.key * distance + term.offset
        return abs(total) if term.absolute else total

    crossings = [varying.key * (level - varying.offset) for level in (fixed.offset, -fixed.offset)]
    edges = [crossing + step for crossing in crossings for step in (0, 1)]
    return _steps(edges, lambda distance: np.asarray(compare(side(left, distance), side(right, distance))))
