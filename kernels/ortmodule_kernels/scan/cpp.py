"""Calls scan.cpp. With `y` it is backward, and `b` is the gradient."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import buffers, toolchain

SOURCE = Path(__file__).with_name("scan.cpp").read_text()
_OPERANDS, _LEAST_RUN = 6, 8

_Axis = tuple[int, list[int]]  # its size, and each operand's stride


def refusal(a: Tensor, b: Tensor, start: Tensor | None, reverse: bool, y: Tensor | None = None) -> str | None:
    if not all(x is None or (x.is_cpu and x.dtype == torch.float32) for x in (a, b, start, y)):
        return "not float32 on the CPU"
    fits = a.shape == b.shape and (y is None or y.shape == a.shape) and (start is None or start.shape == a.shape[1:])
    return None if fits and a.numel() else "the sizes differ, or are zero"


def run(a: Tensor, b: Tensor, start: Tensor | None, reverse: bool, y: Tensor | None = None) -> Any:
    start = None if start is None else start.contiguous().expand(a.shape)
    results = [_laid_out_like(b if y is None else y) for _ in range(1 if y is None else 2)]
    *outer, (width, strides) = axes = _merged_axes(operands := [a, b, start, y, *results])
    if set(strides) != {1} or (outer and width < _LEAST_RUN):  # vectors need a run of adjacent elements
        a, b, y = a.contiguous(), b.contiguous(), None if y is None else y.contiguous()
        results = [buffers.empty(a.shape, a.dtype) for _ in results]
        axes = _merged_axes(operands := [a, b, start, y, *results])
    operands += [None] * (_OPERANDS - len(operands))
    descends = reverse != (y is not None)
    fields = [len(a), len(axes)]
    fields += [0 if x is None else x[-1 if descends else 0].data_ptr() for x in operands]
    fields += [0 if x is None else -x.stride(0) if descends else x.stride(0) for x in operands]
    fields += [field for size, strides in axes for field in (size, *strides, *[0] * (_OPERANDS - len(strides)))]
    _kernel()((ctypes.c_int64 * len(fields))(*fields), torch.get_num_threads())
    return results[0] if y is None else tuple(results)


def _laid_out_like(x: Tensor) -> Tensor:
    return buffers.allocator(x.shape, x.dtype, torch.empty_like(x, device="meta").stride())()


def _merged_axes(operands: Sequence[Any]) -> list[_Axis]:
    """The axes after the first, with neighbours merged wherever every operand steps evenly across both."""
    axes: list[_Axis] = []
    for axis, size in enumerate(operands[0].shape):
        strides = [(operands[0] if x is None else x).stride(axis) for x in operands]
        if axes and axes[-1][1] == [size * stride for stride in strides]:
            axes[-1] = axes[-1][0] * size, strides
        elif axis and size > 1:
            axes.append((size, strides))
    return axes or [(1, [1] * len(operands))]


@functools.cache
def _kernel() -> Callable[..., None]:
    return toolchain.function(SOURCE, "scan", ctypes.c_void_p, ctypes.c_int)
