"""Symbolic sizes. A dimension's text is a Python expression over symbols, and is computed by ordinary ONNX nodes."""

import ast
import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.graph.values import DOUBLE, HOST, INT64, Dim

USUAL_SIZE = 64  # of a symbolic axis, unless it was larger in the first call
_large_sizes = contextvars.ContextVar[dict[str, int]]("large_sizes")


class Builder(Protocol):
    """The one in builder.py, which calls on this file."""

    def __getattr__(self, name: str) -> Any: ...


def _floor_divide(g: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    if a.dtype == DOUBLE:
        return g.Floor(g.Div(a, b))
    return g.Div(g.Sub(a, g.Mod(a, b)), b)  # ONNX's Div rounds towards zero


def _divide(g: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return g.Div(g.cast(a, DOUBLE), g.cast(b, DOUBLE))


# Keys are Python's operators and the names that torch prints for its own sympy functions. A string is an ONNX operator.
_FUNCTIONS: dict[str, str | Callable[..., ir.Value]] = {
    "Add": "Add",
    "Sub": "Sub",
    "Mult": "Mul",
    "USub": "Neg",
    "Pow": "Pow",
    "FloatPow": "Pow",
    "PowByNatural": "Pow",
    "Mod": "Mod",
    "PythonMod": "Mod",
    "Max": "Max",
    "Min": "Min",
    "Abs": "Abs",
    "OpaqueUnaryFn_sqrt": "Sqrt",
    "FloorDiv": _floor_divide,
    "Div": _divide,
    "IntTrueDiv": _divide,
    "FloatTrueDiv": _divide,
    "ToFloat": lambda g, x: g.cast(x, DOUBLE),
    "TruncToInt": lambda g, x: g.cast(x, INT64),
    "FloorToInt": lambda g, x: g.cast(g.Floor(g.cast(x, DOUBLE)), INT64),
    "CeilToInt": lambda g, x: g.cast(g.Ceil(g.cast(x, DOUBLE)), INT64),
}


def _parts(tree: ast.expr) -> tuple[str, list[ast.expr]]:
    match tree:
        case ast.BinOp(left, op, right):
            return type(op).__name__, [left, right]
        case ast.UnaryOp(op, operand):
            return type(op).__name__, [operand]
        case ast.Call(ast.Name(name), operands, []):
            return name, operands
    return "", []


@functools.lru_cache(4096)
def is_computable(text: str) -> bool:
    def known(tree: ast.expr) -> bool:
        function, operands = _parts(tree)
        return isinstance(tree, ast.Name | ast.Constant) or (function in _FUNCTIONS and all(map(known, operands)))

    try:
        return known(ast.parse(text, mode="eval").body)
    except SyntaxError:
        return False


def compute(g: Builder, text: str) -> ir.Value:
    """The nodes for an expression that `is_computable`."""
    tree = ast.parse(text, mode="eval").body
    if isinstance(tree, ast.Name):
        return _find_symbol(g, tree.id)
    if isinstance(tree, ast.Constant):
        return g.constant(tree.value, DOUBLE if isinstance(tree.value, float) else INT64)
    name, parts = _parts(tree)
    operands = [g.size(ir.SymbolicDim(ast.unparse(part))) for part in parts]
    if any(operand.dtype == DOUBLE for operand in operands):
        operands = [g.cast(operand, DOUBLE) for operand in operands]
    function = _FUNCTIONS[name]
    return g.op(function, *operands) if isinstance(function, str) else function(g, *operands)


def _find_symbol(g: Builder, symbol: str) -> ir.Value:
    """The value named `symbol`, or else a new one that reads it from the first shape in which it stands."""
    values = [*g.graph.inputs, *(value for node in g.graph for value in node.outputs)]
    for value in values:
        if value.name == symbol:
            return value
    source, axis = next((v, axis) for v in values for axis, dim in enumerate(v.shape or ()) if dim == symbol)
    with g.right_after(source):
        vector = g.op("Shape", source, start=axis, end=axis + 1, dtype=INT64, shape=(1,), device=HOST)
        size = g.op("Squeeze", vector, shape=())
    size.name = symbol
    return size


def symbols_in(graph: ir.Graph) -> list[str]:
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    return symbols_of(dim for value in values for dim in value.shape or ())


def symbols_of(dims: Iterable[Dim]) -> list[str]:
    texts = dict.fromkeys(str(dim) for dim in dims if not isinstance(dim, int))
    trees = [tree for text in texts if text != "None" for tree in ast.walk(ast.parse(text))]
    return list(dict.fromkeys(t.id for t in trees if isinstance(t, ast.Name) and t.id not in _FUNCTIONS))


def product_of(dims: Sequence[Dim]) -> Dim:
    known = math.prod(dim for dim in dims if isinstance(dim, int))
    factors = sorted(str(dim) for dim in dims if not isinstance(dim, int))
    if not factors:
        return known
    factors = [str(known)] * (known != 1) + factors
    return ir.SymbolicDim(
        "*".join(f if f.isidentifier() or f.isdigit() or len(factors) == 1 else f"({f})" for f in factors)
    )


def estimated_size(shape: Iterable[Dim]) -> int:
    """A number of elements that is good enough to tell large values from small ones."""
    known = _large_sizes.get({})
    return math.prod(dim if isinstance(dim, int) else known.get(dim.value or "", USUAL_SIZE) for dim in shape)


def expect(graph: ir.Graph, symbol: str, size: int) -> None:
    """Gives a symbol that a pass has made its estimate."""
    facts(graph).sizes = {**facts(graph).sizes, symbol: size}
    _large_sizes.set(facts(graph).sizes)


@contextlib.contextmanager
def estimating_for(graph: ir.Graph) -> Iterator[None]:
    token = _large_sizes.set(facts(graph).sizes)
    try:
        yield
    finally:
        _large_sizes.reset(token)
