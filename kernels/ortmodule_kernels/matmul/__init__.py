"""Matrix products, by whichever of our own kernel, oneDNN and ATen is fastest for their kind."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import choice
from . import gpu, native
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
    return product(_describe(a, b, bias, out, transpose_a, transpose_b, dtype, out_dtype), a, b, bias, out)


def prepare(
    transpose_a: bool, transpose_b: bool, dtype: torch.dtype, out_dtype: torch.dtype, in_place: bool = False
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """`matmul` for one place in a program, on one device. With `in_place` the bias receives the result.

    A call like the last one goes straight to its kernel, which halves the cost of a tiny product.
    """
    last: tuple[Any, Any, Any] = None, None, None

    def matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        nonlocal last
        out = bias if in_place else None
        addend = None if bias is None else (bias.shape, bias.stride(), bias.dtype)
        signature = a.shape, a.stride(), a.dtype, b.shape, b.stride(), b.dtype, addend, choice.circumstances()
        known, problem, run = last
        if signature == known:
            return run(problem, a, b, bias, out)
        problem = _describe(a, b, bias, out, transpose_a, transpose_b, dtype, out_dtype)
        result = product(problem, a, b, bias, out)
        last = signature, problem, product.shortcut(problem, a, b, bias, out)
        return result

    return matmul


def _describe(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, *options: Any) -> Problem:
    return _problem(
        a.device,
        *options,
        *(a.shape, a.stride(), a.dtype, b.shape, b.stride(), b.dtype),
        *(_ABSENT if bias is None else (bias.shape, bias.stride(), bias.dtype)),
        *(_ABSENT if out is None else (out.shape, out.stride(), out.dtype)),
    )


def _factors(problem: Problem, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    a, b = (x if x.dtype == problem.dtype else x.to(problem.dtype) for x in (a, b))
    return a.mT if problem.transpose_a else a, b.mT if problem.transpose_b else b


def _is_linear_bias(problem: Problem, bias: Tensor | None) -> bool:
    """Whether a library's linear layer can add it."""
    return (
        bias is not None
        and len(problem.b.shape) == 2
        and bias.shape == problem.b.shape[1:]
        and problem.out_dtype == problem.dtype
    )


def _finish(problem: Problem, result: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if result.dtype != problem.out_dtype:
        result = result.to(problem.out_dtype)
    if bias is not None:
        result += bias
    return result.contiguous() if out is None else out.copy_(result)


def _aten(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    a, b = _factors(problem, a, b)
    if gpu.accepts(problem) and (result := gpu.run(problem, a, b, bias, out)) is not None:
        return result
    if bias is not None and _is_linear_bias(problem, bias):
        return _finish(problem, torch.nn.functional.linear(a, b.T, bias.to(a.dtype)), None, out)
    return _finish(problem, torch.matmul(a, b), bias, out)


def _exact(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    a, b = _factors(problem, a, b)
    return a.double() @ b.double() + (0 if bias is None else bias)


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
    "matmul", _aten, lambda problem, *tensors: problem.size_class, _sample, exact=_exact, may_draw=False
)
product.candidate("cpp", native.refusal)(native.run)


def _onednn_refusal(problem: Problem, *tensors: Tensor | None) -> str | None:
    if problem.dtype != torch.float32 or len(problem.b.shape) != 2:
        return "not float32 by one matrix"  # for 16-bit types ATen calls oneDNN itself
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return "oneDNN is off"
    return problem.refusal


@product.candidate("onednn", _onednn_refusal)
def _onednn(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    a, b = _factors(problem, a, b)
    weight = b.T if b.is_contiguous() else b.T.contiguous()  # other strides take a very slow path
    fused, left = (bias.contiguous(), None) if bias is not None and _is_linear_bias(problem, bias) else (None, bias)
    return _finish(problem, torch.ops.mkldnn._linear_pointwise(a, weight, fused, "none", [], ""), left, out)
