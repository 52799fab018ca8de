"""The Triton kernels. Each finds its group's rows in `ends`, so the host never has to know them."""

# mypy: allow-untyped-defs
import triton
import triton.language as tl


@triton.jit
def _rows_of(ends, group, rows):
    start = tl.load(ends + group - 1, group > 0, other=0).to(tl.int64)
    return tl.maximum(start, 0), tl.minimum(tl.load(ends + group).to(tl.int64), rows)


@triton.jit
def _tile(matrix, down, across, rows, columns):
    """`matrix` is a pointer and two strides."""
    inside = (down[:, None] < rows) & (across[None, :] < columns)
    return tl.load(matrix[0] + down[:, None] * matrix[1] + across[None, :] * matrix[2], inside, other=0)


@triton.jit(do_not_specialize=["rows"])
def grouped_product(
    x, weights, group_stride, ends, out, rows, inner, columns,
    BLOCK: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The grid is blocks of rows, blocks of columns and groups. A program past its group's rows does nothing."""
    group = tl.program_id(2).to(tl.int64)
    start, end = _rows_of(ends, group, rows)
    start += tl.program_id(0).to(tl.int64) * BLOCK
    if start < end:
        down, across = start + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        weight = (weights[0] + group * group_stride, weights[1], weights[2])
        total = tl.zeros((BLOCK, BLOCK), tl.float32)
        for first in range(0, inner, STEP):
            along = first + tl.arange(0, STEP).to(tl.int64)
            a, b = _tile(x, down, along, end, inner), _tile(weight, along, across, inner, columns)
            total = tl.dot(a, b, total, input_precision=PRECISION)
        inside = (down[:, None] < end) & (across[None, :] < columns)
        tl.store(out + down[:, None] * columns + across[None, :], total, inside)


@triton.jit(do_not_specialize=["rows"])
def grouped_outer_product(
    x, dy, ends, out, group_stride, rows, inner, columns,
    BLOCK: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(2).to(tl.int64)
    start, end = _rows_of(ends, group, rows)
    down = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    across = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(start, end, STEP):
        along = first + tl.arange(0, STEP).to(tl.int64)
        a, b = _tile((x[0], x[2], x[1]), down, along, inner, end), _tile(dy, along, across, end, columns)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    inside = (down[:, None] < inner) & (across[None, :] < columns)
    tl.store(out[0] + group * group_stride + down[:, None] * out[1] + across[None, :] * out[2], total, inside)
