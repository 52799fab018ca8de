"""A linear layer and the cross entropy of its logits, on the labelled rows only and a block of classes at a time.

With z the logits of a row, y its label, w the class weights, C their number and e the label smoothing:

    loss = (1 - e) w[y] (logsumexp(z) - z[y]) + e / C sum(w (logsumexp(z) - z))

With soft targets p in place of a label, as in distillation, it is sum(p (logsumexp(z) - z)), perhaps plus sum(p log p).

Blocks run across the classes, not the rows: each then finishes its own part of the weight's gradient, which is written
once. Logits that the caller has are read where they are. Others are computed in forward, and again in backward
unless `head_start.py` has a way around that.
"""

import torch
from torch import Tensor

from .. import buffers
from . import dispatch, head_start, portable, products
from .definition import Operands, Options, reference
from .head_start import HeadStart
from .problem import Problem

__all__ = [
    "MOST_CLASSES",
    "HeadStart",
    "Operands",
    "Options",
    "backward",
    "forward",
    "logits_gradient",
    "reference",
    "rows_with_gradients",
]

MOST_CLASSES = 1 << 24  # their numbers are compared as floats
# Multiplications in one product. At a GPU's nominal rate, all of a smaller loss takes about 0.1 ms, as does a wait.
_LEAST_WORK_FOR_A_WAIT = 1 << 33
_MOST_LABELLED = 0.97  # beyond this share, gathering the labelled rows costs more than the others do


def forward(
    operands: Operands,
    options: Options,
    needed: Tensor | None = None,
    rows: Tensor | None = None,
    wanted: list[bool] | None = None,
) -> tuple[Tensor, Tensor, Tensor, HeadStart]:
    """The float32 loss, then what backward needs: the `rows` that were used, two statistics of each, and a head start.

    A row that is not `needed` may get 0 for its loss, unless that would hide a NaN or a label out of range. `wanted`
    is what backward will be called with.
    """
    problem = Problem(operands, options, _rows_to_use(operands, options, needed) if rows is None else rows)
    if options.has_logits and problem.is_whole:  # no block has to be made, and whole rows are read faster
        problem.step = problem.classes
    back_end = dispatch.back_end(problem)
    if wanted and back_end is portable and problem.rows.is_cpu and len(problem.rows) and not options.has_logits:
        loss, statistics, start = head_start.forward(problem, wanted)
    else:
        (loss, statistics), start = back_end.forward(problem), HeadStart()
    return loss, problem.rows, statistics, start


def backward(
    dloss: Tensor,
    rows: Tensor,
    statistics: Tensor,
    start: HeadStart,
    operands: Operands,
    options: Options,
    wanted: list[bool],
    dweight_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """The gradients of `x`, `weight` and `bias`, as far as they are `wanted`."""
    problem, (x, weight, *_), start = Problem(operands, options, rows, start.step), operands, start.take()
    if start.gradients and dloss.isfinite().all():  # infinity must not meet the zeros of an ignored label
        found, factor = start.gradients, dloss[rows, None] if options.reduction == "none" else dloss
        for gradient in found if (factor != 1).any() else ():
            if gradient is not None:
                gradient *= factor
    else:
        problem.room, problem.is_filled, dweight = start.dweight, True, start.dweight
        if wanted[1] and dweight is None:
            dweight = buffers.empty(weight.shape, dweight_dtype or weight.dtype, weight.device)
        found = products.gradients(problem, dloss, statistics, wanted, dweight)
    if found.x is not None:
        found = found._replace(x=problem.spread(found.x.to(x.dtype)))
    return [gradient for gradient in found if gradient is not None]


def logits_gradient(
    dloss: Tensor, rows: Tensor, statistics: Tensor, operands: Operands, options: Options, dtype: torch.dtype
) -> Tensor:
    """The gradient of the scaled and capped logits, whole."""
    problem = Problem(operands, options, rows, step=len(operands.weight))
    blocks = dispatch.back_end(problem).gradients(problem, dloss, statistics, dtype, False, False)
    found = [dz for _, dz, _ in blocks]
    return problem.spread(found[0] if found else rows.new_empty((0, problem.classes), dtype=dtype))


def rows_with_gradients(
    dloss: Tensor, rows: Tensor, statistics: Tensor, start: HeadStart, options: Options
) -> tuple[Tensor, Tensor]:
    """Forward's `rows` and `statistics`, without the rows whose loss has a gradient of zero.

    The head start is for all of forward's rows. So they stay, or it is given up.
    """
    if options.reduction == "none" and options.skips_rows and rows.is_cpu and not start.gradients:
        kept = ((dloss[rows] != 0) | ~statistics.isfinite().all(1)).nonzero().flatten()
        if len(kept) <= (2 / 3 if start.is_held else _MOST_LABELLED) * len(rows):  # three products for two
            start.take()
            return rows[kept], statistics[kept]
    return rows, statistics


def _rows_to_use(operands: Operands, options: Options, needed: Tensor | None) -> Tensor:
    labels = operands.labels
    if options.skips_rows and (not labels.is_cuda or _may_wait(operands)):
        is_used = labels != options.ignore_index
        if needed is not None and operands.x.dtype != torch.float16:  # whose logits overflow with finite operands
            is_used &= needed | _may_fail(operands)
        rows = is_used.nonzero().flatten()  # on a GPU, the host waits here
        if len(rows) <= _MOST_LABELLED * len(labels):
            return rows
    return torch.arange(len(labels), device=labels.device)


def _may_wait(operands: Operands) -> bool:
    work = len(operands.labels) * operands.weight.numel()
    return work >= _LEAST_WORK_FOR_A_WAIT and not torch.cuda.is_current_stream_capturing()


def _may_fail(operands: Operands) -> Tensor:
    """The rows whose loss may be an error or no finite number, which a factor of zero would not hide."""
    x, weight, bias, labels, *_ = operands
    known = labels.clamp(0, len(weight) - 1)
    probe = x.sum(1, dtype=torch.float32) + (0 if bias is None else bias[known])
    if operands.targets is not None:  # every class counts
        probe = probe + operands.targets.sum(1) + (0 if bias is None else bias.sum(dtype=torch.float32))
    return (known != labels) | ~probe.isfinite()
