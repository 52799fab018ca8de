"""Where gradients will flow in a forward graph."""

import collections
import functools
import operator

import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.graph.values import can_have_gradient
from ortmodule.operators.table import is_differentiable


def trained_values(graph: ir.Graph) -> set[ir.Value]:
    """Those that require a gradient."""
    found = {value for value in graph.inputs if facts(value).requires_grad}
    for node in graph:
        if not found.isdisjoint(node.inputs) and is_differentiable(node):
            found.update(filter(can_have_gradient, node.outputs))
    return found


def gradient_sources(graph: ir.Graph) -> dict[ir.Node | ir.Value, int]:
    """For each node and each input, a bit for each result whose gradient reaches it."""
    trained, found = trained_values(graph), dict[ir.Node | ir.Value, int]()
    bits = collections.defaultdict(int, {y: 1 << index for index, y in enumerate(graph.outputs) if y in trained})
    for node in reversed(graph):
        found[node] = functools.reduce(operator.or_, (bits[y] for y in node.outputs), 0)
        for x in trained.intersection(node.inputs):
            bits[x] |= found[node]
    return found | {x: bits[x] for x in graph.inputs}
