"""What generated Triton kernels call. Importing this file imports triton."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ..rng_triton import keep_mask

__all__ = ["column_sums", "keep_mask", "largest", "round_to_bfloat16", "round_to_float16", "tanh", "tl", "triton"]


@triton.jit
def round_to_bfloat16(x):
    """By its bits, because the interpreter's conversion does not round to even."""
    bits = x.to(tl.uint32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def round_to_float16(x):
    return x.to(tl.float16).to(tl.float32)


@triton.jit
def tanh(x):
    """The exponential form cancels near zero, where the series is exact to float32."""
    s = x * x
    series = x * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
    far = 1 - 2 / (tl.exp(2 * tl.abs(x)) + 1)  # for a negative x, the sum would round the tail away
    return tl.where(s < 0.0625, series, tl.where(x < 0, -far, far))


@triton.jit
def column_sums(matrix, rows, columns, column, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, rows, ROWS):
        row = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        total += tl.load(matrix + row * columns + column[None, :], (row < rows) & (column[None, :] < columns), 0.0)
    return tl.sum(total, 0)


@triton.jit
def largest(x):
    """Of each row; unlike `tl.max`, NaN if any element is."""
    return tl.where(tl.sum((x != x).to(tl.int32), 1, keep_dims=True) > 0, float("nan"), tl.max(x, 1, keep_dims=True))
