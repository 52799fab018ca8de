"""Launches the Triton kernels of `flash_kernels.py`."""

import contextlib
import functools
import importlib.util
import math
import os
from typing import Any

import torch
from torch import Tensor

from .. import rng
from .problem import Gradients, Problem, empty_heads, empty_stats

LARGEST_HEAD = 256

# Bytes in a padded head -> (rows that a program owns, rows of each tile that it visits, warps, pipeline stages).
# Chosen from the compiler's reports, to fit shared memory and spill few registers; not tuned on a device.
_Tiles = dict[int, tuple[int, int, int, int]]
_FORWARD_TILES: _Tiles = {128: (128, 64, 8, 2), 256: (64, 32, 4, 2), 512: (32, 32, 8, 1), 1024: (16, 16, 8, 1)}
_BACKWARD_TILES: _Tiles = {128: (64, 32, 4, 2), 256: (32, 32, 4, 1), 512: (32, 16, 8, 1), 1024: (16, 16, 8, 1)}


def refusal(problem: Problem, bias_needs_grad: bool) -> str | None:
    q, bias = problem.q, problem.bias
    if not _triton_is_installed():
        return "triton is not installed"
    if not (q.is_cuda or (q.is_cpu and _interpreting())):
        return "it needs a GPU, or TRITON_INTERPRET=1"
    if q.is_cuda and torch.version.hip is None and _capability(q.device) < (8, 0):
        return "it needs compute capability 8.0"
    if q.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it does not compute in {q.dtype}"
    if max(q.shape[3], problem.v.shape[3]) > LARGEST_HEAD:
        return f"its heads hold at most {LARGEST_HEAD} values"
    shared_bias = bias_needs_grad and bias is not None and bias.shape != problem.scores_shape
    if shared_bias and q.is_cuda and torch.are_deterministic_algorithms_enabled():
        return "it sums the gradient of a broadcast bias in no fixed order"
    return None


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    q = problem.q
    out, stats = empty_heads((*q.shape[:3], problem.v.shape[3]), q.dtype, q.device), empty_stats(q)
    _launch("forward", problem, q, _FORWARD_TILES, _view(out), stats, problem.empty_row_log_sum)
    return out, stats


def backward(problem: Problem, grad_out: Tensor, out: Tensor, stats: Tensor, bias_needs_grad: bool) -> Gradients:
    q, k, v, bias = problem[:4]
    dq, dk, dv = (empty_heads(x.shape, q.dtype, q.device) for x in (q, k, v))
    dbias = stats.new_zeros(bias.shape) if bias_needs_grad and bias is not None else None
    delta, drowned_heads = stats.new_empty(q.shape[:3]), stats.new_zeros(q.shape[:2], dtype=torch.int32)
    shared = _view(grad_out), stats.contiguous(), delta, drowned_heads
    _launch("backward_queries", problem, q, _BACKWARD_TILES, *shared, _view(out), _view(dq), _view(dbias))
    _launch("backward_keys", problem, k, _BACKWARD_TILES, *shared, _view(dk), _view(dv))
    return dq, dk, dv, dbias


def _launch(name: str, problem: Problem, owned: Tensor, tiles: _Tiles, *rest: Any) -> None:
    """One program for each block of rows in each head of `owned`."""
    import triton.language as tl

    from . import flash_kernels

    q, k, v, bias, keep, seed, options = problem
    key_size, value_size = (max(16, 1 << (x.shape[3] - 1).bit_length()) for x in (q, v))
    block, tile, warps, stages = tiles[max(128, max(key_size, value_size) * q.element_size())]
    operand = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}[q.dtype]
    if _interpreting():  # it multiplies neither bfloat16 nor split floats
        operand, precision = tl.float32 if q.dtype == torch.bfloat16 else operand, "ieee"
    else:
        precision = "bf16x6" if q.dtype == torch.float32 else "ieee"  # float32's accuracy, on tensor cores
    batch, heads, length, _ = owned.shape
    with torch.cuda.device(q.device) if q.is_cuda else contextlib.nullcontext():
        getattr(flash_kernels, name)[(batch * heads * -(-length // block),)](
            *map(_view, (q, k, v, bias, keep if keep is None else keep.view(torch.uint8))),
            *rest,
            sizes=(q.shape[1], k.shape[1], q.shape[2], k.shape[2], q.shape[3], v.shape[3]),
            reach=problem.reach if options.causal or options.window is not None else None,
            scale=float(problem.scale),
            softcap=options.softcap and float(options.softcap),
            fill=float(options.fill),
            floor=options.fill + 128.0 if problem.hides_keys else -math.inf,
            seed=seed if options.dropout else None,
            threshold=rng.drop_threshold(options.dropout),
            gain=problem.gain,
            BLOCK=block,
            TILE=tile,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            OPERAND=operand,
            PRECISION=precision,
            num_warps=warps,
            num_stages=stages,
        )


def _view(x: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor and its strides, which are 0 where it is broadcast."""
    return x if x is None else (x, *(stride * (size > 1) for size, stride in zip(x.shape, x.stride())))


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _triton_is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


_capability = functools.cache(torch.cuda.get_device_capability)
