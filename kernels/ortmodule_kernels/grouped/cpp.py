"""Calls grouped.cpp."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from .. import buffers, toolchain

_NOT_ASCENDING, _NO_MEMORY = 1, 2


def source(dtype: torch.dtype) -> str:
    return f"#define OPERAND {toolchain.CPP_TYPES[dtype]}\n{Path(__file__).with_name('grouped.cpp').read_text()}"


def refusal(a: Tensor, b: Tensor, ends: Tensor) -> str | None:
    if not (a.is_cpu and a.dtype == b.dtype and a.dtype in toolchain.CPP_TYPES):
        return "not float32 or one 16-bit type on the CPU"
    fits = (len(ends), a.shape[1]) == b.shape[:2] if b.dim() == 3 else len(a) == len(b)
    return None if fits else "the sizes do not fit"


def product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    weights, out = _with_unit_stride(weights), buffers.empty((len(x), weights.shape[2]), x.dtype)
    return _run(_with_unit_stride(x), weights, out, ends, len(x), weights.stride(0))


def outer_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    out = buffers.empty((len(ends), a.shape[1], b.shape[1]), a.dtype)
    return _run(_with_unit_stride(a).T, _with_unit_stride(b), out, ends, len(a), out.stride(0))


def _with_unit_stride(x: Tensor) -> Tensor:
    return x if 1 in x.stride()[-2:] else x.clone(memory_format=torch.contiguous_format)


def _run(a: Tensor, b: Tensor, out: Tensor, ends: Tensor, rows: int, step: int) -> Tensor:
    matrices = (field for x in (a, b, out) for field in (x.data_ptr(), *x.stride()[-2:], x.element_size()))
    fields = len(ends), rows, out.dim() == 3, *out.shape[-2:], a.shape[1], *matrices, step
    ends = ends.long().contiguous()
    outcome = _kernel(a.dtype)((ctypes.c_int64 * len(fields))(*fields), ends.data_ptr(), torch.get_num_threads())
    if outcome == _NOT_ASCENDING:
        raise RuntimeError(f"the offsets of a grouped product must ascend from zero, but are {ends.tolist()}")
    if outcome == _NO_MEMORY:
        raise MemoryError("no memory is left for the workspace of a grouped product")
    return out


@functools.cache
def _kernel(dtype: torch.dtype) -> Callable[..., int]:
    arguments = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
    return toolchain.function(source(dtype), "grouped", *arguments, returns=ctypes.c_int)
