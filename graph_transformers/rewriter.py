"""Applies rules to a graph until none fits, refusing every match that is not safe to replace."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from graph_transformers.expressions import RuleError
from graph_transformers.facts import HOST, facts
from graph_transformers.inference import OPSET, subgraphs_of
from graph_transformers.matcher import Match, Matcher, Miss
from graph_transformers.passes import disconnect, effect_of, sort_nodes, values_read
from graph_transformers.patterns import Rule
from graph_transformers.replacement import Refusal, Replacement, size_sources

MAX_GENERATIONS = 100  # rewrites in a row that take in nothing but the results of earlier ones


@dataclass(frozen=True)
class NearMiss:
    """A place where most of a rule's pattern is present, and what stopped it."""

    rule: str
    node: str
    reason: str

    def __str__(self) -> str:
        return f"{self.rule} stopped at {self.node}: {self.reason}"


@dataclass
class Outcome:
    """`fired` has a rule's name for each time that it fired, and `near_misses` are those of the final graph."""

    fired: list[str] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)


def apply_rules(target: ir.Graph | ir.Model, rules: Iterable[Rule]) -> Outcome:
    """Rewrite a graph and the bodies inside it, in place. Nodes are tried in order, and at each the rules in order."""
    outcome = Outcome()
    for rewriter in _rewriters(target.graph if isinstance(target, ir.Model) else target, rules, outcome.fired):
        found = (NearMiss(rule.name, f"{m.node.op_type} {m.node.name!r}", m.reason()) for rule, m in rewriter.run())
        outcome.near_misses += dict.fromkeys(found)
    return outcome


def sweep(graph: ir.Graph, rules: Iterable[Rule], bodies: bool = True) -> list[str]:
    """The first sweep of `apply_rules`, for rules that leave nothing to a second one. Gives the names that fired."""
    fired: list[str] = []
    for rewriter in _rewriters(graph, rules, fired):
        if bodies or rewriter.graph is graph:
            rewriter.run(once=True)
    return fired


def _rewriters(graph: ir.Graph, rules: Iterable[Rule], fired: list[str]) -> Iterator[_Rewriter]:
    """One for each body and then one for the graph, unless no rule can start anywhere."""
    if (opset := graph.opset_imports.get("", OPSET)) < OPSET:
        raise ValueError(f"Rules are written for opset {OPSET}, and this graph has opset {opset}. Convert it first.")
    index: dict[tuple[str, str] | None, list[Rule]] = defaultdict(list)
    for rule in rules:
        for head in rule.start.heads:
            index[head].append(rule)
    graphs = _with_bodies(graph)
    if any((node.domain, node.op_type) in index for each in graphs for node in each):
        names = _unused_names(graphs)
        for each in reversed(graphs):
            yield _Rewriter(each, index, names, graph.opset_imports, fired)


def _with_bodies(graph: ir.Graph) -> list[ir.Graph]:
    return [graph, *(inner for node in graph for body in subgraphs_of(node) for inner in _with_bodies(body))]


def _unused_names(graphs: list[ir.Graph]) -> Iterator[str]:
    taken = {value.name for graph in graphs for node in graph for value in node.outputs}
    taken.update(value.name for graph in graphs for value in (*graph.inputs, *graph.initializers.values()))
    return (name for number in itertools.count() if (name := f"r{number}") not in taken)


