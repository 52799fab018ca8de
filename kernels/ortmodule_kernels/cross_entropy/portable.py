"""The loss from torch operators on its rows, and generated kernels on its blocks. It runs on any device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..matmul import matmul
from . import blocks
from .problem import Problem


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The loss, and each row's peak and sum of exponentials."""
    labels = _Labels(problem)
    return _loss(problem, labels, [blocks.statistics(block, problem.options) for _, block in _blocks(problem, labels)])


def forward_with_gradient(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """`forward` without smoothing, and the gradient of `x` if that of the loss is all ones.

    It is the softmax's mixture of the weight's rows, less the label's row. The mixture is summed as in flash attention.
    The label's part is added apart: where the softmax is nearly 1, rounding to 16 bits would lose the difference.
    """
    (x, weight, *_), options, labels = problem.operands, problem.options, _Labels(problem)
    peak, dx, found = x.new_full((len(problem.rows), 1), blocks.LOWEST, dtype=torch.float32), None, []
    for classes, block in _blocks(problem, labels):
        *own, shares = blocks.statistics_and_shares(block, peak, options, x.dtype)
        if dx is not None:
            dx *= (peak - own[0]).exp()
        dx = matmul(shares, weight[classes], dx, dtype=x.dtype, out_dtype=torch.float32, out=dx)
        found.append(own)
        peak = own[0]
        del block, shares
    assert dx is not None
    loss, statistics = _loss(problem, labels, found)
    picked, total = torch.stack([own[2] for own in found]).sum(0), statistics[:, 1:]
    picked = picked.where(labels.count[:, None], peak)  # an ignored row has 0, whose exponential may overflow
    at_label = ((picked - peak).exp() - total) * (1 - (picked / options.cap) ** 2 if options.cap else 1)
    dx.addcmul_(weight[labels.known].to(x.dtype), at_label)
    share = (labels.weights / divisor(problem)).where(labels.count, 0)
    return loss, statistics, dx.mul_(share[:, None] * (options.scale * (options.cap or 1)) / total)


def divisor(problem: Problem) -> Tensor:
    """What the sum of the rows' losses is divided by."""
    is_mean = problem.options.reduction == "mean"
    return _Labels(problem).weights.sum() if is_mean else problem.rows.new_ones((), dtype=torch.float32)


def _loss(problem: Problem, labels: "_Labels", found: list[list[Tensor]]) -> tuple[Tensor, Tensor]:
    """From the statistics of each block."""
    options, rows = problem.options, problem.rows
    statistics = rows.new_zeros((len(rows), 2), dtype=torch.float32)
    losses = labels.weights
    if len(rows):
        peaks, sums, picked, *weighted = (torch.cat(parts, 1) for parts in zip(*found))
        peak = peaks.amax(1)
        total = (sums * (peaks - peak[:, None]).exp()).sum(1)
        statistics, log_total = torch.stack([peak, total], 1), total.log()
        if options.has_targets:
            losses = ((peak[:, None] - peaks + log_total[:, None]) * picked - weighted[0]).sum(1)
            statistics[:, 1] /= picked.sum(1)  # the gradient is the softmax times the targets' sum, less the targets
        else:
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
    factors = [factor[:, None] for factor in (peak, for_softmax, for_label, share if options.has_targets else for_all)]
    for classes, block in _blocks(problem, labels):
        dz, *sums = blocks.gradient(block, factors, options, dtype, through_cap, with_sums)
        del block
        yield classes, dz, sums[0] if with_sums else None
        del dz


class _Labels:
    """Of the problem's rows: the labels, whether they count, and their class weights."""

    def __init__(self, problem: Problem) -> None:
        self.values = problem.operands.labels.index_select(0, problem.rows)
        self.count = self.values != problem.options.ignore_index
        self.known = known = self.values.where(self.count, 0)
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
    (*_, weights, logits, targets), options = problem.operands, problem.options
    as_floats = labels.values.float()[:, None]
    numbers = torch.arange(problem.classes, dtype=torch.float32, device=as_floats.device)
    for classes in problem.blocks():
        z = _projected(problem, classes) if logits is None else problem.take(logits[:, classes])
        own_weights = weights[classes] if weights is not None and options.smoothing else None
        own_weights = own_weights if targets is None else problem.take(targets[:, classes])
        yield classes, blocks.Block(z, as_floats, numbers[classes], own_weights)
        del z


def _projected(problem: Problem, classes: slice) -> Tensor:
    x, weight, bias, *_ = problem.operands
    bias, z = None if bias is None else bias[classes], problem.place(classes)
    inner, outer = (None, bias) if problem.options.wide_bias else (bias, None)
    if z is None or not problem.is_filled:
        z = matmul(problem.x, weight[classes], inner, transpose_b=True, dtype=x.dtype, out=z)
    return z if outer is None else z + outer
