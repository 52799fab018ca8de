"""Everything about a matrix product that follows from its operands' metadata, worked out once for each signature."""

import math
from typing import Any, NamedTuple

import torch

from ..choice import bucket
from ..toolchain import CPP_TYPES

SAMPLE_SIDE = 500  # larger products are all timed at about this size


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def transposed(self) -> "Operand":
        return Operand(_swap_last(self.shape), _swap_last(self.strides), self.dtype)

    def contiguous(self) -> "Operand":
        return self._replace(strides=tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))))

    def broadcast_strides(self, rank: int) -> tuple[int, ...]:
        own = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides))
        return (0,) * (rank - len(own)) + own

    @property
    def by_row(self) -> bool:
        """Whether the elements of a row are adjacent."""
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1


class Problem:
    """`a @ b + bias`. Its operands `a` and `b` are described after their transposes."""

    def __init__(
        self,
        device: torch.device,
        transpose_a: bool,
        transpose_b: bool,
        dtype: torch.dtype | None,
        out_dtype: torch.dtype | None,
        *metadata: Any,
    ) -> None:
        a, b, self.bias, self.out = (
            None if shape is None else Operand(tuple(shape), strides, element)
            for shape, strides, element in zip(metadata[::3], metadata[1::3], metadata[2::3])
        )
        assert a is not None and b is not None
        if dtype is None and a.dtype != b.dtype:
            raise RuntimeError(f"a matrix product needs operands of one dtype, but got {a.dtype} and {b.dtype}")
        self.device, self.transpose_a, self.transpose_b = device, transpose_a, transpose_b
        self.a, self.b = a.transposed() if transpose_a else a, b.transposed() if transpose_b else b
        self.dtype = dtype or a.dtype
        self.out_dtype = self.out.dtype if self.out else out_dtype or self.dtype
        # A product of two bfloat16 numbers is exact in float32, so a kernel that sums in float32 need not widen them.
        is_narrow = a.dtype == b.dtype == torch.bfloat16 and self.dtype == torch.float32
        self.factor_dtype = torch.bfloat16 if is_narrow else self.dtype
        self.shape = self._result_shape()
        self.refusal = self._refusal()
        self.size_class = self._size_class() if self.refusal is None else None
        self.launch: Any = None  # kept here by the native kernel

    def _result_shape(self) -> tuple[int, ...]:
        """Empty if the operands are not matrices that fit; ATen then has the answer, or the error."""
        a, b = self.a.shape, self.b.shape
        if len(a) < 2 or len(b) < 2 or a[-1] != b[-2]:
            return ()
        rank = max(len(a), len(b))
        a, b, bias = ((1,) * (rank - len(shape)) + shape for shape in (a, b, self.bias.shape if self.bias else ()))
        if any(x != y and 1 not in (x, y) for x, y in zip(a[:-2], b[:-2])):
            return ()
        shape = (*(x if y == 1 else y for x, y in zip(a[:-2], b[:-2])), a[-2], b[-1])
        fits = len(bias) == rank and all(x in (1, size) for x, size in zip(bias, shape))
        return shape if fits and (self.out is None or self.out.shape == shape) else ()

    def _refusal(self) -> str | None:
        """Why only ATen can compute this, if so."""
        if self.device.type != "cpu":
            return "not on the CPU"
        if not self.shape or 0 in self.shape or 0 in self.a.shape:
            return "not a product of non-empty matrices"
        types = {self.out_dtype, *(operand.dtype for operand in (self.a, self.b, self.bias) if operand)}
        if self.dtype not in CPP_TYPES or types - {self.factor_dtype, torch.float32}:
            return "not float32, or float32 mixed with one 16-bit type"
        return None

    @property
    def sample_sizes(self) -> tuple[int, int, int, int]:
        """Batch, rows, depth and columns of a product of this kind that is cheap to time."""
        batch, rows = math.prod(self.shape[:-2]), self.shape[-2]
        if len(self.b.shape) == 2:
            batch, rows = 1, batch * rows
        side = int(SAMPLE_SIDE * max(1, torch.get_num_threads() / 4) ** (1 / 3))
        m, k, n = (min(size, side) for size in (rows, self.a.shape[-1], self.shape[-1]))
        return min(batch, max(2, side**2 // (m * k + k * n + m * n))), m, k, n

    def _size_class(self) -> str:
        batch, *sides = self.sample_sizes
        layouts = [(operand.dtype, operand.by_row) for operand in (self.a, self.b)]
        return repr((self.dtype, self.out_dtype, layouts, batch > 1, [bucket(side) for side in sides]))


def _swap_last(sizes: tuple[int, ...]) -> tuple[int, ...]:
    if len(sizes) < 2:
        raise RuntimeError("only a matrix, or a batch of them, can be transposed for a product")
    return (*sizes[:-2], sizes[-1], sizes[-2])
