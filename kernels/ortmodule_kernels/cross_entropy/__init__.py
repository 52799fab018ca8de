"""A linear layer and the cross entropy of its logits, on the labelled rows only and a block of classes at a time.

With z the logits of a row, y its label, w the class weights, C their number and e the label smoothing:

    loss = (1 - e) w[y] (logsumexp(z) - z[y]) + e / C sum(w (logsumexp(z) - z))

Blocks run across the classes, not the rows: each then finishes its own part of the weight's gradient, which is written
once. Logits that the caller has are read where they are. Others are computed in forward and again in backward.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import buffers
from .. import rows as row_kernels
from ..matmul import matmul
from . import blocks
from .definition import Operands, Options, reference

__all__ = [
    "MOST_CLASSES",
    "Operands",
    "Options",
    "backward",
    "forward",
    "logits_gradient",
    "reference",
    "rows_with_gradients",
]

# Elements of a block. On a CPU it stays in the cache between its three products; on a GPU it outweighs their launches.
BLOCK_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 25}
LEAST_CLASSES = 768  # of a block: narrower ones slow the products down
MOST_CLASSES = 1 << 24  # their numbers are compared as floats
_MOST_LABELLED = 0.97  # beyond this share, gathering the labelled rows costs more than the others do


def forward(operands: Operands, options: Options, needed: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The float32 loss, then what backward needs: the rows that were used, and two statistics of each.

    A row that is not `needed` may get 0 for its loss, unless that would hide a NaN or a label out of range.
    """
    rows = _rows_to_use(operands, options, needed)
    problem = _Problem(operands, options, rows)
    statistics = rows.new_zeros((len(rows), 2), dtype=torch.float32)
    losses = problem.label_weights
    if len(rows):
        found = [blocks.statistics(block, options) for _, block in problem.blocks()]
        peaks, sums, picked, *weighted = (torch.cat(parts, 1) for parts in zip(*found))
        peak = peaks.amax(1)
        total = (sums * (peaks - peak[:, None]).exp()).sum(1)
        statistics, log_total = torch.stack([peak, total], 1), total.log()
        losses = (peak - picked.sum(1) + log_total) * problem.label_weights * (1 - options.smoothing)
        if options.smoothing:
            spread = (peak + log_total) * problem.all_weights() - weighted[0].sum(1)
            losses = losses + spread * (options.smoothing / problem.classes)
        losses = losses.where(problem.is_labelled, 0)
    if options.reduction == "none":
        return losses.new_zeros(operands.labels.shape).index_copy_(0, rows, losses), rows, statistics
    return losses.sum() / problem.label_weights.sum() if options.reduction == "mean" else losses.sum(), rows, statistics


