"""Matrix products, by whichever of our own kernel, oneDNN and ATen is fastest for their kind."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import choice, likeness
from . import libraries, native
from .problem import Problem

__all__ = ["matmul", "prepare"]

_problem = functools.lru_cache(maxsize=4096)(Problem)
_ABSENT = None, None, None


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.matmul(a, b) + bias` as a contiguous tensor, for any strides. No gradient is recorded.

    `bias` is anything that broadcasts to the product. `transpose_a` and `transpose_b` swap an operand's last two axes,
    `dtype` casts both operands first, and `out_dtype` casts the result; a kernel may leave out the rounding to `dtype`
    between the sum and that cast. `out` receives the result, and may be `bias` itself but overlap nothing else.
    """
    return product(describe(a, b, bias, out, transpose_a, transpose_b, dtype, out_dtype), a, b, bias, out)


def prepare(
    transpose_a: bool, transpose_b: bool, dtype: torch.dtype, out_dtype: torch.dtype, in_place: bool = False
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """`matmul` for one place in a program, on one device. With `in_place` the bias receives the result.

    A call like the last one goes straight to its kernel, which halves the cost of a tiny product.
    """
    last: tuple[Any, ...] = None, None, None, None

    def matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        nonlocal last
        out, operands = bias if in_place else None, (a, b) if bias is None else (a, b, bias)
        situation = bias is None, choice.circumstances()
        known, is_like, problem, run = last
        if situation == known and is_like(*operands):
            return run(problem, a, b, bias, out)
        problem = describe(a, b, bias, out, transpose_a, transpose_b, dtype, out_dtype)
        result = product(problem, a, b, bias, out)
        last = situation, likeness.like(*operands), problem, product.shortcut(problem, a, b, bias, out)
        return result

    return matmul


def describe(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, *options: Any) -> Problem:
    return _problem(
        a.device,
        *options,
        *(a.shape, a.stride(), a.dtype, b.shape, b.stride(), b.dtype),
        *(_ABSENT if bias is None else (bias.shape, bias.stride(), bias.dtype)),
        *(_ABSENT if out is None else (out.shape, out.stride(), out.dtype)),
    )


def _sample(problem: Problem, *tensors: Tensor | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Random operands laid out like the real ones, which may be huge or, as a new adapter is, all zeros."""
    (batch, m, k, n), seeds = problem.sample_sizes, itertools.count()

    def random(rows: int, columns: int, dtype: torch.dtype, by_row: bool = True) -> Tensor:
        shape = (batch,) * (batch > 1) + ((rows, columns) if by_row else (columns, rows))
        values = choice.random_like(torch.empty(shape, dtype=torch.float32, device="cpu"), next(seeds)).to(dtype)
        return values if by_row else values.mT

    a, b = random(m, k, problem.a.dtype, problem.a.by_row), random(k, n, problem.b.dtype, problem.b.by_row)
    bias = random(1, n, problem.out_dtype).flatten()[:n]
    metadata = [item for x in (a, b, bias) for item in (x.shape, x.stride(), x.dtype)]
    small = Problem(a.device, False, False, problem.dtype, problem.out_dtype, *metadata, *_ABSENT)
    return (small, a, b, bias, None), {}


product = choice.Choice(
    "matmul", libraries.aten, lambda problem, *_: problem.size_class, _sample, exact=libraries.exact, may_draw=False
)
# ATen reaches AMX through oneDNN. As the mere reference, it would lose where nothing is timed, or by a slow first call.
product.candidate("amx", libraries.amx_refusal)(libraries.aten)
product.candidate("cpp", native.refusal)(native.run)
product.candidate("onednn", libraries.onednn_refusal)(libraries.onednn)
