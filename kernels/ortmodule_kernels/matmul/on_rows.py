"""Backward's two products on some rows of a gradient, whose others are zero.

Our own kernel reads and writes the rows where they lie. Where a library's is faster, they are copied out and back.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import choice
from .. import rows as row_kernels
from . import describe, native, product
from .problem import Problem

_SAMPLE_ROWS = [0, *range(3, 40), 42, 43, 45, *range(50, 69)]  # of 70: whole tiles, and some with gaps


class Rows:
    """Of one gradient, which is copied once at most."""

    def __init__(self, numbers: Tensor) -> None:
        self.numbers = numbers
        self._few: Tensor | None = None

    def of(self, x: Tensor, is_gradient: bool) -> Tensor:
        if not is_gradient:
            return row_kernels.take(x, self.numbers)
        if self._few is None:
            self._few = row_kernels.take(x, self.numbers)
        return self._few


class Options(NamedTuple):
    transpose_a: bool  # then both factors have the rows, and the product sums over them
    transpose_b: bool
    dtype: torch.dtype
    out_dtype: torch.dtype
    in_place: bool  # whether the addend may receive the result
    gradient: int  # which of the two factors it is


def _problem(a: Tensor, b: Tensor, addend: Tensor | None, options: Options) -> Problem:
    return describe(a, b, addend, addend if options.in_place else None, *options[:4])


def _on_copies(a: Tensor, b: Tensor, addend: Tensor | None, rows: Rows, options: Options) -> Tensor:
    few = rows.of(a, options.gradient == 0)
    if options.transpose_a:
        b, out = rows.of(b, options.gradient == 1), addend if options.in_place else None
        return product(_problem(few, b, addend, options), few, b, addend, out)
    dx = product(_problem(few, b, None, options), few, b, None, None)
    return row_kernels.spread(dx, rows.numbers, (*a.shape[:-1], dx.shape[1]), addend, options.in_place)


def _refusal(a: Tensor, b: Tensor, addend: Tensor | None, rows: Rows, options: Options) -> str | None:
    problem = _problem(a, b, addend, options)
    if not len(rows.numbers) or not native.can_choose_rows(problem):
        return "the rows are not lines of one matrix"
    is_ours = product.select(problem, a, b, addend, None).run is native.run
    return None if is_ours else "a library's product is faster"


def _where_they_lie(a: Tensor, b: Tensor, addend: Tensor | None, rows: Rows, options: Options) -> Tensor:
    out = addend if options.in_place else None
    result = native.run(_problem(a, b, addend, options), a, b, addend, out, rows.numbers)
    if not (options.transpose_a or options.in_place):
        row_kernels.fill_others(result, rows.numbers, addend)
    return result


def _kind(a: Tensor, b: Tensor, addend: Tensor | None, rows: Rows, options: Options) -> Any:
    return a.dtype, b.dtype, options.transpose_a, options.dtype, options.out_dtype


def _sample(a: Tensor, b: Tensor, addend: Tensor | None, rows: Rows, options: Options) -> Any:
    def random(like: Tensor, *shape: int) -> Tensor:
        return choice.random_like(like.new_empty(shape), math.prod(shape))

    count, options = _SAMPLE_ROWS[-1] + 2, options._replace(transpose_b=False, in_place=False)
    factors = random(a, count, 67), random(b, count if options.transpose_a else 67, 53)
    return (*factors, None, Rows(torch.tensor(_SAMPLE_ROWS, device="cpu")), options), {}


multiply = choice.Choice("matmul_on_rows", _on_copies, _kind, _sample, timed=False, exact=_on_copies, may_draw=False)
multiply.candidate("cpp", _refusal)(_where_they_lie)
