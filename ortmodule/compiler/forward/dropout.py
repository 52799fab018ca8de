"""A dropout becomes a pure function of a seed, so that it can be fused and computed again."""

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.rewriter import sweep
from ortmodule.compiler.driver import rules_in
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import device_of, operator_of, set_inputs, shape_of
from ortmodule.operators.random import KEEP_MASK, new_seed
from ortmodule.settings import Settings


def seed_dropouts(graph: ir.Graph, _: Settings) -> None:
    """A rule cannot give the mask its operands: they live on the host, and share the graph's own nodes for sizes."""
    for node in graph if sweep(graph, rules_in("forward/dropout.toml"), bodies=False) else ():
        if operator_of(node) == KEEP_MASK and not node.inputs:
            g, mask = Builder.beside(node), node.outputs[0]
            facts(node).effect = None  # the seed has it now
            set_inputs(node, [new_seed(g, device_of(mask)), g.sizes(shape_of(mask))])
