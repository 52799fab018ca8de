"""Lets a generated kernel write over the operands that nothing needs after it.

On the CPU that spares reading the lines of a new buffer in, which is a quarter of a large kernel's traffic.
"""

import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.graph.values import device_of, inputs_of, operator_of
from ortmodule.operators.fused import FUSED_GROUP
from ortmodule.settings import Settings

# Their results are new tensors, and they keep no reference to one, nor to an operand.
_FORGETFUL = {
    FUSED_GROUP,
    "Conv",
    "ConvTranspose",
    *(f"ortmodule::{name}" for name in ("ConvInputGrad", "ConvWeightGrad", "Unpool", "NormStatistics")),
}


def mark_spare_operands(graph: ir.Graph, _: Settings) -> None:
    last_reader = {value: node for node in graph for value in inputs_of(node)}
    for node in graph:
        if operator_of(node) == FUSED_GROUP and device_of(node.outputs[0]) == "cpu":
            spare = [i for i, value in enumerate(inputs_of(node)) if last_reader[value] is node and _is_unshared(value)]
            if spare:
                node.attributes.add(ir.AttrInt64s("spare", spare))


def _is_unshared(value: ir.Value) -> bool:
    nodes = [value.producer(), *value.consumers()]
    return not value.is_graph_output() and all(n and n.graph is value.graph and _is_forgetful(n) for n in nodes)


def _is_forgetful(node: ir.Node) -> bool:
    return operator_of(node) in _FORGETFUL and not facts(node).contested
