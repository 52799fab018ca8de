"""The spellings of a cross entropy in a forward graph, and the mask that its rows may meet afterwards."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from graph_transformers.inference import constant_of
from ortmodule.compiler.fusion.roles import reduced_axes
from ortmodule.graph.values import (
    DOUBLE,
    FLOAT,
    INT64,
    attributes_of,
    inputs_of,
    is_private,
    operator_of,
    rank_of,
    shape_of,
    source_of,
)
from ortmodule.operators.aten import aten_name

_EVERY_ROW = {"reduction": "none", "ignore_index": -(2**63)}  # a gather ignores no label
_RESPELLINGS = ("Reshape", "Identity", "Cast")


@dataclass
class Loss:
    nodes: list[ir.Node]  # the first gives the result
    scores: ir.Value
    axis: int  # of the classes, in `scores`
    labels: ir.Value
    options: dict[str, Any] = field(default_factory=_EVERY_ROW.copy)
    class_weights: ir.Value | None = None
    reads_log_softmax: bool = False  # the scores must then come from one
    is_negated: bool = False  # the result is the labels' log-probability
    is_soft: bool = False  # the labels are a probability for each class


def read_loss(node: ir.Node, trained: Container[ir.Value]) -> Loss | None:
    loss = _cross_entropy(node) or _gathered(node) or _difference(node) or _divergence(node, trained)
    if loss is None or any(value.uses() for value in node.outputs[1:]):
        return None
    if not loss.is_soft:
        return loss if loss.labels.dtype == INT64 else None
    fits = loss.labels.dtype == FLOAT and shape_of(loss.labels) == shape_of(loss.scores)
    return loss if fits and loss.scores in trained and loss.labels not in trained else None


def _cross_entropy(node: ir.Node) -> Loss | None:
    attributes, (scores, labels, weights, *rest) = attributes_of(node), [*node.inputs, None, None, None]
    if operator_of(node) == "SoftmaxCrossEntropyLoss":
        options = {"reduction": "mean", "ignore_index": -100} | attributes
    elif aten_name(node) in ("cross_entropy_loss", "nll_loss_forward"):
        reduction, ignored = map(constant_of, rest[:2])
        smoothing = constant_of(rest[2]) if rest[2] else 0
        if reduction is None or ignored is None or smoothing is None or not 0 <= smoothing <= 1:
            return None
        name = ["none", "mean", "sum"][int(reduction)]
        options = {"reduction": name, "ignore_index": int(ignored), "smoothing": float(smoothing)}
    else:
        return None
    if scores and labels and rank_of(labels) == rank_of(scores) == 2 and not (weights or options.get("smoothing")):
        return Loss([node], scores, 1, labels, _EVERY_ROW | {"reduction": options["reduction"]}, is_soft=True)
    if scores is None or labels is None or not 0 < rank_of(labels) == rank_of(scores) - 1:
        return None
    return Loss([node], scores, 1, labels, options, weights, reads_log_softmax=aten_name(node) == "nll_loss_forward")


def _gathered(node: ir.Node) -> Loss | None:
    """`scores.gather(axis, labels)`, where the scores are log-probabilities. It may read only their first rows."""
    if operator_of(node) != "GatherElements":
        return None
    scores, labels = inputs_of(node)
    axis = node.attributes.get_int("axis", 0) % rank_of(scores)
    loss = Loss([node], scores, axis, labels, reads_log_softmax=True, is_negated=True)
    return loss if shape_of(labels)[axis] == 1 else None


def _difference(node: ir.Node) -> Loss | None:
    """`scores.logsumexp(axis) - scores.gather(axis, labels)`, either way round."""
    if operator_of(node) != "Sub" or len({shape_of(value) for value in inputs_of(node)}) > 1:
        return None
    sides = [_way_up(value) for value in inputs_of(node)]
    if not all(sides):
        return None
    is_negated = operator_of(sides[0][-1]) == "GatherElements"
    (*_, total), (*_, gather) = sides[::-1] if is_negated else sides
    if aten_name(total) != "logsumexp" or (picked := _gathered(gather)) is None:
        return None
    scores, axes = inputs_of(total)[0], constant_of(total.inputs[1])
    cast = scores.producer()
    is_same = picked.scores is scores or (cast is not None and cast.op_type == "Cast" and picked.scores in cast.inputs)
    if not is_same or axes is None or (axes % rank_of(scores)).tolist() != [picked.axis]:
        return None
    return Loss([node, *sides[0], *sides[1]], scores, picked.axis, picked.labels, is_negated=is_negated)


def _divergence(node: ir.Node, trained: Container[ir.Value]) -> Loss | None:
    """The sum of `p * log_q`, `-(p * log_q)`, `p * (log_p - log_q)` or `p_log_p - p * log_q`, by rows or in all."""
    if operator_of(node) != "ReduceSum" or (rank := rank_of(terms := inputs_of(node)[0])) < 2:
        return None
    if (axes := reduced_axes(node)) not in ([rank - 1], list(range(rank))):
        return None
    nodes = [node]

    def operands(value: ir.Value, operator: str) -> list[ir.Value]:
        if (maker := value.producer()) is None or operator_of(maker) != operator or not is_private(value):
            return []
        nodes.append(maker)
        return inputs_of(maker)

    *p_log_p, product = operands(terms, "Sub") or operands(terms, "Neg") or [terms]
    if not (factors := operands(product, "Mul")):
        return None
    p, scores = sorted(factors, key=lambda factor: factor in trained)
    *log_p, scores = (product is terms and operands(scores, "Sub")) or [scores]
    if log_p and log_p[0] is not source_of(p, "Exp"):
        return None
    if p_log_p and not ((xlogy := p_log_p[0].producer()) and aten_name(xlogy) == "xlogy" and set(xlogy.inputs) == {p}):
        return None
    options = _EVERY_ROW | {"reduction": "none" if len(axes) == 1 else "sum", "less_entropy": len(p_log_p + log_p)}
    is_negated = product is terms and not log_p
    return Loss(nodes, scores, rank - 1, p, options, reads_log_softmax=True, is_negated=is_negated, is_soft=True)


def _way_up(value: ir.Value) -> list[ir.Node]:
    """Past reshapes and casts to the node that computes `value`. Empty if anything else reads along the way."""
    node = value.producer()
    if node is None or not is_private(value) or value.dtype == DOUBLE:
        return []
    if operator_of(node) not in _RESPELLINGS:
        return [node]
    return [node, *rest] if (rest := _way_up(inputs_of(node)[0])) else []


@dataclass
class Mask:
    """`reader` has no use for those rows of a loss where `value` equals `unread`."""

    reader: ir.Node
    way: list[ir.Node]  # from the loss to `reader`
    value: ir.Value
    unread: int


def find_mask(losses: ir.Value, trained: Container[ir.Value]) -> Mask | None:
    way: list[ir.Node] = []
    while is_private(losses):
        ((node, position),) = losses.uses()
        operator, inputs = operator_of(node), inputs_of(node)
        if operator in ("Mul", "Where") and shape_of(node.outputs[0]) != shape_of(losses):
            return None
        if operator == "Where" and position:
            return Mask(node, way, inputs[0], unread=position - 1)
        if operator == "Mul" and constant_of(factor := inputs[1 - position], 1) is None:
            # The gradient of a factor is the loss itself, zero or not.
            return None if factor in trained or not rank_of(factor) else Mask(node, way, factor, unread=0)
        if operator not in (*_RESPELLINGS, "Neg", "Mul"):
            return None
        way.append(node)
        losses = node.outputs[0]
    return None
