"""Reasoning about sizes that may be symbolic. Every answer is a proof: "unknown" is never taken for "no"."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

Dim = int | ir.SymbolicDim


class Undecided(Exception):
    """The answer depends on something that is known only when the graph runs."""


def shape_of(value: ir.Value) -> tuple[Dim, ...]:
    if value.shape is None:
        raise Undecided(f"the shape of {value.name!r} is unknown")
    return value.shape.dims


def simplest(dim: Any) -> Any:
    """A symbolic size that is really a number, as that number."""
    if isinstance(dim, ir.SymbolicDim) and dim.value is not None and dim.value.removeprefix("-").isdecimal():
        return int(dim.value)
    return dim


@functools.lru_cache(maxsize=4096)
def difference(a: Dim, b: Dim) -> int | None:
    """`a - b`, if it is the same number whatever the symbols stand for."""
    if isinstance(a, int) and isinstance(b, int):
        return a - b
    if any(isinstance(dim, ir.SymbolicDim) and dim.value is None for dim in (a, b)):
        return None
    if a == b:
        return 0
    try:
        gap = simplest(a - b)
    except (ValueError, TypeError):  # a name that is not a formula, such as "batch size"
        return None
    return gap if isinstance(gap, int) else None


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, plain values or tuples of them are certainly equal."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, ir.SymbolicDim) or isinstance(b, ir.SymbolicDim):
        return isinstance(a, Dim) and isinstance(b, Dim) and difference(a, b) == 0
    return bool(a == b)


def differ(a: Any, b: Any) -> bool:
    """Whether they are certainly not equal."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) != len(b) or any(map(differ, a, b))
    if isinstance(a, Dim) and isinstance(b, Dim):
        return difference(a, b) not in (0, None)
    return bool(a != b)


def product(dims: Sequence[Dim]) -> Dim:
    """A lone symbolic size keeps its text."""
    return simplest(functools.reduce(operator.mul, [dim for dim in dims if dim != 1] or [1]))


def broadcast(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    """The shape of an elementwise result."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim != 1 and not same(dim, result[axis]):
                raise Undecided(f"sizes {dim} and {result[axis]} may not broadcast")
    return tuple(result)
