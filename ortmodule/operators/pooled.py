"""Large copies on the CPU go to the arena. In new memory their page faults would cost more than the copying."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from ortmodule.operators.table import kernel
from ortmodule.operators.views import concat, copy, reshape
from ortmodule_kernels import buffers


@kernel("Reshape", fast=True)
def reshape_pooled(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    if not allowzero:
        return reshape(x, shape)
    if x.is_contiguous() or not _is_large(x) or -1 in shape or _can_view(x, shape):
        return x.reshape(shape)
    y = buffers.empty(shape, x.dtype)
    y.view(x.shape).copy_(x)
    return y


@kernel("ortmodule::Copy", fast=True)
def copy_pooled(x: Tensor, *, order: list[int] | None = None) -> Tensor:
    return copy(x, order=order) if order is None or not _is_large(x) else _empty(x.shape, x.dtype, order).copy_(x)


@kernel("Concat", fast=True)
def concat_pooled(*parts: Tensor, axis: int) -> Tensor:
    first, order = parts[0], list(range(parts[0].dim()))
    if not _is_large(first) or any((x.dtype, x.dim()) != (first.dtype, first.dim()) for x in parts):
        return concat(*parts, axis=axis)
    if len(order) in (4, 5) and any(x.stride(1) == 1 for x in parts):  # torch tells whether they are channels-last
        if not all(not x.is_contiguous() and x.movedim(1, -1).is_contiguous() for x in parts):
            return concat(*parts, axis=axis)
        order.append(order.pop(1))
    shape = list(first.shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    return torch.cat(parts, axis, out=_empty(shape, first.dtype, order))


def _is_large(x: Tensor) -> bool:
    return x.is_cpu and x.layout == torch.strided and x.nbytes >= buffers.MIN_BYTES


def _empty(shape: Sequence[int], dtype: torch.dtype, order: list[int]) -> Tensor:
    return buffers.allocator(shape, dtype, torch.empty_permuted(shape, order, device="meta").stride())()


def _can_view(x: Tensor, shape: list[int]) -> bool:
    """Whether an axis of `shape` ends wherever the elements of `x` stop being evenly spaced."""
    ends, count, next_stride = set(itertools.accumulate(reversed(shape), operator.mul, initial=1)), 1, 0
    for size, stride in zip(reversed(x.shape), reversed(x.stride())):
        if size > 1:
            if stride != next_stride and count not in ends:
                return False
            count, next_stride = count * size, stride * size
    return True