class _Rewriter:
    """Keeps its own use counts and removes nodes in one batch: onnx_ir's ways take time in the graph's size."""

    def __init__(
        self,
        graph: ir.Graph,
        rules: dict[tuple[str, str] | None, list[Rule]],
        names: Iterator[str],
        opsets: dict[str, int],
        fired: list[str],
    ) -> None:
        nodes = sort_nodes(graph)
        self.graph, self.rules, self.names, self.opsets, self.fired = graph, rules, names, opsets, fired
        self.level = {node: position for position, node in enumerate(nodes)}  # live nodes; no user is below a producer
        self.owner = {inner: node for node in nodes for body in subgraphs_of(node) for inner in body.all_nodes()}
        self.uses = Counter([value for node in nodes for value in values_read(node)])
        self.uses.update(graph.outputs)
        self.output_slots: dict[ir.Value, list[int]] = defaultdict(list)
        for slot, value in enumerate(graph.outputs):
            self.output_slots[value].append(slot)
        self.sizes = size_sources([*graph.inputs, *(value for node in nodes for value in node.outputs)])
        self.ancestry: dict[ir.Node, tuple[str, ...]] = {}  # the rules that led to a new node
        self.blocked: dict[tuple[ir.Value, int], list[ir.Node]] = defaultdict(list)  # retried at that use count
        self.pending: list[ir.Node] = []
        self.firings_left = MAX_GENERATIONS * (len(self.level) + 10)

    def run(self, once: bool = False) -> list[tuple[Rule, Miss]]:
        """The worklist does nearly all in one sweep. The last, idle sweep proves it and finds the near misses."""
        start = len(self.fired)
        try:
            while True:
                count = len(self.fired)
                misses: list[tuple[Rule, Miss]] = []
                self.pending = list(reversed(self.graph))
                while self.pending:
                    if (node := self.pending.pop()) in self.level and (node.domain, node.op_type) in self.rules:
                        self.visit(node, misses)
                if once or len(self.fired) == count:
                    return misses
        finally:
            if len(self.fired) > start:
                self.graph.remove([node for node in self.graph if node not in self.level])
                sort_nodes(self.graph)

    def visit(self, root: ir.Node, misses: list[tuple[Rule, Miss]]) -> None:
        near = []
        for rule in self.rules[root.domain, root.op_type]:
            matcher = Matcher(rule, root)
            for match in matcher.matches():
                new = Replacement(rule, match.names, self.sizes)
                try:
                    if rule.anchor:
                        self.check_place(rule, match, root)
                    consumed = self.consumed_nodes(rule, match, root)
                    new.build()
                    self.check_progress(new, root)
                except Refusal as refusal:
                    new.discard()
                    matcher.miss(match, root, refusal.__str__, stage=len(rule.conditions) + 3)
                except RuleError:
                    new.discard()
                    raise
                else:
                    self.commit(rule, root, consumed, new)
                    return
            if miss := matcher.near_miss():
                near.append((rule, miss))
        # Beside a rule whose whole pattern is here, those that fit only in part would be noise.
        misses += [(rule, miss) for rule, miss in near if miss.progress[0]] or near

    def check_place(self, rule: Rule, match: Match, anchor: ir.Node) -> None:
        """The replacement takes the anchor's place, and no other node may have to move for that."""
        place = self.level[anchor]
        for name in rule.inputs:
            if isinstance(value := match.names.get(name), ir.Value) and self.level_of(value) >= place:
                raise Refusal(f"`{name}` is not computed before the {anchor.op_type}")
        for name in rule.replaced:
            users = match.names[name].consumers() if name in match.names else ()
            if any(
                self.level.get(self.owner.get(user, user), place) < place for user in users if user not in match.nodes
            ):
                raise Refusal(f"`{name}` is read before the {anchor.op_type}")

    def consumed_nodes(self, rule: Rule, match: Match, root: ir.Node) -> list[ir.Node]:
        """The matched nodes that the replacement makes needless. Nothing else may depend on them."""
        replaced = [match.names[name] for name in rule.replaced if name in match.names]
        for value in replaced:
            if value.producer() not in match.nodes:
                raise Refusal(f"{value.name!r} would be replaced, but its node is not in the match")
        kept: set[ir.Node] = set()
        pending = [match.names[name] for name in rule.shared if name in match.names]
        while pending:
            node = pending.pop().producer()
            if node in match.nodes and node not in kept and not any(value in replaced for value in node.outputs):
                if effect_of(node):
                    raise Refusal(f"the {node.op_type} has an effect, so it cannot be shared")
                kept.add(node)
                pending += values_read(node)
        consumed = [node for node in match.nodes if node not in kept]
        inside = Counter(value for node in match.nodes for value in values_read(node))
        inputs = [match.names.get(name) for name in rule.inputs]
        for value in (value for node in consumed for value in node.outputs if value not in replaced):
            if self.uses[value] > inside[value]:
                self.blocked[value, inside[value]].append(root)
                how = "a graph output" if value in self.output_slots else "also used outside the match"
                raise Refusal(f"{value.name!r}, from {value.producer().op_type}, is {how}")  # type: ignore[union-attr]
            if any(value is given for given in inputs):
                raise Refusal(f"{value.name!r} is both inside the match and an input of it")
        return consumed

    def check_progress(self, new: Replacement, root: ir.Node) -> None:
        """Refuse a replacement that depends on what it replaces, or that changes nothing."""
        if not new.results:
            raise Refusal("the alternative that matched has no value to replace")
        result = root.outputs[0]
        if root.op_type == "Identity" and result in self.output_slots and new.results.get(result) is root.inputs[0]:
            raise Refusal("a graph output needs this node for its name")
        lowest = min(self.level[node] for value in new.results if (node := value.producer()))
        pending = [*new.results.values(), *(value for node in new.nodes for value in values_read(node))]
        seen = set()
        while pending:
            value = pending.pop()
            if value in new.results:
                raise Refusal(f"the replacement would depend on {value.name!r}, which it replaces")
            if (node := value.producer()) and node not in seen and self.level.get(node, -1) >= lowest:
                seen.add(node)
                pending += values_read(node)

    def commit(self, rule: Rule, root: ir.Node, consumed: list[ir.Node], new: Replacement) -> None:
        ancestry = (*min((self.ancestry.get(node, ()) for node in consumed), key=len), rule.name)
        self.firings_left -= 1
        if len(ancestry) > MAX_GENERATIONS or self.firings_left < 0:
            new.discard()
            culprits = ", ".join(sorted(set(ancestry[len(ancestry) // 2 :])))
            raise RuleError(f"These rules undo each other, or rewrite their own result without end: {culprits}.")
        heirs = self.pass_on_names(new)
        self.label(rule, root, consumed, new, heirs)
        producers = [root] if rule.anchor else [node for old in new.results if (node := old.producer())]
        first = min(producers, key=self.level.__getitem__)
        self.graph.insert_before(first, new.nodes)
        for node in new.nodes:
            self.ancestry[node] = ancestry
            self.level[node] = max([self.level[first], *map(self.level_of, values_read(node))])
            self.uses.update(values_read(node))
            self.opsets.setdefault(node.domain, 1 if node.domain else OPSET)
        for old, value in new.results.items():
            self.redirect(old, value)
        self.pending += reversed(new.nodes)
        self.drop_unused([*reversed(new.nodes), *consumed], set(consumed))
        for constant in new.constants:
            if self.uses[constant]:
                self.graph.register_initializer(constant)
        self.fired.append(rule.name)

    def pass_on_names(self, new: Replacement) -> dict[ir.Value, ir.Value]:
        """Which matched value each new value inherits from. A graph output needs a new value, to keep its name."""
        heirs: dict[ir.Value, ir.Value] = {}
        for old, value in sorted(new.results.items(), key=lambda pair: pair[0] not in self.output_slots):
            if value.producer() not in new.nodes or value in heirs:
                if old not in self.output_slots:
                    continue
                value = new.stand_in(old, new.add(("", "Identity"), [value])[0])
            heirs[value] = old
        return heirs

    def label(
        self, rule: Rule, root: ir.Node, consumed: list[ir.Node], new: Replacement, heirs: dict[ir.Value, ir.Value]
    ) -> None:
        # Unless a new node is known to have the effect of the old ones, any that is not standard may.
        effect = None if any(map(effect_of, new.nodes)) else next(filter(None, map(effect_of, consumed)), None)
        for node in new.nodes:
            known = facts(node)
            known.copy_from(root)
            known.rule, known.effect = rule.name, effect if node.domain else None
        device = facts(root.outputs[0]).device
        for value in (*new.constants, *(value for node in new.nodes for value in node.outputs)):
            old = heirs.get(value)
            value.name = old.name if old is not None and old.name else next(self.names)
            if device and value.producer():  # constants belong to no device
                facts(value).device = HOST if value in new.sizes else device
            if old is not None:
                facts(value).copy_from(old)

    def level_of(self, value: ir.Value) -> int:
        return self.level.get(value.producer(), -1)  # type: ignore[arg-type]

    def redirect(self, old: ir.Value, value: ir.Value) -> None:
        for slot in self.output_slots.pop(old, ()):
            self.graph.outputs[slot] = value
            self.output_slots[value].append(slot)
        level, users = self.level_of(value), list(old.consumers())
        old.replace_all_uses_with(value)
        self.uses[value] += self.uses.pop(old, 0)
        while users:
            user = users.pop()
            user = self.owner.get(user, user)
            if self.level.get(user, level) < level:
                self.level[user] = level
                users += (later for output in user.outputs for later in output.consumers())

    def drop_unused(self, pending: list[ir.Node], consumed: set[ir.Node]) -> None:
        while pending:
            node = pending.pop()
            if node not in self.level or any(self.uses[value] for value in node.outputs):
                continue
            if node not in consumed and effect_of(node):
                continue
            del self.level[node]
            for size, (value, _) in size_sources(node.outputs if self.sizes else ()).items():
                if size in self.sizes and self.sizes[size][0] is value:
                    del self.sizes[size]
            for value in values_read(node):
                self.uses[value] -= 1
                self.pending += self.blocked.pop((value, self.uses[value]), ())
                if producer := value.producer():
                    pending.append(producer)
                elif value.graph is self.graph and not value.is_graph_input() and not self.uses[value]:
                    del self.graph.initializers[value.name or ""]
            disconnect(node)
