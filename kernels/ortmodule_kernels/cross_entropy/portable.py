"""The loss from torch operators on its rows, and generated kernels on its blocks. It runs on any device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..matmul import matmul
from . import blocks
from .problem import Problem


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The loss, and each row's peak and sum of exponentials."""
    options, rows, labels = problem.options, problem.rows, _Labels(problem)
    statistics = rows.new_zeros((len(rows), 2), dtype=torch.float32)
    losses = labels.weights
    if len(rows):
        found = [blocks.statistics(block, options) for _, block in _blocks(problem, labels)]
        peaks, sums, picked, *weighted = (torch.cat(parts, 1) for parts in zip(*found))
        peak = peaks.amax(1)
        total = (sums * (peaks - peak[:, None]).exp()).sum(1)
        statistics, log_total = torch.stack([peak, total], 1), total.log()
        losses = (peak - picked.sum(1) + log_total) * labels.weights * (1 - options.smoothing)
        if options.smoothing:
            spread = (peak + log_total) * _all_weights(problem) - weighted[0].sum(1)
            losses = losses + spread * (options.smoothing / problem.classes)
        losses = losses.where(labels.count, 0)
    if options.reduction == "none":
        return losses.new_zeros(problem.operands.labels.shape).index_copy_(0, rows, losses), statistics
    return losses.sum() / labels.weights.sum() if options.reduction == "mean" else losses.sum(), statistics


def gradients(
    problem: Problem, dloss: Tensor, statistics: Tensor, dtype: torch.dtype, through_cap: bool, with_sums: bool
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Each block's classes, the gradient of its logits, and that gradient's column sums."""
    options, labels, share = problem.options, _Labels(problem), dloss.float()
    if options.reduction != "sum":
        share = share / labels.weights.sum() if options.reduction == "mean" else share[problem.rows]
    share = share.where(labels.count, 0)
    for_label, for_all = share * labels.weights * (1 - options.smoothing), share * options.smoothing / problem.classes
    peak, total = statistics.unbind(1)
    for_softmax = (for_label + for_all * _all_weights(problem) if options.smoothing else for_label) / total
    factors = [factor[:, None] for factor in (peak, for_softmax, for_label, for_all)]
    for classes, block in _blocks(problem, labels):
        dz, column_sums = blocks.gradient(block, factors, options, dtype, through_cap)
        yield classes, dz, column_sums if with_sums else None


class _Labels:
    """Of the problem's rows: the labels, whether they count, and their class weights."""

    def __init__(self, problem: Problem) -> None:
        self.values = problem.operands.labels.index_select(0, problem.rows)
        self.count = self.values != problem.options.ignore_index
        known = self.values.where(self.count, 0)
        if known.is_cpu and len(wrong := known[(known < 0) | (known >= problem.classes)]):
            raise IndexError(f"Target {int(wrong[0])} is out of bounds.")
        given = problem.operands.class_weights
        if given is None:  # a GPU checks the labels as it looks these up
            given = known.new_ones((), dtype=torch.float32).expand(problem.classes)
        self.weights = given.gather(0, known).float().where(self.count, 0)


def _all_weights(problem: Problem) -> Tensor | int:
    weights = problem.operands.class_weights
    return problem.classes if weights is None else weights.sum(dtype=torch.float32)


def _blocks(problem: Problem, labels: _Labels) -> Iterator[tuple[slice, blocks.Block]]:
    (x, weight, bias, _, weights, logits), options = problem.operands, problem.options
    as_floats = labels.values.float()[:, None]
    numbers = torch.arange(problem.classes, dtype=torch.float32, device=as_floats.device)
    for classes in problem.blocks():
        if logits is not None:
            z = problem.take(logits[:, classes])
        elif bias is not None and options.wide_bias:
            z = matmul(problem.x, weight[classes], transpose_b=True, dtype=x.dtype) + bias[classes]
        else:
            own_bias = None if bias is None else bias[classes]
            z = matmul(problem.x, weight[classes], own_bias, transpose_b=True, dtype=x.dtype)
        own_weights = weights[classes] if weights is not None and options.smoothing else None
        yield classes, blocks.Block(z, as_floats, numbers[classes], own_weights)
