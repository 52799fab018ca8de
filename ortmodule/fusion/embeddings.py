"""For a table that is used twice, rows are added to the first gradient in place, not to a table of zeros."""

import onnx_ir as ir
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import inputs_of, operator_of
from ortmodule.operators.indexing import add_rows
from ortmodule.operators.table import bind, kernel

_GATHER_GRAD = "ortmodule::GatherGrad"


def is_added_to_rows(value: ir.Value) -> bool:
    """Whether nothing happens to `value` but that the gradient of a look-up is added to it."""
    if not _is_read_once(value) or operator_of(total := value.consumers()[0]) != "Sum" or len(total.inputs) != 2:
        return False
    (other,) = (term for term in inputs_of(total) if term is not value)
    return operator_of(other.producer()) == _GATHER_GRAD and _is_read_once(other) and other.shape == value.shape


def accumulate_embedding_gradients(graph: ir.Graph) -> None:
    for node in graph:
        if operator_of(node) != "Sum":
            continue
        for table, other in zip(inputs_of(node), inputs_of(node)[::-1]):
            if is_added_to_rows(table) and _may_be_written(table) and (look_up := other.producer()):
                dy, index, _ = look_up.inputs
                axis = look_up.attributes.get_int("axis", 0)
                total = Builder(graph, before=node).op("ortmodule::GatherGradInto", table, dy, index, axis=axis)
                node.outputs[0].replace_all_uses_with(total, replace_graph_outputs=True)
                graph.remove(node, safe=True)
                break


def _is_read_once(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def _may_be_written(value: ir.Value) -> bool:
    while (node := value.producer()) and operator_of(node) == "Transpose" and _is_read_once(inputs_of(node)[0]):
        value = inputs_of(node)[0]
    return bool(value.meta.get("donated")) if node is None else not bind(node, fast=True).is_view


@kernel("ortmodule::GatherGradInto")
def gather_grad_into(table: Tensor, dy: Tensor, index: Tensor, *, axis: int) -> Tensor:
    """Nothing else reads `table`, so the result is as good as new memory."""
    return add_rows(table, dy, index, axis)
