"""The clean-up between two stages."""

import onnx_ir as ir

from graph_transformers.passes import merge_common_subexpressions, remove_dead_nodes
from ortmodule.graph.values import HALVES, can_have_gradient, inputs_of, operator_of


def clean_up(graph: ir.Graph, before_gradients: bool = False) -> None:
    """Remove identities, repeats and dead nodes. An Identity that makes a result stays: hooks attach to it."""
    for node in graph:
        if operator_of(node) == "Identity" and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(inputs_of(node)[0])
    remove_dead_nodes(graph)
    # Eager adds the gradients of two 16-bit copies in the type of their source. Of one copy, they would add in 16 bits.
    merge_common_subexpressions(graph, apart=set(filter(_narrows, graph)) if before_gradients else ())


def _narrows(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.outputs[0].dtype in HALVES and can_have_gradient(inputs_of(node)[0])
