"""Calls product.cpp: turns the strides of a problem into the plan that it reads."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from .. import buffers, toolchain
from .problem import Operand, Problem

_BATCH_AXES = 3

_Axis = tuple[int, tuple[int, ...]]  # its size, and the strides of a, b, bias and out along it


def source(dtype: torch.dtype) -> str:
    return f"#define OPERAND {toolchain.CPP_TYPES[dtype]}\n{Path(__file__).with_name('product.cpp').read_text()}"


def refusal(problem: Problem, *tensors: Tensor | None) -> str | None:
    return (problem.launch or _Launch.attach(problem)).refusal


def can_choose_rows(problem: Problem) -> bool:
    return refusal(problem) is None and problem.launch.has_lines


def run(
    problem: Problem, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, rows: Tensor | None = None
) -> Tensor:
    """`rows` are the only ones of `a`, before its transpose, that are read. They ascend, and lie side by side."""
    launch = problem.launch or _Launch.attach(problem)
    if launch.copies_a:
        a = (a.mT if problem.transpose_a else a).contiguous()
    if launch.copies_b:
        b = (b.mT if problem.transpose_b else b).contiguous()
    if launch.bias_shape and bias is not None:
        bias = bias.expand(launch.bias_shape).contiguous()
    if out is None:
        out = launch.allocate()
    addend = None if bias is None else bias.data_ptr()
    chosen, count = (None, 0) if rows is None else (rows.data_ptr(), len(rows))
    if not _kernel(problem.factor_dtype)(
        launch.plan, a.data_ptr(), b.data_ptr(), addend, out.data_ptr(), chosen, count, torch.get_num_threads()
    ):
        raise MemoryError("no memory is left for the workspace of a matrix product")
    return out


@functools.cache
def _kernel(dtype: torch.dtype) -> Callable[..., bool]:
    arguments = *[ctypes.c_void_p] * 6, ctypes.c_int64, ctypes.c_int
    return toolchain.function(source(dtype), "product", *arguments, returns=ctypes.c_bool)


class _Launch:
    @classmethod
    def attach(cls, problem: Problem) -> "_Launch":
        problem.launch = cls(problem)
        return problem.launch

    def __init__(self, problem: Problem) -> None:
        self.refusal = problem.refusal
        if self.refusal:
            return
        shape, a, b = problem.shape, problem.a, problem.b
        out = problem.out or Operand(shape, (), problem.out_dtype).contiguous()
        bias = problem.bias or out
        if not out.by_row:
            self.refusal = "the columns of the result are not adjacent"
            return
        self.bias_shape = None  # to copy it to
        if shape[-1] > 1 and bias.broadcast_strides(len(shape))[-1] != 1:
            self.bias_shape = (*bias.shape[:-1], shape[-1])
            bias = bias._replace(shape=self.bias_shape).contiguous()
        # Rows that do not line up would make many small products of one large one.
        scattered = len(b.shape) == 2 and len(_merged_axes(shape, a, b, out, out)) > 1
        self.copies_a, self.copies_b = scattered or not _has_unit_stride(a), not _has_unit_stride(b)
        a, b = a.contiguous() if self.copies_a else a, b.contiguous() if self.copies_b else b

        *batch, (rows, (a_row, _, bias_row, out_row)) = _merged_axes(shape, a, b, bias, out)
        if len(batch) > _BATCH_AXES:
            self.refusal = f"more than {_BATCH_AXES} batch axes"
            return
        is_one_matrix = not (batch or self.copies_a or self.copies_b) and min(a.shape[-1], shape[-1], rows) > 1
        has_columns = a_row == 1 and not a.by_row and b.by_row
        self.has_lines = is_one_matrix and (has_columns if problem.transpose_a else a.by_row and a_row != 1)
        batch[:0] = [(1, (0, 0, 0, 0))] * (_BATCH_AXES - len(batch))
        matrices = [
            (a, (a_row, 1) if a.by_row else (1, a.strides[-1])),
            (b, (b.strides[-2], 1) if b.by_row else (1, b.strides[-1])),
            (bias, (bias_row, 1)),
            (out, (out_row, 1)),
        ]
        fields = [*(size for size, _ in batch), rows, shape[-1], a.shape[-1]]
        for index, (operand, matrix_strides) in enumerate(matrices):
            fields += [*(strides[index] for _, strides in batch), *matrix_strides, operand.dtype.itemsize]
        self.allocate = buffers.allocator(shape, problem.out_dtype)
        self.plan = (ctypes.c_int64 * len(fields))(*fields)


def _has_unit_stride(operand: Operand) -> bool:
    return operand.by_row or operand.strides[-2] == 1


def _merged_axes(shape: tuple[int, ...], a: Operand, b: Operand, bias: Operand, out: Operand) -> list[_Axis]:
    """The batch axes and then the rows, with neighbours merged wherever every operand steps evenly across both."""
    a_strides, b_strides, bias_strides, out_strides = (x.broadcast_strides(len(shape)) for x in (a, b, bias, out))
    *batch, rows = zip(shape[:-1], zip(a_strides, (*b_strides[:-2], 0), bias_strides, out_strides))
    axes: list[_Axis] = [rows]
    for size, strides in reversed(batch):
        inner_size, inner_strides = axes[0]
        if inner_size == 1 and strides[1] == 0 and a.by_row:
            axes[0] = size, strides
        elif strides == tuple(inner_size * stride for stride in inner_strides) and inner_size > 1:
            axes[0] = size * inner_size, inner_strides
        elif size > 1:
            axes.insert(0, (size, strides))
    return axes
