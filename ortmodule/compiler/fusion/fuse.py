"""Replaces the clusters of one range by `FusedGroup` nodes."""

import onnx_ir as ir

from graph_transformers.passes import disconnect, remove_dead_nodes
from ortmodule.compiler.driver import rules
from ortmodule.compiler.fusion.clusters import Cluster, find_clusters
from ortmodule.compiler.fusion.groups import fused_nodes
from ortmodule.compiler.fusion.roles import DECOMPOSITIONS, generates_kernels, skip_expands
from ortmodule.graph.cleanup import clean_up
from ortmodule.settings import Settings

_PREPARE = rules(DECOMPOSITIONS, "fusion/rules/pixels.toml", "fusion/rules/sums.toml", "fusion/rules/columns.toml")


def fuse(graph: ir.Graph, settings: Settings) -> None:
    if not generates_kernels(settings):
        return
    _PREPARE(graph, settings)
    skip_expands(graph)
    clean_up(graph)

    original = list(graph)
    items = find_clusters(original)
    needed = {*graph.outputs, *(value for item in items for value in item.inputs if value is not None)}
    replaced: dict[ir.Value, ir.Value] = {}
    order: dict[ir.Node, None] = {}  # a node that several clusters repeat runs once if they stay unfused
    for item in items:
        nodes = (fused_nodes(graph, item, needed, replaced) or item.nodes) if isinstance(item, Cluster) else [item]
        order.update(dict.fromkeys(nodes))
    for node in original:
        if node not in order:
            disconnect(node)
    graph.remove(original)
    graph.extend(order)
    for old, new in replaced.items():
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    remove_dead_nodes(graph)
