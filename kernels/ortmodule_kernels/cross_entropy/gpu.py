"""Launches the Triton kernels of `gpu_kernels.py`: one for each block and pass, with the work on rows inside it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .problem import Problem

_COLUMNS = 4096  # that a program holds at a time
_ROW_ALIGNMENT = 64  # elements; cuBLAS's fast kernels need aligned rows, whatever the number of classes


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The loss, and each row's peak and sum of exponentials."""
    rows, labels = problem.rows, problem.operands.labels
    statistics, sums = (rows.new_empty((len(rows), 2), dtype=torch.float32) for _ in range(2))
    losses = (rows.new_empty if problem.is_whole else rows.new_zeros)(labels.shape, dtype=torch.float32)
    logits, launch = problem.operands.logits, _Launcher(problem)
    for classes, z in _logits(problem) if logits is None else [(slice(0, problem.classes), logits)]:
        launch("loss_statistics", len(rows), classes, z, statistics, sums, losses)
    return losses if problem.options.reduction == "none" else _reduced(problem, losses), statistics


def gradients(
    problem: Problem, dloss: Tensor, statistics: Tensor, dtype: torch.dtype, through_cap: bool, with_sums: bool
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Each block's classes, the gradient of its logits, and that gradient's column sums. All blocks share memory."""
    options, launch = problem.options, _Launcher(problem)
    share = _reduced(problem, dloss) if options.reduction == "mean" else dloss.contiguous()
    room = None
    if options.has_logits or dtype != problem.operands.x.dtype or not through_cap:
        room = _room(problem, dtype, _ROW_ALIGNMENT if through_cap else 1)
    for classes, z in _logits(problem):
        dz = z if room is None else room[:, : z.shape[1]]
        launch(
            "loss_gradient", len(dz) * -(-dz.shape[1] // _COLUMNS), classes, z, statistics.contiguous(), share, dz,
            dz.stride(0), BY_ROW=options.reduction == "none", THROUGH_CAP=through_cap,
        )  # fmt: skip
        yield classes, dz, dz.sum(0, dtype=torch.float32) if with_sums else None


def _logits(problem: Problem) -> Iterator[tuple[slice, Tensor]]:
    """The caller's, with all their rows. Or the bare products of the problem's rows, each in place of the last."""
    x, weight, *_, logits, _ = problem.operands
    if logits is not None:
        yield from ((classes, logits[:, classes]) for classes in problem.blocks())
        return
    room, weight = _room(problem, x.dtype, _ROW_ALIGNMENT), weight.to(x.dtype)
    for classes in problem.blocks():
        yield classes, torch.mm(problem.x, weight[classes].T, out=room[:, : classes.stop - classes.start])


def _room(problem: Problem, dtype: torch.dtype, alignment: int) -> Tensor:
    width = min(problem.step, problem.classes)
    return problem.rows.new_empty((len(problem.rows), width + -width % alignment), dtype=dtype)


def _reduced(problem: Problem, values: Tensor) -> Tensor:
    """Their sum, for a mean over the weight of all labels."""
    from . import gpu_kernels

    operands, options = problem.operands, problem.options
    labels = operands.labels.contiguous() if options.reduction == "mean" else None
    result = values.new_empty((), dtype=torch.float32)
    with _on(values):
        gpu_kernels.loss_total[(1,)](
            values, values.numel(), labels, len(operands.labels), _dense(operands.class_weights), problem.classes,
            options.ignore_index, result, COLUMNS=_COLUMNS, num_warps=8,
        )  # fmt: skip
    return result


class _Launcher:
    """Holds the arguments that all of a problem's launches share."""

    def __init__(self, problem: Problem) -> None:
        (x, _, bias, labels, weights, *_), options = problem.operands, problem.options
        if options.has_logits:
            bias = None
        elif bias is not None and not options.wide_bias:
            bias = bias.to(x.dtype)
        self._shared = {
            "rows": None if problem.is_whole else problem.rows,
            "bias": _dense(bias),
            "labels": labels.contiguous(),
            "weights": _dense(weights),
            "all_weights": weights.sum(dtype=torch.float32) if weights is not None and options.smoothing else None,
            "classes": problem.classes,
            "ignored": options.ignore_index,
            "smoothing": float(options.smoothing) or None,
            "scale": float(options.scale),
            "cap": float(options.cap) or None,
            "GIVEN": options.has_logits,
            "COLUMNS": _COLUMNS,
            "num_warps": 8,
            "debug": True,  # compiles the check of the labels
            "sanitize_overflow": False,
        }

    def __call__(self, name: str, programs: int, classes: slice, z: Tensor, *own: Any, **constants: Any) -> None:
        from . import gpu_kernels

        with _on(z):
            kernel = getattr(gpu_kernels, name)[(programs,)]
            kernel((z, *z.stride()), classes.start, z.shape[1], *own, **constants, **self._shared)


def _dense(x: Tensor | None) -> Tensor | None:
    return x if x is None else x.contiguous()


def _on(x: Tensor) -> torch.cuda.device:
    return torch.cuda.device(x.device if x.is_cuda else -1)
