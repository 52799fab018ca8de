"""Products by a matrix as one call of cuBLAS, which adds the bias or the running sum and widens the result."""

import functools
from typing import Any

import torch
from torch import Tensor

from .problem import Problem

DEVICE_TYPE = "cuda"


def accepts(problem: Problem) -> bool:
    return (
        problem.device.type == DEVICE_TYPE
        and len(problem.b.shape) == 2
        and bool(problem.shape)
        and 0 not in problem.shape
    )


def run(problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor | None:
    """`a` and `b` are cast and transposed already. None if one call cannot do it."""
    widens = problem.out_dtype != problem.dtype
    if widens and not (problem.out_dtype == torch.float32 and _can_widen(problem.device, problem.dtype)):
        return None
    if out is not None and not (
        (bias is None or out is bias) and out.is_contiguous() and out.dtype == problem.out_dtype
    ):
        return None
    rows = a.flatten(0, -2)
    options: dict[str, Any] = {"out_dtype": problem.out_dtype} if widens else {}
    if bias is None and out is not None:
        torch.mm(rows, b, **options, out=out.flatten(0, -2))
        return out
    if bias is None:
        result = torch.mm(rows, b, **options)
    elif bias.dtype != problem.out_dtype:
        return None
    elif out is not None:
        total = out.flatten(0, -2)
        torch.addmm(total, rows, b, **options, out=total)
        return out
    elif not widens and bias.shape in (problem.shape, problem.shape[-1:]):
        result = torch.addmm(bias.flatten(0, -2) if bias.dim() > 2 else bias, rows, b)
    else:
        return None
    return result.view(problem.shape) if a.dim() > 2 else result


def _can_widen(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype == torch.float16:
        return not torch.version.hip and not torch.backends.cuda.matmul.allow_fp16_accumulation
    return dtype == torch.bfloat16 and _widens_bfloat16(device)


@functools.cache
def _widens_bfloat16(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_properties(device).major >= 8
