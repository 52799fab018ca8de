"""Launches the tiled C++ kernel of `tiled.cpp`."""

import ctypes
import functools
import itertools
import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from .. import buffers, toolchain
from .problem import Gradients, Problem, compact, empty_heads, empty_stats, unit_stride

_ELEMENTS = {torch.float32: "float", torch.bfloat16: "simd::bf16", torch.float16: "simd::f16"}
_CALL = struct.Struct("@" + 12 * "P4q" + "2P12qQ5d")  # `Call` in tiles.h
_FILES = "products.h", "tiles.h", "tiled.cpp"
_TILE = 64

takes_spans = True


def refusal(problem: Problem, bias_needs_grad: bool) -> str | None:
    if not problem.q.is_cpu:
        return "the tensors are not on the CPU"
    return None if problem.q.dtype in _ELEMENTS else f"it does not compute in {problem.q.dtype}"


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    q, batch = problem.q, problem.scores_shape[0]
    out, stats = empty_heads((*q.shape[:3], problem.v.shape[3]), q.dtype, q.device), empty_stats(q)
    splits = _shares(batch * problem.k.shape[1], _blocks(problem) * q.shape[1] // problem.k.shape[1])
    _launch("forward", problem, [out, stats, *[None] * 5], batch, splits)
    return out, stats


def backward(problem: Problem, grad_out: Tensor, out: Tensor, stats: Tensor, bias_needs_grad: bool) -> Gradients:
    q, k, v, bias = problem[:4]
    batch, heads, queries, keys = problem.scores_shape
    parts, head_tasks, blocks, dbias = batch, k.shape[1], _blocks(problem) * heads // k.shape[1], None
    if bias_needs_grad and bias is not None and bias.shape[2] > 1:  # splits own different rows of it
        if bias.shape[1] == 1:
            head_tasks, blocks = 1, _blocks(problem)
        parts = batch if bias.shape[0] > 1 else _shares(head_tasks, batch)
        dbias = buffers.empty((parts, bias.shape[1], queries, keys), torch.float32).zero_()
    splits = _shares(parts * head_tasks, blocks)
    if bias_needs_grad and dbias is None:
        dbias = torch.zeros((splits, batch, heads, 1, keys), dtype=torch.float32, device=q.device)
    dq = problem.empty_gradient(0)
    dk, dv = map(problem.empty_gradient, (1, 2)) if splits == 1 else (_partial_sums(x, splits) for x in (k, v))
    tensors = [unit_stride(out), unit_stride(stats), unit_stride(grad_out), dq, dk, dv, dbias]
    _launch("backward", problem, tensors, parts, splits)
    if splits > 1:
        dk, dv = (x.transpose(2, 3).sum(0).transpose(1, 2).to(q.dtype) for x in (dk, dv))
    return dq, dk, dv, dbias if dbias is None or dbias.dim() == 4 else dbias.sum(0)


def _partial_sums(x: Tensor, splits: int) -> Tensor:
    return empty_heads((splits * x.shape[0], *x.shape[1:]), torch.float32, x.device).unflatten(0, (splits, -1))


@functools.cache
def source(dtype: torch.dtype) -> str:
    files = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in _FILES)
    return "\n".join([f"#define OPERAND {_ELEMENTS[dtype]}", *files])


@functools.cache
def _entry(name: str, dtype: torch.dtype) -> "ctypes._NamedFuncPointer":
    function = toolchain.load(source(dtype))[name]
    function.argtypes, function.restype = [ctypes.c_char_p, ctypes.c_void_p], ctypes.c_int64
    return function


def _blocks(problem: Problem) -> int:
    return -(-problem.scores_shape[2] // _TILE)


def _shares(tasks: int, most: int) -> int:
    """Into how many to cut each of some tasks, where whole ones would leave threads idle."""
    threads = torch.get_num_threads()
    return min(threads // math.gcd(tasks, threads), -(-2 * threads // tasks), most)


def _launch(name: str, problem: Problem, tensors: list[Tensor | None], parts: int, splits: int) -> None:
    q, k, v, bias, keep, seed, options = problem[:7]
    batch, heads, queries, keys = problem.scores_shape
    masks = [
        None if x is None else _whole_rows(x, keys) for x in (bias if bias is None else compact(bias).float(), keep)
    ]
    operands = [unit_stride(q), unit_stride(k), unit_stride(v), *masks, *tensors]
    tables = problem.tables
    threads = torch.get_num_threads() if parts * k.shape[1] * splits > 1 else 1
    call = _CALL.pack(
        *itertools.chain.from_iterable(map(_view, operands)),
        *(0 if table is None else table.data_ptr() for table in tables),
        *(batch, heads, k.shape[1], queries, keys, q.shape[3], v.shape[3], *problem.reach),
        *(parts, splits, threads, seed),
        *(problem.scale, options.softcap or 0, options.fill, problem.empty_row_log_sum, options.dropout),
    )
    kernel = _entry(name, q.dtype)
    scratch = buffers.empty((kernel(call, None),), torch.uint8)
    kernel(call, scratch.data_ptr())


def _whole_rows(mask: Tensor, keys: int) -> Tensor:
    return unit_stride(mask if mask.shape[3] == keys else mask.expand(-1, -1, -1, keys))


def _view(x: Tensor | None) -> tuple[int, ...]:
    """A fifth dimension, in front, has a tensor for each split."""
    if x is None:
        return 0, 0, 0, 0, 0
    shape, stride = x.shape, x.stride()
    split = stride[0] if len(shape) == 5 else 0
    return x.data_ptr(), split, stride[-4] * (shape[-4] > 1), stride[-3] * (shape[-3] > 1), stride[-2] * (shape[-2] > 1)
