"""The caller may change a parameter, an input or a result between forward and backward, unless eager's backward reads
it. Where ours does and eager's does not, forward takes a copy.

A version check would not do: fused optimizers, `.data` and saved-tensor hooks all pass it by.
"""

from collections.abc import Collection

import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.copying import copy_nodes
from ortmodule.graph.sizes import estimated_size
from ortmodule.graph.values import HOST, device_of, shape_of, split_at_yield
from ortmodule.operators.memory import owner_of, way_to_owner


def take_snapshots(graph: ir.Graph, repeated: Collection[ir.Node]) -> None:
    """`repeated` are the nodes of forward that backward runs again. They must see what forward saw, so they also get a
    copy of an input that eager does save, if it is a vector such as a norm's weight.
    """
    nodes, pause, backward = split_at_yield(graph)
    forward = {*graph.inputs, *(value for node in nodes for value in node.outputs)}
    results = (value for value in graph.outputs if facts(value).changeable and not owner_of(value).is_graph_input())
    owners = {*(value for value in graph.inputs if facts(value).changeable), *map(owner_of, results)}
    g = Builder(graph, before=pause)
    copies: dict[ir.Value, ir.Value] = {}
    for node in backward:
        for index, value in enumerate(node.inputs):
            if value is None or value not in forward or device_of(value) == HOST:
                continue
            owner = owner_of(value)
            if owner in owners or (node in repeated and _is_given_vector(owner)):
                node.replace_input_with(index, _snapshot(g, value, copies))


def _snapshot(g: Builder, value: ir.Value, copies: dict[ir.Value, ir.Value]) -> ir.Value:
    """The copy is of the smallest view on the way: after a slice, and before an expansion."""
    way = way_to_owner(value)[::-1]
    smallest = min(way, key=_size)
    if smallest not in copies:
        copies[smallest] = g.op("ortmodule::Copy", smallest, like=smallest)
    views = [view.producer() for view in way[way.index(smallest) :] if view not in copies]
    copy_nodes(g, filter(None, views), copies, keep_names=False)
    return copies[value]


def _is_given_vector(value: ir.Value) -> bool:
    return value.is_graph_input() and sum(dim != 1 for dim in shape_of(value)) <= 1


def _size(value: ir.Value) -> int:
    return estimated_size(shape_of(value))
