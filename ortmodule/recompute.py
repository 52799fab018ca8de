"""Chooses what forward saves: backward computes checkpointed regions again instead of keeping their values."""

import onnx_ir as ir

from graph_transformers.passes import has_effect, remove_dead_nodes
from ortmodule.executor.plan import YIELD
from ortmodule.graph.builder import Builder
from ortmodule.graph.copying import ancestors, copy_nodes
from ortmodule.graph.values import HOST, device_of, inputs_of, operator_of


def choose_saved_values(graph: ir.Graph) -> None:
    nodes = list(graph)
    pause = next(index for index, node in enumerate(nodes) if operator_of(node) == YIELD)
    position = {node: index for index, node in enumerate(nodes[:pause])}
    forward = [*graph.inputs, *(value for node in position for value in node.outputs)]
    kept = {value for value in forward if not _is_recomputed(value, position)}
    copies: dict[ir.Value, ir.Value] = {}
    for node in nodes[pause + 1 :]:
        wanted = [v for v in inputs_of(node) if v.producer() in position and v not in kept]
        missing = ancestors(wanted, stop_at=kept)
        copy_nodes(Builder(graph, before=node), sorted(missing, key=position.__getitem__), copies, keep_names=False)
        kept.update(value for source in missing for value in source.outputs)
        for index, value in enumerate(node.inputs):
            if value in copies:
                node.replace_input_with(index, copies[value])
    remove_dead_nodes(graph)


def _is_recomputed(value: ir.Value, forward: dict[ir.Node, int]) -> bool:
    """Inside a checkpointed region, and not one of the results that leave it."""
    node = value.producer()
    region = node.metadata_props.get("recompute") if node else None
    if node is None or region is None or has_effect(node) or any(device_of(v) == HOST for v in node.outputs):
        return False
    users = [user for user in value.consumers() if user in forward]
    return not value.is_graph_output() and all(user.metadata_props.get("recompute") == region for user in users)
