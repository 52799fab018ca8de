"""Products by ATen and by oneDNN."""

import collections
import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from .. import toolchain
from . import gpu
from .problem import Problem

EXACT_SIZES = 4  # of the rows that one kind of product may have before they count as changing
_SIZES_IN_AN_OCTAVE = 16

_exact_sizes: dict[Hashable, set[int]] = collections.defaultdict(set)


def aten(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    a, b = _factors(problem, a, b)
    if gpu.accepts(problem) and (result := gpu.run(problem, a, b, bias, out)) is not None:
        return result
    fused, left = _split_bias(problem, bias)

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        return torch.matmul(a, b) if fused is None else torch.nn.functional.linear(a, b.T, fused.to(a.dtype))

    is_onednn = problem.dtype.itemsize == 2 and len(problem.b.shape) == 2 and not problem.refusal
    return _finish(problem, _at_few_sizes(multiply, a, b) if is_onednn else multiply(a, b), left, out)


def exact(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    a, b = _factors(problem, a, b)
    return a.double() @ b.double() + (0 if bias is None else bias)


def amx_refusal(problem: Problem, *tensors: Tensor | None) -> str | None:
    if problem.dtype != torch.bfloat16 or not _has_amx():
        return "not bfloat16 on a processor with AMX"
    return problem.refusal if _is_onednn_on() else "oneDNN is off"


@functools.cache
def _has_amx() -> bool:
    return "amx_bf16" in toolchain.cpu_description().split()


def _is_onednn_on() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def onednn_refusal(problem: Problem, *tensors: Tensor | None) -> str | None:
    if problem.dtype != torch.float32 or len(problem.b.shape) != 2:
        return "not float32 by one matrix"  # for 16-bit types ATen calls oneDNN itself
    return problem.refusal if _is_onednn_on() else "oneDNN is off"


def onednn(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    fused, left = _split_bias(problem, bias)

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        weight = b.T if b.is_contiguous() else b.T.contiguous()  # other strides take a very slow path
        return torch.ops.mkldnn._linear_pointwise(
            a, weight, None if fused is None else fused.contiguous(), "none", [], ""
        )

    return _finish(problem, _at_few_sizes(multiply, *_factors(problem, a, b)), left, out)


def _at_few_sizes(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """oneDNN generates and keeps code for each shape. So a number of rows that keeps changing is rounded up.

    The rows are those of `a` as it lies in memory: in a weight's gradient, the axis that is summed over.
    """
    sums_rows = a.dim() == 2 and a.stride(1) != 1
    rows = a.T if sums_rows else a.flatten(0, -2)
    count, sizes = len(rows), _exact_sizes[sums_rows, rows.shape[1], b.shape[1], a.dtype]
    if len(sizes) < EXACT_SIZES:
        sizes.add(count)
    spare = -count % max(16, (1 << count.bit_length() - 1) // _SIZES_IN_AN_OCTAVE)
    if count in sizes or not spare:
        return multiply(a, b)

    def padded(x: Tensor) -> Tensor:
        return torch.cat([x, x.new_zeros(spare, x.shape[1])])

    if sums_rows:
        return multiply(padded(rows).T, padded(b))
    return multiply(padded(rows), b)[:count].unflatten(0, a.shape[:-1])


def _factors(problem: Problem, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    a, b = (x if x.dtype == problem.dtype else x.to(problem.dtype) for x in (a, b))
    return a.mT if problem.transpose_a else a, b.mT if problem.transpose_b else b


def _split_bias(problem: Problem, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """What a library's linear layer can add, and what it cannot."""
    is_linear = len(problem.b.shape) == 2 and problem.out_dtype == problem.dtype
    return (bias, None) if bias is not None and is_linear and bias.shape == problem.b.shape[1:] else (None, bias)


def _finish(problem: Problem, result: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if result.dtype != problem.out_dtype:
        result = result.to(problem.out_dtype)
    if bias is not None:
        result += bias
    return result.contiguous() if out is None else out.copy_(result)
