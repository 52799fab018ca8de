"""Whole-graph clean-ups that, unlike the stock ones, respect effects and keep optional outputs."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Container, Hashable

import onnx_ir as ir

from graph_transformers.facts import Effect, facts
from graph_transformers.inference import SMALL, array_key, attributes_key, constant_of, subgraphs_of

_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
EFFECTS = dict.fromkeys(_RANDOM, Effect.RANDOM)  # by operator; whoever defines more operators adds theirs


def operator_of(node: ir.Node | None) -> str:
    """`Mul` for a standard operator, `domain::Name` for any other, and nothing for no node."""
    if node is None:
        return ""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def effect_of(node: ir.Node) -> Effect | None:
    """Why running `node` twice, or not at all, could be noticed."""
    operator = operator_of(node)
    if effect := facts(node).effect or EFFECTS.get(operator):
        return effect
    if operator == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None:
        draws = all(known is None or bool(known) for known in map(constant_of, node.inputs[1:]))
        return Effect.RANDOM if draws else None
    if node.domain or not (bodies := subgraphs_of(node)):
        return None
    return next(filter(None, (effect_of(inner) for body in bodies for inner in body)), None)


def values_read(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and what its bodies read."""
    values = [value for value in node.inputs if value is not None]
    for body in subgraphs_of(node):
        for inner in body:
            values += values_read(inner)
    return values


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def disconnect(node: ir.Node) -> None:
    """Make `node` and its bodies stop counting as users of any value."""
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for body in subgraphs_of(node):
        for inner in body:
            disconnect(inner)


def remove_dead_nodes(graph: ir.Graph) -> None:
    """Drop the nodes and initializers that no output and no effect depends on. The nodes may be in any order."""
    pending = [node for node in graph if effect_of(node)] + [value.producer() for value in graph.outputs]
    live: set[ir.Node] = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in live and node.graph is graph:
            live.add(node)
            pending.extend(value.producer() for value in values_read(node))
    dead = [node for node in graph if node not in live]
    for node in dead:
        disconnect(node)
    graph.remove(dead)
    for node in graph:
        for body in subgraphs_of(node):
            remove_dead_nodes(body)
    for name, value in list(graph.initializers.items()):
        if not is_used(value) and not value.is_graph_input():
            del graph.initializers[name]


def merge_common_subexpressions(graph: ir.Graph, apart: Container[ir.Node] = ()) -> None:
    """In a sorted graph, compute equal things once. Graph outputs stay as they are, so two never become one.

    So do the nodes in `apart`.
    """
    constants: dict[Hashable, ir.Value] = {}
    for name, value in list(graph.initializers.items()):
        if (data := constant_of(value, SMALL)) is not None and not value.is_graph_output():
            first = constants.setdefault((array_key(data), facts(value).device), value)
            if first is not value:
                value.replace_all_uses_with(first)
                del graph.initializers[name]

    seen: dict[Hashable, ir.Node] = {}
    repeats = []
    for node in graph:
        if effect_of(node) or subgraphs_of(node) or node in apart:
            continue
        outputs = tuple((value.name == "", value.dtype, facts(value).device) for value in node.outputs)
        original = seen.setdefault((node.op_identifier(), tuple(node.inputs), attributes_key(node), outputs), node)
        if original is not node and not any(value.is_graph_output() for value in node.outputs):
            for value, same in zip(node.outputs, original.outputs):
                value.replace_all_uses_with(same)
            disconnect(node)
            repeats.append(node)
    graph.remove(repeats)


def sort_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Put producers before their users by delaying users, and no further than needed. A sorted graph is unchanged.

    Collectives keep their order.
    """
    nodes = list(graph)
    position = {node: index for index, node in enumerate(nodes)}
    edges = []
    for index, node in enumerate(nodes):
        for body in subgraphs_of(node):
            sort_nodes(body)
        edges += [(position[source], index) for value in values_read(node) if (source := value.producer()) in position]
    edges += itertools.pairwise(position[node] for node in nodes if facts(node).effect is Effect.COLLECTIVE)
    if all(producer < user for producer, user in edges):
        return nodes
    users: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    for producer, user in edges:
        users[producer].append(user)
        waiting[user] += 1
    ready = [index for index, count in enumerate(waiting) if count == 0]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for user in users[order[-1]]:
            waiting[user] -= 1
            if waiting[user] == 0:
                heapq.heappush(ready, user)
    if len(order) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting) if count)
        raise ValueError(f"The graph has a cycle at or before {stuck.op_type} node {stuck.name!r}.")
    graph.remove(nodes)
    graph.extend(nodes[index] for index in order)
    return list(graph)
