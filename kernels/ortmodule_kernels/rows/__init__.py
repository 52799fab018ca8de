"""The rows of a tensor that are not zero: finding them, taking them out and putting them back.

A row runs along the last axis, and rows are numbered through all the other axes.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import buffers, toolchain

__all__ = ["fill_others", "nonzero_rows", "prepare", "spread", "take"]

SOURCE = Path(__file__).with_name("rows.cpp").read_text()
_ADDRESS, _SIZE, _INT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int


def prepare() -> None:
    """Begin to compile in the background."""
    toolchain.start([SOURCE])


def nonzero_rows(x: Tensor, most: float = 1.0) -> Tensor | None:
    """The numbers of the rows with anything but zeros in them, NaN included, in order.

    None if they are more than the share `most` of all rows, or cannot be found cheaply: the search leaves each row at
    its first number that is not zero, which takes a C++ kernel and rows that are evenly spaced.
    """
    if not _is_native(x) or not x.numel() or not (x.is_contiguous() or _has_even_rows(x)):
        return None
    matrix = x.view(-1, x.shape[-1])
    found = torch.empty(len(matrix), dtype=torch.int64, device="cpu")
    layout = *matrix.shape, matrix.stride(0), x.element_size()
    count = _find()(matrix.data_ptr(), *layout, found.data_ptr(), torch.get_num_threads())
    return found[:count] if count <= most * len(matrix) else None


def take(x: Tensor, rows: Tensor) -> Tensor:
    """The chosen rows as a new matrix."""
    out = buffers.empty((len(rows), x.shape[-1]), x.dtype, x.device)
    return torch.index_select(x.flatten(0, -2), 0, rows, out=out)


def spread(
    few: Tensor, rows: Tensor, shape: Sequence[int], addend: Tensor | None = None, in_place: bool = False
) -> Tensor:
    """`addend`, or else zeros, in `shape`, with `few` added to the ascending `rows`. `in_place` may reuse `addend`."""
    if addend is not None and in_place and addend.is_contiguous():
        out = addend
    else:
        out = buffers.empty(shape, few.dtype, few.device)
    if _is_native(few) and out.numel():
        _launch_spread(few.contiguous(), rows.contiguous(), addend, out)
    else:
        filled = out.zero_() if addend is None else out.copy_(addend)
        filled.view(math.prod(shape[:-1]), shape[-1]).index_add_(0, rows, few)
    return out


def fill_others(out: Tensor, rows: Tensor, addend: Tensor | None) -> None:
    """Write `addend`, or else zeros, to all but the ascending `rows` of a contiguous result of our own kernels."""
    _launch_spread(None, rows, addend, out)


def _launch_spread(few: Tensor | None, rows: Tensor, addend: Tensor | None, out: Tensor) -> None:
    matrix = out.view(-1, out.shape[-1])
    if addend is not None:
        addend = addend.to(out.dtype).expand(out.shape).reshape(matrix.shape)
        addend = addend if addend.stride(1) == 1 else addend.contiguous()
    given = (None, 0) if addend is None else (addend.data_ptr(), addend.stride(0))
    chosen = None if few is None else few.data_ptr(), rows.data_ptr(), len(rows)
    _spread(out.dtype)(*chosen, *given, out.data_ptr(), *matrix.shape, torch.get_num_threads())


def _is_native(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in toolchain.CPP_TYPES and x.layout == torch.strided and _compiles()


def _has_even_rows(x: Tensor) -> bool:
    axes = [(size, stride) for size, stride in zip(x.shape[:-1], x.stride()) if size > 1]
    return x.stride(-1) == 1 and all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))


@functools.cache
def _compiles() -> bool:
    try:
        toolchain.load(SOURCE)
    except toolchain.Unavailable:
        return False
    return True


@functools.cache
def _find() -> Callable[..., int]:
    return toolchain.function(SOURCE, "find_rows", _ADDRESS, *[_SIZE] * 3, _INT, _ADDRESS, _INT, returns=_SIZE)


@functools.cache
def _spread(dtype: torch.dtype) -> Callable[..., Any]:
    arguments = _ADDRESS, _ADDRESS, _SIZE, _ADDRESS, _SIZE, _ADDRESS, _SIZE, _SIZE, _INT
    return toolchain.function(SOURCE, f"spread_{toolchain.CPP_TYPES[dtype]}", *arguments)
