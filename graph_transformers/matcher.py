"""Finds the ways in which a rule fits at one node. Each step is a generator, so any choice can be taken back."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from graph_transformers.expressions import FAULTY, UNFIT, Absent, Evaluator, Expression, RuleError, is_gap
from graph_transformers.facts import facts
from graph_transformers.inference import SMALL, constant_of, schema_of
from graph_transformers.patterns import Either, Input, Line, Literal, Nothing, Op, Rest, Rule, Term
from graph_transformers.predicates import CONSTANTS, plain
from graph_transformers.sizes import same

MAX_STEPS = 200_000  # for one rule at one node
COMMUTATIVE = {"Add", "Mul", "And", "Or", "Xor", "Equal", "Max", "Min", "Sum", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}


class Check(NamedTuple):
    """A formula that must equal what was found. It waits until every name is bound."""

    formula: Expression
    accepts: Callable[[Any], bool]
    node: ir.Node
    found: Any


class Match(NamedTuple):
    names: dict[str, Any]
    nodes: tuple[ir.Node, ...] = ()
    checks: tuple[Check, ...] = ()
    required: int = 0  # how many of the nodes are not optional

    def bind(self, name: str, found: Any) -> Match | None:
        if name == "_":
            return self
        if name in self.names:
            return self if self.names[name] is found or same(self.names[name], found) else None
        return self.named({name: found})

    def named(self, names: dict[str, Any]) -> Match:
        return Match(self.names | names, self.nodes, self.checks, self.required)


class Miss(NamedTuple):
    progress: tuple[int, int, int]
    node: ir.Node
    reason: Callable[[], str]  # most misses are never shown, so none is put into words until then


class Matcher:
    """One attempt of one rule at one node."""

    def __init__(self, rule: Rule, root: ir.Node) -> None:
        self.rule, self.root = rule, root
        self.closest: Miss | None = None
        self.steps = 0

    def matches(self) -> Iterator[Match]:
        start, (first, *others) = self.rule.start, self.rule.ends
        if start.index < len(self.root.outputs):
            for partial in self.value(start, value := self.root.outputs[start.index], self.root, Match({})):
                wholes = (
                    self.other_ends(others, partial, (self.root,))
                    if start is first
                    else self.after_anchor(first, value, partial, first.depth - start.depth)
                )
                yield from filter(None, map(self.accept, wholes))

    def miss(self, match: Match, node: ir.Node, reason: Callable[[], str], stage: int = 0) -> None:
        """Remember the failure that came furthest: a later stage first, then more nodes."""
        progress = (stage, match.required, len(match.nodes))
        if self.closest is None or progress > self.closest.progress:
            self.closest = Miss(progress, node, reason)

    def near_miss(self) -> Miss | None:
        """The closest failure, if enough of the pattern was there for it to be of interest."""
        needed = self.rule.ends[0].fewest_nodes
        enough = (0, min(needed, max(2, (needed + 1) // 2)))
        return self.closest if self.closest and self.closest.progress >= enough else None

    def value(self, term: Term, value: ir.Value | None, user: ir.Node, match: Match) -> Iterator[Match]:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise RuleError(f"{self.rule.file}: {self.rule.name}: over {MAX_STEPS} steps at one node; split the rule")
        if isinstance(term, Either):
            for option in term.options:
                yield from self.value(option, value, user, match)
        elif value is None or isinstance(term, Nothing):
            if value is None and type(term) in (Nothing, Term):
                yield match
            else:
                self.miss(match, user, lambda: "an operand is missing" if value is None else "it has another operand")
        elif isinstance(term, Op):
            yield from self.node(term, value, 0, user, match)
        elif isinstance(term, Line):
            yield from self.line(term, value, user, match)
        elif bound := self.leaf(term, value, user, match):
            yield bound

    def line(self, line: Line, value: ir.Value, user: ir.Node, match: Match) -> Iterator[Match]:
        name = line.outputs[line.index]
        if name in match.names:
            if match.names[name] is value:
                yield match
            else:
                self.miss(match, user, lambda: f"`{name}` would be two different values")
        elif len(line.outputs) == 1:
            yield from self.value(line.body, value, user, match.named({name: value}))
        elif producer := value.producer():
            named = match.named(dict(zip(line.outputs, producer.outputs)))
            for op in line.body.options if isinstance(line.body, Either) else (line.body,):
                assert isinstance(op, Op)
                yield from self.node(op, value, line.index, user, named)

    def leaf(self, term: Term, value: ir.Value, user: ir.Node, match: Match) -> Match | None:
        if isinstance(term, Literal):
            if (data := constant_of(value, SMALL)) is None:
                self.miss(match, user, lambda: f"{value.name!r} is not the constant {term.expression}")
                return None
            accepts = functools.partial(_constant_equals, data, term.tolerance, _axes_rank(user, value))
            return match._replace(checks=(*match.checks, Check(term.expression, accepts, user, plain(data))))
        if not isinstance(term, Input):
            return match
        found: Any = value
        if term.kind != "tensor":
            if (data := constant_of(value, SMALL)) is None or (term.kind == "scalar" and data.ndim):
                self.miss(match, user, lambda: f"`{term.name}` must be a known {term.kind}, and {value.name!r} is not")
                return None
            found = plain(data)
        if not (bound := match.bind(term.name, found)):
            self.miss(match, user, lambda: f"`{term.name}` would be two different values")
        return bound

    def node(self, op: Op, value: ir.Value, index: int, user: ir.Node, match: Match) -> Iterator[Match]:
        node = value.producer()
        if node is None or node.op_type != op.op_type or node.domain != op.domain or value.index() != index:
            source = node.op_type if node else "no node"
            self.miss(match, user, lambda: f"{value.name!r} comes from {source}, not from {op.op_type}")
            return
        if node.graph is not self.root.graph:
            self.miss(match, user, lambda: f"{value.name!r} comes from an enclosing graph")
            return
        if facts(node).contested:
            self.miss(match, user, lambda: f"{value.name!r} has a kernel of the user's")
            return
        if node not in match.nodes:
            match = Match(match.names, (*match.nodes, node), match.checks, match.required + (not op.optional))
        bound = self.attributes(op, node, match)
        terms, operands = list(op.operands), list(node.inputs)
        if bound and terms and isinstance(rest := terms[-1], Rest):
            terms.pop()
            bound = bound.bind(rest.name, tuple(operands[len(terms) :]))
            del operands[len(terms) :]
        if bound:
            terms += [Nothing()] * (len(operands) - len(terms))
            operands += [None] * (len(terms) - len(operands))
            yield from self.operands(terms, operands, node, bound)
            if not op.domain and op.op_type in COMMUTATIVE and len(terms) == 2 and operands[0] is not operands[1]:
                yield from self.operands(terms, operands[::-1], node, bound)

    def operands(
        self, terms: list[Term], values: list[ir.Value | None], node: ir.Node, match: Match
    ) -> Iterator[Match]:
        choices = [iter([match])]
        while choices:
            done = len(choices) - 1
            if (current := next(choices[-1], None)) is None:
                choices.pop()
            elif done == len(terms):
                yield current
            else:
                choices.append(self.value(terms[done], values[done], node, current))

    def attributes(self, op: Op, node: ir.Node, match: Match) -> Match | None:
        defaults = {} if node.domain else _defaults(node.op_type)
        others = {name: a.value for name, a in node.attributes.data.items() if name not in op.attributes}
        if op.other_attributes:
            bound = match.bind(op.other_attributes, others)
        else:
            bound = match
            for name, found in others.items():
                if _position(node, name, found) != _position(node, name, defaults.get(name)):
                    self.miss(match, node, lambda: f"it has {name}={found}, which the rule does not mention")  # noqa: B023
                    return None
        for name, pattern in op.attributes.items():
            found = _position(
                node, name, node.attributes[name].value if name in node.attributes else defaults.get(name)
            )
            if bound and not (bound := self.plain(pattern, pattern.tree, found, node, bound, name)):
                self.miss(match, node, lambda: f"it has {name}={_show(found)}, not {pattern}")  # noqa: B023
                return None
        return bound

    def plain(
        self, source: Expression, pattern: ast.expr, found: Any, node: ir.Node, match: Match, role: str = ""
    ) -> Match | None:
        """Match an attribute, a dtype or a shape."""
        if isinstance(pattern, ast.Name) and pattern.id not in CONSTANTS:
            return match if found is None and pattern.id not in match.names else match.bind(pattern.id, found)
        if isinstance(pattern, ast.List | ast.Tuple) and isinstance(found, tuple):
            bound: Match | None = match
            pairs = _pair_up(pattern.elts, found)
            for item, part in pairs or ():
                bound = bound and self.plain(source, item, part, node, bound, role)
            return None if pairs is None else bound

        def accepts(wanted: Any) -> bool:
            if hasattr(found, "tobytes"):  # a tensor; testing for the protocol is slow
                return _constant_equals(found.numpy(), None, None, wanted)
            if isinstance(found, float) and isinstance(wanted, int | float):
                return math.isclose(found, wanted, rel_tol=2e-7)  # files hold attributes in float32
            return same(found, _position(node, role, wanted))

        check = Check(Expression(source.place, pattern), accepts, node, found)
        return match._replace(checks=(*match.checks, check))

    def after_anchor(self, end: Line, value: ir.Value, match: Match, steps: int) -> Iterator[Match]:
        """Look for the result along the line of only users that starts at `value`, from its far end back."""
        if steps > 0 and len(users := value.consumers()) == 1 and (users[0].domain, users[0].op_type) in end.operators:
            for later in users[0].outputs:
                yield from self.after_anchor(end, later, match, steps - 1)
        yield from self.line(end, value, self.root, match)

    def other_ends(self, ends: Sequence[Line], match: Match, taken: tuple[ir.Node, ...]) -> Iterator[Match]:
        """Reach the further results of a rule by walking from values that are bound already to their users."""
        if not ends:
            yield match
            return
        end = ends[0]
        frontier = [found for name, found in match.names.items() if name in end.names and isinstance(found, ir.Value)]
        self.miss(match, self.root, lambda: f"nothing matches `{end.outputs[end.index]}`")
        seen = set(taken)
        for _ in range(end.depth):
            users = [user for value in frontier for user in value.consumers() if user.graph is self.root.graph]
            frontier = []
            for user in users:
                if user not in seen:
                    seen.add(user)
                    frontier += user.outputs
                    if (user.domain, user.op_type) in end.heads and end.index < len(user.outputs):
                        for found in self.value(end, user.outputs[end.index], user, match):
                            yield from self.other_ends(ends[1:], found, (*taken, user))

    def accept(self, match: Match) -> Match | None:
        """With the structure in place: types, then constants and attributes, then conditions."""
        for name, spec in self.rule.types.items():
            if isinstance(value := match.names.get(name), ir.Value):
                typed = (
                    None
                    if value.dtype is None
                    else self.plain(spec.expression, spec.dtype, value.dtype, self.root, match)
                )
                if typed and spec.dims is not None:
                    shape = ast.List(spec.dims)
                    typed = (
                        None
                        if value.shape is None
                        else self.plain(spec.expression, shape, value.shape.dims, self.root, typed)
                    )
                if not typed:
                    reason = functools.partial(_wrong_type, name, value, spec.expression, match)
                    self.miss(match, self.root, reason, stage=1)
                    return None
                match = typed
        match = match._replace(names={**self.rule.defaults, **match.names})
        evaluate = Evaluator(match.names)
        conditions = [Check(condition, bool, self.root, ...) for condition in self.rule.conditions]
        for stage, check in enumerate((*match.checks, *conditions)):
            doubt = ""
            try:
                if check.accepts(evaluate(check.formula.tree)):
                    continue
            except Absent as name:
                if check.found is ...:
                    continue
                doubt = f"`{name}` is unbound"
            except UNFIT as error:
                doubt = str(error)
            except FAULTY as error:
                raise check.formula.error(error) from None
            reason = functools.partial(_failed, check, match, doubt)
            self.miss(match, check.node, reason, stage=2 + max(0, stage + 1 - len(match.checks)))
            return None
        return match


def _pair_up(items: list[ast.expr], found: tuple[Any, ...]) -> list[tuple[ast.expr, Any]] | None:
    """Give each item of a list pattern its part of `found`; a gap takes what the others leave."""
    gap = next((index for index, item in enumerate(items) if is_gap(item)), None)
    if gap is None:
        return list(zip(items, found)) if len(items) == len(found) else None
    end = len(found) - (len(items) - gap - 1)
    if end < gap:
        return None
    middle = [(item.value, found[gap:end])] if isinstance(item := items[gap], ast.Starred) else []
    return [*zip(items[:gap], found), *middle, *zip(items[gap + 1 :], found[end:])]


@functools.cache
def _defaults(op_type: str) -> dict[str, Any]:
    schema = schema_of(op_type)
    return {
        name: ir.serde.deserialize_attribute(attribute.default_value).value
        for name, attribute in (schema.attributes.items() if schema else ())
        if attribute.default_value.type != onnx.AttributeProto.UNDEFINED
    }


def _rank(node: ir.Node) -> int | None:
    """The rank that a node's axes count in."""
    value = node.outputs[0] if node.op_type in ("Unsqueeze", "OneHot") else node.inputs[0] if node.inputs else None
    return None if node.domain or value is None or value.shape is None else len(value.shape)


