"""For a table that is used twice, rows are added to the first gradient in place, not to a table of zeros."""

import onnx_ir as ir

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import inputs_of, is_private, operator_of
from ortmodule.operators.indexing import ADD_ROWS
from ortmodule.settings import Settings


def accumulate_embedding_gradients(graph: ir.Graph, _: Settings) -> None:
    """In a training graph, `Sum(table, GatherGrad(dy, index))` becomes `AddRows(table, dy, index)`."""
    for node in graph:
        if operator_of(node) != "Sum" or len(node.inputs) != 2:
            continue
        for table, rows in (inputs_of(node), inputs_of(node)[::-1]):
            look_up = rows.producer()
            if look_up and operator_of(look_up) == "ortmodule::GatherGrad" and is_private(rows):
                g, axis = Builder(graph, before=node), look_up.attributes.get_int("axis", 0)
                g.facts.copy_from(look_up)
                total, old = g.op(ADD_ROWS, table, *look_up.inputs[:2], axis=axis), node.outputs[0]
                old.replace_all_uses_with(total, replace_graph_outputs=True)
                graph.remove([node, look_up], safe=True)
                total.name = old.name
                break
