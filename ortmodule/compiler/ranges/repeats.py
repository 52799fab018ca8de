"""Lowers each kind of layer once, for all the ranges of a graph.

A range is cut before each attention and each of their gradients. No kernel reaches across one, as some do across the
border of a block. A piece that is like an earlier one gets copies of the nodes that the passes made of that.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Sequence

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.inference import array_key, attributes_key
from graph_transformers.passes import disconnect, is_used
from ortmodule.graph.builder import Builder
from ortmodule.graph.copying import copy_nodes, extract
from ortmodule.graph.values import inputs_of, operator_of, shape_of
from ortmodule.operators.attention import ATTENTION

LEAST_REPEATS = 5  # of one attention. With fewer, cutting and copying take as long as they save.
_NUMBERED = ("recompute", "activation", "gradient_of")  # facts that differ between layers, and that no kernel reads


class Repeats:
    def __init__(self, whole: ir.Graph) -> None:
        attentions = (node for node in whole if operator_of(node) == ATTENTION)
        kinds = collections.Counter(tuple(map(shape_of, inputs_of(node)[:3])) for node in attentions)
        self._is_deep = max(kinds.values(), default=0) >= LEAST_REPEATS
        self._made: dict[Hashable, ir.Graph] = {}

    def apply(self, graph: ir.Graph, passes: Callable[[ir.Graph], object]) -> None:
        """`passes` edit a graph in place, and keep its inputs and outputs."""
        if not self._is_deep:
            passes(graph)
            return
        g, nodes, copies = Builder(graph), list(graph), dict[ir.Value, ir.Value]()
        cuts = [index for index, node in enumerate(nodes) if index and operator_of(node).startswith(ATTENTION)]
        for start, end in itertools.pairwise([0, *cuts, len(nodes)]):
            inputs, outputs, key = _describe(nodes[start:end])
            if (made := self._made.get(key)) is None:
                made = extract("piece", nodes[start:end], inputs, outputs)
                facts(made).copy_from(graph)
                passes(made)
                self._made[key] = made
            own = {formal: copies.get(x, x) for formal, x in zip(made.inputs, inputs, strict=True)}
            copy_nodes(g, made, own, keep_names=False)
            copies |= {y: own[formal] for formal, y in zip(made.outputs, outputs, strict=True)}
        graph.outputs[:] = [copies.get(y, y) for y in graph.outputs]
        for node in nodes:
            disconnect(node)
        graph.remove(nodes)
        for name in [name for name, value in graph.initializers.items() if not is_used(value)]:
            del graph.initializers[name]
        for old, new in copies.items():
            new.name, facts(new).gradient_of = old.name, facts(old).gradient_of


def _describe(nodes: Sequence[ir.Node]) -> tuple[list[ir.Value], list[ir.Value], Hashable]:
    """What a piece reads, what others read of it, and a key that is equal for pieces that do the same."""
    inside, numbers = set(nodes), dict[ir.Value | None, Hashable]({None: None})
    inputs, outputs, lines = list[ir.Value](), list[ir.Value](), list[Hashable]()
    for node in nodes:
        for x in inputs_of(node):
            if x not in numbers and x.const_value is not None:
                numbers[x] = array_key(x.const_value.numpy())
            elif x not in numbers:
                numbers[x] = len(numbers), _kind_of(x)
                inputs.append(x)
        lines.append((node.domain, node.op_type, attributes_key(node), _facts_of(node), *map(numbers.get, node.inputs)))
        for y in node.outputs:
            numbers[y] = len(numbers)
            leaves = y.is_graph_output() or not all(use.node in inside for use in y.uses())
            outputs += [y] * leaves
            lines.append((_kind_of(y), leaves))
    return inputs, outputs, tuple(lines)


def _kind_of(value: ir.Value) -> Hashable:
    return value.dtype, None if value.shape is None else value.shape.dims, _facts_of(value)


def _facts_of(of: ir.Value | ir.Node) -> Hashable:
    return frozenset(item for item in of.metadata_props.items() if item[0] not in _NUMBERED)
