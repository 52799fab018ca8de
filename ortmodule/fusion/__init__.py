"""Turns the elementwise work, casts and row reductions between matrix products into generated kernels."""

import onnx_ir as ir

from graph_transformers import apply_rules
from graph_transformers.passes import disconnect, remove_dead_nodes
from ortmodule.fusion.clusters import Cluster, find_clusters
from ortmodule.fusion.groups import fused_nodes
from ortmodule.fusion.roles import skip_expands
from ortmodule.fusion.rule_sets import rules
from ortmodule.graph.cleanup import clean_up


def prepare_for_fusion(graph: ir.Graph) -> list[str]:
    """Respell a forward graph so that it and its gradient fuse. Gives the name of a rule for each time it fired."""
    return apply_rules(graph, rules("forward")).fired


def fuse(graph: ir.Graph) -> None:
    """Replace the clusters of one range by `ortmodule::FusedGroup` nodes."""
    apply_rules(graph, [*rules("decompositions"), *rules("sums.toml"), *rules("columns.toml")])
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
