"""A rule as the matcher reads it."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from graph_transformers.expressions import Expression


@dataclass(frozen=True, eq=False)
class Term:
    """A pattern for one value. This base class is `_`, which matches any value."""

    @property
    def parts(self) -> tuple[Term, ...]:
        return ()

    @cached_property
    def depth(self) -> int:
        return 1 + max((part.depth for part in self.parts), default=0)

    @cached_property
    def names(self) -> frozenset[str]:
        """The names of the values that matching this term may bind."""
        own = [self.name] if isinstance(self, Input | Rest) else self.outputs if isinstance(self, Line) else []
        return frozenset(own).union(*(part.names for part in self.parts))

    @cached_property
    def heads(self) -> frozenset[tuple[str, str] | None]:
        """The operators that may produce the value. None stands for "anything"."""
        if isinstance(self, Op):
            return frozenset([(self.domain, self.op_type)])
        return frozenset().union(*(part.heads for part in self.parts)) if self.parts else frozenset([None])

    @cached_property
    def operators(self) -> frozenset[tuple[str, str] | None]:
        """All that occur in this term."""
        return self.heads.union(*(part.operators for part in self.parts))

    @cached_property
    def fewest_nodes(self) -> int:
        """A lower bound on the size of a match: its longest chain, with every optional node left out."""
        counts = [part.fewest_nodes for part in self.parts] or [0]
        return 1 + max(counts) if isinstance(self, Op) else min(counts)


@dataclass(frozen=True, eq=False)
class Input(Term):
    name: str
    kind: str  # "tensor" binds the value; "scalar" and "constant" bind its contents


@dataclass(frozen=True, eq=False)
class Rest(Term):
    """`*name`: the remaining operands."""

    name: str


@dataclass(frozen=True, eq=False)
class Nothing(Term):
    """`None`: an operand that is left out."""


@dataclass(frozen=True, eq=False)
class Literal(Term):
    expression: Expression
    tolerance: float | None = None


@dataclass(frozen=True, eq=False)
class Either(Term):
    options: tuple[Term, ...]

    @property
    def parts(self) -> tuple[Term, ...]:
        return self.options


@dataclass(frozen=True, eq=False)
class Op(Term):
    domain: str
    op_type: str
    operands: tuple[Term, ...]
    attributes: dict[str, Expression]
    other_attributes: str | None  # the name after `**`
    optional: bool = False

    @property
    def parts(self) -> tuple[Term, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Line(Term):
    """A name from `match`. A line for a node with several outputs has several; this is number `index`."""

    outputs: tuple[str, ...]
    index: int
    body: Term

    @property
    def parts(self) -> tuple[Term, ...]:
        return (self.body,)


@dataclass(frozen=True)
class TensorType:
    """`T[B, ..., D]`. Without brackets, `dims` is None."""

    expression: Expression
    dtype: ast.expr
    dims: list[ast.expr] | None


@dataclass(frozen=True, eq=False)
class Rule:
    """One table of a rule file, as `load_rules` reads it."""

    name: str
    doc: str
    file: str
    text: str  # the table that it was read from
    ends: tuple[Line, ...]  # the lines that no other line reads; matching starts at the first
    anchor: Line | None  # where matching starts instead, and where the replacement goes
    inputs: tuple[str, ...]
    types: dict[str, TensorType]
    defaults: dict[str, Any]
    conditions: tuple[Expression, ...]
    shared: tuple[str, ...]
    replacement: tuple[tuple[tuple[str, ...], Expression], ...]
    replaced: tuple[str, ...]

    @property
    def start(self) -> Line:
        return self.anchor or self.ends[0]

    def __repr__(self) -> str:
        return f"<rule {self.name} from {self.file}>"
