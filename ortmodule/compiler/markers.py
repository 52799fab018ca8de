"""Markers steer gradients. Where nothing is differentiated any more, they only stand between other nodes."""

import onnx_ir as ir

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import inputs_of
from ortmodule.operators.table import traits_of


def drop_markers(graph: ir.Graph) -> None:
    for node in graph:
        if (first := traits_of(node).marker) is not None:
            for output, source in zip(node.outputs, inputs_of(node)[first:]):
                same = Builder(graph, before=node).Identity(source, like=output)
                output.replace_all_uses_with(same, replace_graph_outputs=True)
