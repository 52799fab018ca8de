"""The clean-up between two stages."""

import onnx_ir as ir

from graph_transformers.passes import merge_common_subexpressions, remove_dead_nodes
from ortmodule.graph.values import inputs_of, operator_of


def clean_up(graph: ir.Graph) -> None:
    """Remove identities, repeats and dead nodes. An Identity that makes a result stays: hooks attach to it."""
    for node in graph:
        if operator_of(node) == "Identity" and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(inputs_of(node)[0])
    remove_dead_nodes(graph)
    merge_common_subexpressions(graph)