def _position(node: ir.Node, name: str, found: Any) -> Any:
    """An attribute in one spelling: axes count from the front, and a Transpose has its permutation."""
    if name in ("axis", "perm") and (rank := _rank(node)) is not None:
        if name == "axis" and isinstance(found, int) and found < 0:
            return found + rank
        if name == "perm" and found is None:
            return tuple(reversed(range(rank)))
    return found


def _axes_rank(user: ir.Node, value: ir.Value) -> int | None:
    schema = None if user.domain else schema_of(user.op_type)
    formals = schema.inputs if schema else ()
    roles = {formal.name for formal, operand in zip(formals, user.inputs) if operand is value}
    return _rank(user) if roles == {"axes"} else None


def _constant_equals(data: np.ndarray, tolerance: float | None, rank: int | None, wanted: Any) -> bool:
    expected = np.asarray(wanted)
    if expected.shape != data.shape or expected.dtype.kind not in "biuf" or data.dtype.kind in "OSUc":
        return False
    if rank:
        return bool(np.array_equal(data % rank, np.where(expected < 0, expected + rank, expected)))
    if tolerance is None and data.dtype.kind in "biu":
        return bool(np.array_equal(data, expected))
    if data.tolist() == expected.tolist():
        return True
    with np.errstate(all="ignore"):
        # The loose bound keeps a number that underflows or overflows the dtype from passing for 0 or infinity.
        close = np.allclose(data.astype(np.float64), expected, rtol=0.01 if tolerance is None else tolerance, atol=0)
        return bool(close and (tolerance is not None or np.array_equal(data, expected.astype(data.dtype))))


def _show(found: Any) -> str:
    if isinstance(found, ir.Value):
        return f"{found.dtype}{'' if found.shape is None else found.shape}"
    return f"[{', '.join(map(_show, found))}]" if isinstance(found, tuple) else str(found)


def _given(formula: Expression, match: Match) -> str:
    names = dict.fromkeys(node.id for node in ast.walk(formula.tree) if isinstance(node, ast.Name))
    known = ", ".join(f"{name} = {_show(match.names[name])}" for name in names if name in match.names)
    return f" with {known}" if known else ""


def _wrong_type(name: str, value: ir.Value, spec: Expression, match: Match) -> str:
    return f"`{name}` is {_show(value)}, not {spec}{_given(spec, match)}"


def _failed(check: Check, match: Match, doubt: str) -> str:
    claim = f"`{check.formula}` does not hold" if check.found is ... else f"{_show(check.found)} is not {check.formula}"
    return claim + _given(check.formula, match) + (f": {doubt}" if doubt else "")
