"""Message passing on the CPU, in float32, without a tensor of messages. Rows are along the first axis.

Both functions give None for what they leave to torch: an index outside `[0, rows)`, an empty tensor, no compiler.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from .. import buffers, toolchain

__all__ = ["edge_dots", "prepare", "propagate"]

SOURCE = Path(__file__).with_name("edges.cpp").read_text()
_ADDRESS, _SIZE, _INT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
_ROWS = _ADDRESS, _SIZE, _ADDRESS  # a tensor, its number of rows, and an index into them


def prepare() -> None:
    """Begin to compile in the background."""
    toolchain.start([SOURCE])


def propagate(
    x: Tensor, source: Tensor | None, weight: Tensor | None, target: Tensor | None, rows: int
) -> Tensor | None:
    """`out[target[e]] += weight[e] * x[source[e]]`. An absent index is `e` itself.

    `weight[e]` has the first axes of a row, and then axes of size one.
    """
    edges = len(x if source is None else source)
    if not (edges and rows and x.numel() and (functions := _functions())):
        return None
    x, source, weight, target = x.contiguous(), _dense(source), _dense(weight), _dense(target)
    heads = 1 if weight is None else weight.numel() // edges
    out = buffers.empty((rows, *x.shape[1:]), x.dtype)
    given = x.data_ptr(), len(x), _address(source), _address(weight), _address(target), out.data_ptr(), rows
    return out if functions[0](*given, edges, heads, x.numel() // len(x) // heads, torch.get_num_threads()) else None


def edge_dots(a: Tensor, a_index: Tensor, b: Tensor, b_index: Tensor, shape: Sequence[int]) -> Tensor | None:
    """`a[a_index] * b[b_index]`, summed to the `shape` of a weight."""
    if not (len(a_index) and a.numel() and b.numel() and (functions := _functions())):
        return None
    a, a_index, b, b_index = a.contiguous(), a_index.contiguous(), b.contiguous(), b_index.contiguous()
    out, heads = buffers.empty(shape, a.dtype), math.prod(shape[1:])
    given = a.data_ptr(), len(a), a_index.data_ptr(), b.data_ptr(), len(b), b_index.data_ptr(), out.data_ptr()
    return out if functions[1](*given, len(out), heads, a.numel() // len(a) // heads, torch.get_num_threads()) else None


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


@functools.cache
def _functions() -> tuple[Callable[..., bool], ...]:
    arguments = {"propagate": (*_ROWS, *[_ADDRESS] * 3, _SIZE), "edge_dots": (*_ROWS, *_ROWS, _ADDRESS)}
    try:
        return tuple(
            toolchain.function(SOURCE, name, *own, *[_SIZE] * 3, _INT, returns=ctypes.c_bool)
            for name, own in arguments.items()
        )
    except toolchain.Unavailable:
        return ()
