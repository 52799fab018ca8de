"""Backward's two products, a block of classes at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..matmul import matmul
from . import dispatch
from .problem import Problem


class Gradients(NamedTuple):
    """None where one is not wanted."""

    x: Tensor | None  # of the problem's rows
    weight: Tensor | None
    bias: Tensor | None


def gradients(
    problem: Problem,
    dloss: Tensor,
    statistics: Tensor,
    wanted: list[bool],
    dweight: Tensor | None,
    so_far: Gradients | None = None,
) -> Gradients:
    """`dweight` receives the weight's. That and the bias's are added to what other rows have given `so_far`."""
    x, weight, bias, *_ = problem.operands
    dx, dbias = None, so_far.bias if so_far else None
    if wanted[2] and bias is not None and not so_far:
        dbias = (bias.new_empty if len(problem.rows) else bias.new_zeros)(bias.shape)
    if not len(problem.rows):
        return Gradients(x[:0] if wanted[0] else None, None if dweight is None else dweight.zero_(), dbias)
    sum_dtype = x.dtype if problem.step >= problem.classes and not x.is_cpu else torch.float32
    blocks = dispatch.back_end(problem).gradients(problem, dloss, statistics, x.dtype, True, dbias is not None)
    for classes, dz, column_sums in blocks:
        if wanted[0]:
            dx = matmul(dz, weight[classes], dx, dtype=x.dtype, out_dtype=sum_dtype, out=dx)
        if dweight is not None:
            part = dweight[classes]
            matmul(dz, problem.x, part if so_far else None, transpose_a=True, out=part)
        if dbias is not None:
            dbias[classes] = column_sums + dbias[classes] if so_far else column_sums
        del dz  # so that the next block gets its memory, which is in the cache
    return Gradients(dx, dweight, dbias)
