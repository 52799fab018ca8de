"""Markers steer gradients. Where nothing is differentiated any more, they only stand between other nodes."""

import onnx_ir as ir

from graph_transformers import builtin_rules
from graph_transformers.rewriter import sweep
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import operator_of


def drop_markers(graph: ir.Graph) -> None:
    for node in graph:
        if operator_of(node) == "ortmodule::CustomGradient":  # a pattern cannot name any number of outputs
            for output, source in zip(node.outputs, node.inputs):
                same = Builder(graph, before=node).Identity(source, like=output)
                output.replace_all_uses_with(same, replace_graph_outputs=True)
    sweep(graph, [rule for rule in builtin_rules("definitions") if rule.name == "define_marker"])
