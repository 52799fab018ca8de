"""Interpolation, average pooling and padding by reflection or replication, with their gradients.

Each multiplies an image by one sparse matrix along its height and by another along its width, and its gradient by their
transposes. ATen itself gives the matrices, as what it makes of an identity.
"""

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from ctypes import c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import toolchain
from ..choice import Choice, random_like
from .layout import empty_channels_last, with_adjacent_channels
from .native import cpp_refusal, cpp_source, image_class, sample_count, threads_for

LONGEST_SIDE = 2048  # of an image whose identity is quick to make


class Method(NamedTuple):
    operator: str  # of ATen
    down: tuple[
        float, ...
    ] = ()  # along that axis: a pool's size, stride and padding; two paddings; or any scale factor
    across: tuple[float, ...] = ()
    flags: tuple[bool, ...] = ()

    def apply(self, x: Tensor, size: Sequence[int]) -> Tensor:
        operator, by_axis = getattr(torch.ops.aten, self.operator), list(zip(self.down, self.across))
        if "upsample" in self.operator:
            return operator.vec(x, None if by_axis else size, *self.flags, by_axis[0] if by_axis else None)
        if "pad" in self.operator:
            return operator(x, self.across + self.down)
        return operator(x, *by_axis, *self.flags) if by_axis else operator(x, size)

    def along(self, axis: int) -> "Method":
        """For images of one column, with what `self` does along its first or second axis."""
        untouched = (0, 0) if "pad" in self.operator else (1, 1, 0)[: len(self.down)]
        return self._replace(down=(self.down, self.across)[axis], across=untouched)


def _aten_forward(x: Tensor, method: Method, size: Sequence[int]) -> Tensor:
    """`size` is the height and width of what is returned."""
    return method.apply(x, size)


def _aten_backward(grad: Tensor, method: Method, size: Sequence[int]) -> Tensor:
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        x = grad.new_zeros((*grad.shape[:2], *size), requires_grad=True)
        return torch.autograd.grad(method.apply(x, grad.shape[2:]), x, grad, create_graph=is_recorded)[0]


def _size_class(images: Tensor, method: Method, _: Sequence[int]) -> Hashable:
    return image_class(images), method


def _sample(images: Tensor, *others: Any) -> Any:
    return (random_like(images[: sample_count(images)]), *others), {}


def _sides(backward: bool, images: Tensor, size: Sequence[int]) -> list[tuple[int, int]]:
    """Before and after the operator, along each axis."""
    return list(zip(size, images.shape[2:]) if backward else zip(images.shape[2:], size))


def _refusal(backward: bool, images: Tensor, method: Method, size: Sequence[int]) -> str | None:
    scales = method.down + method.across if "upsample" in method.operator else ()
    for scale, (before, after) in zip(scales, _sides(backward, images, size)):
        if after in (before, 2 * before) and scale * before != after:
            return "some of ATen's kernels ignore such a scale, and others do not"
    return cpp_refusal(images) or (None if max(*images.shape[2:], *size) <= LONGEST_SIDE else "too long a side")


def _cpp(backward: bool, images: Tensor, method: Method, size: Sequence[int]) -> Tensor:
    sides = _sides(backward, images, size)
    down, across = (_matrix(method.along(axis), *each, backward) for axis, each in enumerate(sides))
    images, result = with_adjacent_channels(images), empty_channels_last((*images.shape[:2], *size), images.dtype)
    source = images.data_ptr(), _Strides(images.stride(0), *images.stride()[2:])
    target = result.data_ptr(), *result.shape[:2], threads_for(images.numel() + result.numel())
    _kernel(images.dtype)(down.description, across.description, *source, *target)
    return result


forward = Choice("resample", _aten_forward, _size_class, _sample, may_draw=False)
backward = Choice("resample_gradient", _aten_backward, _size_class, _sample, may_draw=False)
for _choice, _backward in (forward, False), (backward, True):
    _choice.candidate("cpp", functools.partial(_refusal, _backward))(functools.partial(_cpp, _backward))


class _Strides(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in ("sample", "row", "pixel"))


class _Matrix(NamedTuple):
    description: ctypes.Array[c_int64]  # `Matrix` of resample.cpp
    tensors: tuple[Tensor, ...]  # that it points to


@functools.lru_cache(maxsize=1024)
def _matrix(method: Method, before: int, after: int, transposed: bool) -> _Matrix:
    with torch.autocast("cpu", enabled=False):
        identity = torch.eye(before, dtype=torch.float32, device="cpu")
        responses = method.apply(identity[None, :, :, None], (after, 1)).reshape(before, after)
    dense = responses if transposed else responses.T
    rows, columns = dense.nonzero(as_tuple=True)
    starts = torch.searchsorted(rows.contiguous(), torch.arange(len(dense) + 1, device="cpu"))
    tensors = starts, columns.contiguous(), dense[rows, columns]
    return _Matrix((c_int64 * 4)(len(dense), *(tensor.data_ptr() for tensor in tensors)), tensors)


@functools.cache
def _kernel(dtype: torch.dtype) -> Callable[..., None]:
    code = cpp_source("resample.cpp", dtype)
    return toolchain.function(code, "resample", *[c_void_p] * 3, _Strides, c_void_p, c_int64, c_int64, c_int)
