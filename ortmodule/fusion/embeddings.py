"""For a table that is used twice, rows are added to the first gradient in place, not to a table of zeros."""

import onnx_ir as ir
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import inputs_of, operator_of
from ortmodule.operators.indexing import add_rows
from ortmodule.operators.table import Call, Wants, bind, binder, kernel

ADD_ROWS = "ortmodule::AddRows"


def accumulate_embedding_gradients(graph: ir.Graph) -> None:
    """In a training graph, `Sum(table, GatherGrad(dy, index))` becomes `AddRows(table, dy, index)`."""
    for node in graph:
        if operator_of(node) != "Sum" or len(node.inputs) != 2:
            continue
        for table, rows in (inputs_of(node), inputs_of(node)[::-1]):
            look_up = rows.producer()
            if look_up and operator_of(look_up) == "ortmodule::GatherGrad" and _is_read_once(rows):
                g, axis = Builder(graph, before=node), look_up.attributes.get_int("axis", 0)
                g.metadata = look_up.metadata_props
                total, old = g.op(ADD_ROWS, table, *look_up.inputs[:2], axis=axis), node.outputs[0]
                old.replace_all_uses_with(total, replace_graph_outputs=True)
                graph.remove([node, look_up], safe=True)
                total.name = old.name
                break


def _is_read_once(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def _may_be_written(value: ir.Value) -> bool:
    while _is_read_once(value):
        node = value.producer()
        if node is None:
            return bool(value.meta.get("donated"))
        if operator_of(node) != "Transpose":
            return not bind(node, fast=True).is_view
        value = inputs_of(node)[0]
    return False


@kernel(ADD_ROWS)
def add_rows_to_copy(table: Tensor, dy: Tensor, index: Tensor, *, axis: int) -> Tensor:
    return add_rows(table.clone(), dy, index, axis)


@binder(ADD_ROWS, fast=True)
def _bind_in_place(node: ir.Node) -> Call:
    """If nothing else can see the table, the result is as good as new memory."""
    function = add_rows if _may_be_written(inputs_of(node)[0]) else add_rows_to_copy
    return Call(function, [Wants.TENSOR] * 3, {"axis": node.attributes["axis"].as_int()})
