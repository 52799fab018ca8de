"""Finds the products of backward whose gradient may have rows of zeros. It is a guess: only speed depends on it."""

import enum

import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.graph.values import YIELD, inputs_of, operator_of, rank_of, shape_of
from ortmodule.operators.grouped import GROUPED_OUTER, GROUPED_PRODUCT
from ortmodule.operators.table import traits_of
from ortmodule.settings import Settings


class Cause(enum.IntEnum):
    NONE = 0
    LABELS = 1  # rows that the loss leaves out
    PADDING = 2  # rows that the network itself leaves out: masked, sliced off or not gathered
    PACKED = 3  # none are left: they were found before forward


_SOURCES = {
    "ortmodule::SoftmaxCrossEntropyLossGrad": Cause.LABELS,
    "ortmodule::ProjectedCrossEntropyGrad": Cause.LABELS,
    "ortmodule::ATenGrad": Cause.LABELS,
    "ortmodule::Propagate": Cause.LABELS,
    "ortmodule::SliceGrad": Cause.PADDING,
    "ortmodule::GatherGrad": Cause.PADDING,
    "ScatterElements": Cause.PADDING,
    "Pad": Cause.PADDING,
}


def mark_zero_rows(graph: ir.Graph, settings: Settings) -> None:
    if not settings.enable_compute_optimizer:
        return
    allowed = {
        Cause.LABELS: settings.enable_label_sparse_optimizer,
        Cause.PADDING: settings.enable_embedding_sparse_optimizer,
    }
    causes: dict[ir.Value, Cause] = {}  # of every gradient
    for node in graph:
        if operator_of(node) == YIELD:  # the caller's own loss may leave out rows of an output
            causes = {value: Cause.LABELS if rank_of(value) > 1 else Cause.NONE for value in node.outputs}
        elif gradients := [value for value in inputs_of(node) if value in causes]:
            cause = max(map(causes.__getitem__, gradients))
            if operator_of(node) in ("MatMul", GROUPED_PRODUCT, GROUPED_OUTER) and allowed.get(cause):
                facts(node).zero_rows = node.inputs.index(gradients[0])
            causes.update(dict.fromkeys(node.outputs, max(cause, _cause_in(node, gradients, cause))))


def _cause_in(node: ir.Node, gradients: list[ir.Value], inherited: Cause) -> Cause:
    operator = operator_of(node)
    if operator == "ortmodule::AttentionGrad" and any(node.inputs[9:10]):  # the table of its queries' spans
        return Cause.PACKED
    if operator == "ortmodule::AttentionGrad" or (operator == "MatMul" and rank_of(inputs_of(node)[1]) > 2):
        return Cause.PADDING if inherited else Cause.NONE  # rows are mixed, and only those that nobody sees stay zero
    if operator in ("Mul", "Where"):
        shape = shape_of(node.outputs[0])
        if any(value not in gradients and _may_mask_rows(value, shape) for value in inputs_of(node)):
            return Cause.PADDING
    return _SOURCES.get(operator, Cause.NONE)


def _may_mask_rows(value: ir.Value, shape: tuple[object, ...]) -> bool:
    """Whether it is given or made from booleans, and has one number for each row or belongs to a row's loss."""
    varies_by_row = rank_of(value) == len(shape) > 0 and (len(shape) < 3 or shape_of(value)[-1] == 1)
    while (node := value.producer()) is not None and (node.op_type == "Cast" or traits_of(node).view):
        varies_by_row = varies_by_row or (node.op_type == "Expand" and shape_of(inputs_of(node)[0])[-1:] == (1,))
        value = inputs_of(node)[0]
    return varies_by_row and rank_of(value) > 0 and (value.is_graph_input() or value.dtype == ir.DataType.BOOL)
