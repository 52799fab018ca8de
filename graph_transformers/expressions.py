"""The expression language of rule files: a small part of Python's syntax, read with `ast` and never run by Python."""

from __future__ import annotations

import ast
import functools
import math
import operator
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graph_transformers import sizes
from graph_transformers.predicates import CONSTANTS, FUNCTIONS, MAX_ITEMS
from graph_transformers.sizes import Undecided

MAX_LENGTH = 2000
MAX_NESTING = 32
NO_TENSOR_ARITHMETIC = "arithmetic is for numbers and sizes; on tensors write Add, Sub, Mul or Div"

_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
}
_ORDER: dict[type, Any] = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_SYNTAX = (
    *(ast.Constant, ast.Name, ast.Load, ast.List, ast.Tuple, ast.Starred, ast.Subscript, ast.Slice, ast.IfExp),
    *(ast.Call, ast.keyword, ast.Attribute, ast.UnaryOp, ast.USub, ast.Not, ast.BoolOp, ast.And, ast.Or),
    *(ast.BinOp, *_ARITHMETIC, ast.Compare, ast.Eq, ast.NotEq, ast.In, ast.NotIn, *_ORDER),
)


class RuleError(ValueError):
    """A rule is wrong. The message names its file, its key and the cause."""


class Absent(Exception):
    """An expression read a name that this match leaves unbound."""


# What an expression raises when it is sound but does not fit the graph at hand, and when it is itself at fault.
UNFIT = (Undecided, ArithmeticError, IndexError, ValueError)
FAULTY = (TypeError, AttributeError, KeyError)


@dataclass(frozen=True)
class Expression:
    """A parsed string of a rule file, with the place it came from."""

    place: str
    tree: ast.expr

    def error(self, cause: object) -> RuleError:
        return RuleError(f"{self.place}: {cause}")

    def __str__(self) -> str:
        return ast.unparse(self.tree)


def parse(text: object, place: str) -> Expression:
    if not isinstance(text, str):
        raise RuleError(f"{place}: expected an expression in quotes, not {text!r}")
    if len(text) > MAX_LENGTH:
        raise RuleError(f"{place}: an expression may have at most {MAX_LENGTH} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(f"({text}\n)", mode="eval").body  # the brackets let it span lines
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise RuleError(f"{place}: cannot read {text!r}: {getattr(error, 'msg', error)}") from None
    if not text.strip():
        raise RuleError(f"{place}: the expression is empty")
    pending: list[tuple[ast.AST, int]] = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > MAX_NESTING:
            raise RuleError(f"{place}: an expression may nest at most {MAX_NESTING} deep")
        if not isinstance(node, _SYNTAX) or (
            isinstance(node, ast.Constant) and isinstance(node.value, bytes | complex)
        ):
            raise RuleError(f"{place}: {text!r} uses Python syntax ({type(node).__name__}) that rules do not have")
        pending.extend((child, depth + 1) for child in ast.iter_child_nodes(node))
    return Expression(place, tree)


def function_name(node: ast.AST) -> str | None:
    """The name in a call of a function. Operators, unlike functions, begin with a capital or with a domain."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.func.id[0].isupper():
        return node.func.id
    return None


@functools.lru_cache(maxsize=4096)
def operator_name(node: ast.AST) -> tuple[str, str] | None:
    """The domain and type in a call of an operator."""
    if not isinstance(node, ast.Call) or function_name(node):
        return None
    domain, _, op_type = ast.unparse(node.func).rpartition(".")
    return domain, op_type


def split_type(node: ast.expr) -> tuple[ast.expr, list[ast.expr] | None]:
    """The dtype and the sizes in `T[B, D]`. `T[()]` has rank 0, and `T` any shape."""
    if not isinstance(node, ast.Subscript):
        return node, None
    return node.value, node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def is_gap(node: ast.expr) -> bool:
    """`...` and `*name` stand for any number of items."""
    return isinstance(node, ast.Starred) or (isinstance(node, ast.Constant) and node.value is ...)


class Evaluator:
    """Computes expressions from the names that a match has bound. Lists become tuples."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        self.names = names

    def __call__(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                found = self.names.get(name, CONSTANTS.get(name))
                if found is None:
                    raise Absent(name)
                return found
            case ast.Call(ast.Name("present"), [ast.Name(name)]):
                return self.names.get(name) is not None
            case ast.Call():
                return self.call(node)
            case ast.Constant(value):
                return value
            case ast.List(items) | ast.Tuple(items):
                return self.sequence(items)
            case ast.UnaryOp(ast.Not(), operand):
                return not self(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return -self(operand)
            case ast.BinOp(left, op, right):
                return _arithmetic(op, self(left), self(right))
            case ast.BoolOp(op, operands):
                return self.settle(operands, by=isinstance(op, ast.Or))
            case ast.Compare(left, ops, others):
                values = [self(left), *map(self, others)]
                return all(map(_compare, ops, values, values[1:]))
            case ast.IfExp(test, then, otherwise):
                return self(then if self(test) else otherwise)
            case ast.Subscript(items, index):
                return self(items)[self(index)]
            case ast.Slice(lower, upper, step):
                return slice(*(None if bound is None else self(bound) for bound in (lower, upper, step)))
        raise TypeError(f"{ast.unparse(node)} has no value here")

    def call(self, node: ast.Call) -> Any:
        return FUNCTIONS[function_name(node) or ""](*self.sequence(node.args))

    def sequence(self, items: Iterable[ast.expr]) -> tuple[Any, ...]:
        result: list[Any] = []
        for item in items:
            result.extend(self(item.value) if isinstance(item, ast.Starred) else [self(item)])
        if len(result) > MAX_ITEMS:
            raise ValueError(f"a list may have at most {MAX_ITEMS} items")
        return tuple(result)

    def settle(self, operands: list[ast.expr], by: bool) -> bool:
        """`or` and `and`: one operand that equals `by` settles the result, even if others are undecided."""
        doubt = None
        for operand in operands:
            try:
                if bool(self(operand)) == by:
                    return by
            except Undecided as error:
                doubt = error
        if doubt:
            raise doubt
        return not by


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    if isinstance(left, ir.Value) or isinstance(right, ir.Value):
        raise TypeError(NO_TENSOR_ARITHMETIC)
    if isinstance(left, tuple | str) or isinstance(right, tuple | str):
        raise TypeError("arithmetic is for numbers and sizes; join lists as [*first, *second]")
    symbolic = isinstance(left, ir.SymbolicDim) or isinstance(right, ir.SymbolicDim)
    try:
        result = sizes.simplest(_ARITHMETIC[type(op)](left, right))
    except TypeError:
        if symbolic:
            raise Undecided(f"{left} or {right} is not known until the graph runs") from None
        raise
    if isinstance(result, int) and result.bit_length() > 64:
        raise OverflowError("an integer may have at most 64 bits")
    return result


def _compare(op: ast.cmpop, left: Any, right: Any) -> bool:
    if isinstance(op, ast.Eq | ast.NotEq | ast.In | ast.NotIn):
        options = right if isinstance(op, ast.In | ast.NotIn) else (right,)
        found = any(sizes.same(left, option) for option in options)
        if not found and not all(sizes.differ(left, option) for option in options):
            raise Undecided(f"{left} may or may not equal {right}")
        return found == isinstance(op, ast.Eq | ast.In)
    if isinstance(left, ir.SymbolicDim) or isinstance(right, ir.SymbolicDim):
        if (gap := sizes.difference(left, right)) is None:
            raise Undecided(f"{left} may be above or below {right}")
        left, right = gap, 0
    return bool(_ORDER[type(op)](left, right))
