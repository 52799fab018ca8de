"""Lets a generated kernel write over the operands that nothing needs after it.

On the CPU that spares reading the lines of a new buffer in, which is a quarter of a large kernel's traffic.
"""

import collections

import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.graph.values import device_of, inputs_of, operator_of
from ortmodule.operators.fused import FUSED_GROUP
from ortmodule.operators.memory import behind_views
from ortmodule.operators.table import traits_of
from ortmodule.settings import Settings

# Their results are new tensors, and they keep no reference to one, nor to an operand.
_FORGETFUL = {
    FUSED_GROUP,
    "Conv",
    "ConvTranspose",
    *(f"ortmodule::{name}" for name in ("ConvInputGrad", "ConvWeightGrad", "Unpool", "NormStatistics")),
    *(f"ortmodule::{name}" for name in ("Product", "RowProduct", "NonzeroRows")),
}


def mark_spare_operands(graph: ir.Graph, _: Settings) -> None:
    readers = collections.defaultdict(list)  # in order, by the value that owns the memory
    for node in graph:
        if not traits_of(node).view and node.op_type != "Shape":
            for value in inputs_of(node):
                readers[behind_views(value)].append(node)
    results = set(map(behind_views, graph.outputs))

    def is_spare(value: ir.Value, node: ir.Node) -> bool:
        owner = behind_views(value)
        is_last = readers[owner][-1] is node and readers[owner].count(node) == 1  # not through a second view as well
        return is_last and owner not in results and all(map(_is_forgetful, [owner.producer(), *readers[owner]]))

    for node in graph:
        if operator_of(node) == FUSED_GROUP and device_of(node.outputs[0]) == "cpu":
            spare = [index for index, value in enumerate(inputs_of(node)) if is_spare(value, node)]
            if spare:
                node.attributes.add(ir.AttrInt64s("spare", spare))


def _is_forgetful(node: ir.Node | None) -> bool:
    return node is not None and operator_of(node) in _FORGETFUL and not facts(node).contested