def backward(
    dloss: Tensor,
    rows: Tensor,
    statistics: Tensor,
    operands: Operands,
    options: Options,
    wanted: list[bool],
    dweight_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """The gradients of `x`, `weight` and `bias`, as far as they are `wanted`."""
    problem, (x, weight, bias, *_) = _Problem(operands, options, rows), operands
    dx = dweight = dbias = None
    if wanted[1]:
        dweight = buffers.empty(weight.shape, dweight_dtype or weight.dtype, weight.device)
    if wanted[2] and bias is not None:
        dbias = bias.new_zeros(bias.shape)
    for classes, dz, column_sums in problem.gradients(dloss, statistics, x.dtype, through_cap=True):
        if wanted[0]:
            dx = matmul(dz, weight[classes], dx, dtype=x.dtype, out_dtype=torch.float32, out=dx)
        if dweight is not None:
            matmul(dz, problem.x, transpose_a=True, out=dweight[classes])
        if dbias is not None:
            dbias[classes] = column_sums
    if not len(rows):
        dx, dweight = x[:0], None if dweight is None else dweight.zero_()
    if dx is not None:
        dx = problem.spread(dx.to(x.dtype))
    return [gradient for gradient, flag in zip((dx, dweight, dbias), wanted) if flag and gradient is not None]


def logits_gradient(
    dloss: Tensor, rows: Tensor, statistics: Tensor, operands: Operands, options: Options, dtype: torch.dtype
) -> Tensor:
    """The gradient of the scaled and capped logits, whole."""
    problem = _Problem(operands, options, rows)
    problem.step = problem.classes
    found = [dz for _, dz, _ in problem.gradients(dloss, statistics, dtype, through_cap=False)]
    return problem.spread(found[0] if found else rows.new_empty((0, problem.classes), dtype=dtype))


def rows_with_gradients(dloss: Tensor, rows: Tensor, statistics: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Forward's `rows` and `statistics`, without the rows whose loss has a gradient of zero."""
    if options.reduction == "none" and options.skips_rows and rows.is_cpu:
        kept = ((dloss[rows] != 0) | ~statistics.isfinite().all(1)).nonzero().flatten()
        if len(kept) <= _MOST_LABELLED * len(rows):
            return rows[kept], statistics[kept]
    return rows, statistics


def _rows_to_use(operands: Operands, options: Options, needed: Tensor | None) -> Tensor:
    labels = operands.labels
    if options.skips_rows and not (labels.is_cuda and torch.cuda.is_current_stream_capturing()):
        is_used = labels != options.ignore_index
        if needed is not None and operands.x.dtype != torch.float16:  # whose logits overflow with finite operands
            is_used &= needed | _may_fail(operands)
        rows = is_used.nonzero().flatten()  # on a GPU, the host waits here
        if len(rows) <= _MOST_LABELLED * len(labels):
            return rows
    return torch.arange(len(labels), device=labels.device)


def _may_fail(operands: Operands) -> Tensor:
    """The rows whose loss may be an error or no finite number, which a factor of zero would not hide."""
    x, weight, bias, labels, *_ = operands
    known = labels.clamp(0, len(weight) - 1)
    probe = x.sum(1, dtype=torch.float32) + (0 if bias is None else bias[known])
    return (known != labels) | ~probe.isfinite()


class _Problem:
    """The operands, narrowed to some of their rows."""

    def __init__(self, operands: Operands, options: Options, rows: Tensor) -> None:
        self.operands, self.options, self.rows = operands, options, rows
        self.classes, self.is_whole = len(operands.weight), len(rows) == len(operands.labels)
        elements = BLOCK_ELEMENTS.get(rows.device.type, BLOCK_ELEMENTS["cuda"])
        self.step = max(1, elements // (max(len(rows), 1) * LEAST_CLASSES)) * LEAST_CLASSES
        self.x, self.labels = self.take(operands.x), operands.labels.index_select(0, rows)
        self.is_labelled = self.labels != options.ignore_index
        known = self.labels.where(self.is_labelled, 0)
        if known.is_cpu and len(wrong := known[(known < 0) | (known >= self.classes)]):
            raise IndexError(f"Target {int(wrong[0])} is out of bounds.")
        given = operands.class_weights
        if given is None:  # a GPU checks the labels as it looks these up
            given = known.new_ones((), dtype=torch.float32).expand(self.classes)
        self.label_weights = given.gather(0, known).float().where(self.is_labelled, 0)

    def take(self, matrix: Tensor) -> Tensor:
        return matrix if self.is_whole else row_kernels.take(matrix, self.rows)

    def spread(self, few: Tensor) -> Tensor:
        return few if self.is_whole else row_kernels.spread(few, self.rows, (len(self.operands.labels), few.shape[1]))

    def all_weights(self) -> Tensor | int:
        weights = self.operands.class_weights
        return self.classes if weights is None else weights.sum(dtype=torch.float32)

    def blocks(self) -> Iterator[tuple[slice, blocks.Block]]:
        _, weight, bias, _, weights, logits = self.operands
        labels = self.labels.float()[:, None]
        numbers = torch.arange(self.classes, dtype=torch.float32, device=labels.device)
        for start in range(0, self.classes if len(self.rows) else 0, self.step):
            classes = slice(start, start + self.step)
            if logits is not None:
                z = self.take(logits[:, classes])
            elif bias is not None and self.options.wide_bias:
                z = matmul(self.x, weight[classes], transpose_b=True, dtype=self.x.dtype) + bias[classes]
            else:
                own_bias = None if bias is None else bias[classes]
                z = matmul(self.x, weight[classes], own_bias, transpose_b=True, dtype=self.x.dtype)
            own_weights = weights[classes] if weights is not None and self.options.smoothing else None
            yield classes, blocks.Block(z, labels, numbers[classes], own_weights)

    def gradients(
        self, dloss: Tensor, statistics: Tensor, dtype: torch.dtype, through_cap: bool
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each block's classes, the gradient of its logits, and that gradient's column sums."""
        options, share = self.options, dloss.float()
        if options.reduction != "sum":
            share = share / self.label_weights.sum() if options.reduction == "mean" else share[self.rows]
        share = share.where(self.is_labelled, 0)
        for_label, for_all = (
            share * self.label_weights * (1 - options.smoothing),
            share * options.smoothing / self.classes,
        )
        peak, total = statistics.unbind(1)
        for_softmax = (for_label + for_all * self.all_weights() if options.smoothing else for_label) / total
        factors = [factor[:, None] for factor in (peak, for_softmax, for_label, for_all)]
        for classes, block in self.blocks():
            dz, column_sums = blocks.gradient(block, factors, options, dtype, through_cap)
            yield classes, dz, column_sums
