# mypy: ignore-errors
"""The operations of reference.py in Triton. A program handles one block of one row of batch.py's chunk table.

`T0`, `T1`... are the dtypes of the columns. If `ALIGNED`, every size and address is a multiple of 16.
"""

import torch
import triton
import triton.language as tl

TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

kernel = triton.jit(do_not_specialize=["rows"])


@triton.jit
def locate(table, rows, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    """The place of this program's first address in the table, its offsets in the row, and which of them exist."""
    block = tl.program_id(0)
    row, last = rows * 0, rows - 1
    while row < last:
        middle = (row + last) // 2
        is_before = tl.load(table + middle) <= block
        row, last = tl.where(is_before, middle + 1, row), tl.where(is_before, last, middle)
    size = tl.load(table + rows + row)
    if ALIGNED:
        size = tl.multiple_of(size, 16)
    first_block = tl.load(table + row) - (size + (BLOCK - 1)) // BLOCK
    offsets = (block - first_block) * BLOCK + tl.arange(0, BLOCK)
    return table + 2 * rows + row, offsets, offsets < size


@triton.jit
def tensor_at(place, T: tl.constexpr, ALIGNED: tl.constexpr):
    pointer = tl.load(place).to(tl.pointer_type(T))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def read(pointers, mask):
    return tl.load(pointers, mask, other=0).to(tl.float32)


@triton.jit
def adopted(master, copy, T: tl.constexpr):
    return tl.where(master.to(T).to(tl.float32) == copy, master, copy)


@triton.jit
def bias_correction(step, log_beta):
    """1 - beta ** step. Near zero the subtraction would cancel, so a series stands in."""
    x = step * log_beta
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@kernel
def scale(
    table, rows, results, factor, add, BLOCK: tl.constexpr, ALIGNED: tl.constexpr, T0: tl.constexpr, T1: tl.constexpr
):
    place, offsets, mask = locate(table, rows, BLOCK, ALIGNED)
    target = tensor_at(place + rows, T1, ALIGNED) + offsets
    x = read(tensor_at(place, T0, ALIGNED) + offsets, mask)
    y = x * tl.load(factor)
    if add != 0:
        y = read(target, mask) + y
    tl.store(target, y, mask)
    tl.store(results + tl.program_id(0), tl.max(tl.where(tl.abs(x) < float("inf"), 0.0, 1.0)))


@kernel
def sum_of_squares(table, rows, results, factor, BLOCK: tl.constexpr, ALIGNED: tl.constexpr, T0: tl.constexpr):
    place, offsets, mask = locate(table, rows, BLOCK, ALIGNED)
    x = read(tensor_at(place, T0, ALIGNED) + offsets, mask) * tl.load(factor)
    tl.store(results + tl.program_id(0), tl.sum(x * x))


@kernel
def adopt(table, rows, results, BLOCK: tl.constexpr, ALIGNED: tl.constexpr, T0: tl.constexpr, T1: tl.constexpr):
    place, offsets, mask = locate(table, rows, BLOCK, ALIGNED)
    master = tensor_at(place, T0, ALIGNED) + offsets
    copy = tensor_at(place + rows, T1, ALIGNED) + offsets
    tl.store(master, adopted(read(master, mask), read(copy, mask), T1), mask)


# fmt: off
@kernel
def adam(
    table, rows, results, factor, skip,
    lr, rate1, rate2, log_beta1, log_beta2, eps, early_eps, l2, decay_before, decay_after,
    BLOCK: tl.constexpr, ALIGNED: tl.constexpr,
    T0: tl.constexpr, T1: tl.constexpr, T2: tl.constexpr, T3: tl.constexpr, T4: tl.constexpr, T5: tl.constexpr = None,
):
    # fmt: on
    if tl.load(skip) == 0:
        place, offsets, mask = locate(table, rows, BLOCK, ALIGNED)
        parameter = tensor_at(place, T0, ALIGNED) + offsets
        exp_avg = tensor_at(place + 2 * rows, T2, ALIGNED) + offsets
        exp_avg_sq = tensor_at(place + 3 * rows, T3, ALIGNED) + offsets
        step = tl.load(tensor_at(place + 4 * rows, T4, False)).to(tl.float32)
        p, m, v = read(parameter, mask), read(exp_avg, mask), read(exp_avg_sq, mask)
        g = read(tensor_at(place + rows, T1, ALIGNED) + offsets, mask) * tl.load(factor)
        if T5 is not None:
            copy = tensor_at(place + 5 * rows, T5, ALIGNED) + offsets
            p = adopted(p, read(copy, mask), T5)
        if l2 != 0:
            g += l2 * p
        m += rate1 * (g - m)
        v = (1 - rate2) * v + rate2 * g * g
        root_correction2 = tl.sqrt_rn(bias_correction(step, log_beta2))
        step_size = lr * root_correction2 / bias_correction(step, log_beta1)
        p = (p * decay_before - step_size * m / (tl.sqrt_rn(v) + (early_eps + eps * root_correction2))) * decay_after
        tl.store(parameter, p, mask)
        tl.store(exp_avg, m, mask)
        tl.store(exp_avg_sq, v, mask)
        if T5 is not None:
            tl.store(copy, p, mask)
