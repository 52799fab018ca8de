"""The functions and constants that a rule's expressions can name."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from graph_transformers import sizes
from graph_transformers.facts import facts
from graph_transformers.inference import SMALL, constant_of
from graph_transformers.sizes import Dim, Undecided, shape_of

MAX_ITEMS = 1024

DTYPES = {
    "float16": ir.DataType.FLOAT16,
    "bfloat16": ir.DataType.BFLOAT16,
    "float32": ir.DataType.FLOAT,
    "float64": ir.DataType.DOUBLE,
    "bool": ir.DataType.BOOL,
    **{f"{sign}int{bits}": ir.DataType[f"{sign.upper()}INT{bits}"] for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
CONSTANTS: dict[str, Any] = {**DTYPES, "inf": math.inf, "pi": math.pi}
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def predicate(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let rules call `function` by its name. Tensors arrive as `ir.Value`, and lists as tuples."""
    FUNCTIONS[function.__name__.rstrip("_")] = function
    return function


def plain(array: np.ndarray) -> Any:
    """A small constant as a Python number, or as nested tuples of them."""
    if array.ndim:
        return tuple(plain(array[index, ...]) for index in range(len(array)))
    return array.item()


def _dims(x: ir.Value | tuple[Dim, ...]) -> tuple[Dim, ...]:
    return shape_of(x) if isinstance(x, ir.Value) else x


@predicate
def shape(x: ir.Value) -> tuple[Dim, ...]:
    return shape_of(x)


@predicate
def rank(x: ir.Value) -> int:
    return len(shape_of(x))


@predicate
def numel(x: ir.Value | tuple[Dim, ...]) -> Dim:
    return sizes.product(_dims(x))


@predicate
def dtype(x: ir.Value | int) -> ir.DataType:
    found = x.dtype if isinstance(x, ir.Value) else ir.DataType(x)
    if found is None:
        raise Undecided("a dtype is unknown")
    return found


@predicate
def device(x: ir.Value) -> str:
    """The kind of device, such as "cpu" or "cuda"."""
    return (facts(x).device or "cpu").partition(":")[0]


@predicate
def is_float(x: ir.Value | int) -> bool:
    return dtype(x).is_floating_point()


@predicate
def bits(x: ir.Value | int) -> int:
    return dtype(x).bitwidth


@predicate
def wider(a: ir.Value | int, b: ir.Value | int) -> ir.DataType:
    """The floating-point dtype that holds both."""
    return dtype(a) if dtype(a) == dtype(b) else max(ir.DataType.FLOAT, dtype(a), dtype(b), key=bits)


@predicate
def lowest(x: ir.Value | int) -> float:
    """The lowest finite number of a dtype."""
    return float(dtype(x).min)


@predicate
def is_static(x: ir.Value | tuple[Dim, ...] | Dim) -> bool:
    return all(isinstance(dim, int) for dim in ((x,) if isinstance(x, Dim) else _dims(x)))


@predicate
def is_constant(x: ir.Value) -> bool:
    return constant_of(x) is not None


@predicate
def value(x: ir.Value) -> Any:
    if (data := constant_of(x, SMALL)) is None:
        raise Undecided(f"{x.name!r} is not a small constant")
    return plain(data)


@predicate
def same(a: Any, b: Any) -> bool:
    """Like `==`, but false where that would be undecided."""
    return sizes.same(a, b)


@predicate
def broadcasts(x: ir.Value | tuple[Dim, ...], target: ir.Value | tuple[Dim, ...]) -> bool:
    """Whether `x` stretches to `target` without changing it."""
    dims, wanted = _dims(x), _dims(target)
    return len(dims) <= len(wanted) and all(a == 1 or sizes.same(a, b) for a, b in zip(dims[::-1], wanted[::-1]))


@predicate
def take(items: tuple[Any, ...], indices: tuple[int, ...]) -> tuple[Any, ...]:
    """`take(first, second)` is the permutation of two Transposes in a row."""
    return tuple(items[index] for index in indices)


@predicate
def keeps_order(x: ir.Value, perm: tuple[int, ...]) -> bool:
    """Whether transposing `x` would move only axes of size 1, and so be a reshape."""
    moved = [axis for axis in perm if shape_of(x)[axis] != 1]
    return moved == sorted(moved)


@predicate
def range_(*bounds: int) -> tuple[int, ...]:
    if len(numbers := range(*bounds)) > MAX_ITEMS:
        raise ValueError(f"a list may have at most {MAX_ITEMS} items")
    return tuple(numbers)


FUNCTIONS.update({f.__name__: f for f in (abs, float, int, len, max, min, math.sqrt, math.log, math.exp)})
