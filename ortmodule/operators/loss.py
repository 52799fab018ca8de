"""Losses."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import FLOATS, INT64, Type, attributes_of, inputs_of, rank_of, type_of
from ortmodule.operators.table import aten, gradient, kernel, translation

_REDUCTIONS = ["none", "mean", "sum"]  # in the order of ATen's numbers


@translation(aten.mse_loss.default)
def _mean_squared_error(g: Builder, out: Type, x: ir.Value, target: ir.Value, reduction: int) -> ir.Value | None:
    if out.dtype not in FLOATS:
        return None
    squares = g.Pow(g.Sub(g.widen(g.cast(x, out.dtype)), g.widen(g.cast(target, out.dtype))), 2)
    return g.reduce("ReduceMean" if reduction == 1 else "ReduceSum", squares, range(rank_of(squares) * bool(reduction)))


@translation(aten.cross_entropy_loss.default)
def _cross_entropy(g: Builder, out: Type, logits: ir.Value, labels: ir.Value, *options: Any) -> ir.Value | None:
    weights, reduction, ignored, smoothing = options
    if labels.dtype != INT64 or rank_of(logits) != 2 or smoothing or not isinstance(ignored, int):
        return None
    operands = [logits, labels, *([weights] if weights else [])]
    attributes = {"reduction": _REDUCTIONS[reduction], "ignore_index": ignored}
    return g.node("SoftmaxCrossEntropyLoss", operands, [out, type_of(logits)], **attributes).outputs[0]


@kernel("SoftmaxCrossEntropyLoss")
def cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor | None = None, *, reduction: str = "mean", ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    log_probabilities = logits.log_softmax(1)
    loss = torch.nn.functional.nll_loss(log_probabilities, labels, weights, None, ignore_index, None, reduction)
    return loss, log_probabilities


@kernel("ortmodule::SoftmaxCrossEntropyLossGrad")
def cross_entropy_grad(
    dy: Tensor,
    log_probabilities: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    options = weights, _REDUCTIONS.index(reduction), ignore_index
    _, total_weight = aten.nll_loss_forward(log_probabilities.detach(), labels, *options)
    picked = aten.nll_loss_backward(dy, log_probabilities, labels, *options, total_weight)
    return aten._log_softmax_backward_data(picked, log_probabilities, 1, log_probabilities.dtype)


@gradient("SoftmaxCrossEntropyLoss")
def _cross_entropy_gradient(g: Builder, node: ir.Node, dy: ir.Value, _: None) -> list[ir.Value]:
    logits, *targets = inputs_of(node)
    operator = "ortmodule::SoftmaxCrossEntropyLossGrad"
    return [g.op(operator, dy, node.outputs[1], *targets, like=logits, **attributes_of(node))]
