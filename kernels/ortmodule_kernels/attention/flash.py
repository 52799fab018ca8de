"""Launches the Triton kernels of `flash_kernels.py`."""

import contextlib
import importlib.util
import math
import os
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .. import generated, rng
from .flash_tiles import Tiles, alternatives
from .problem import Gradients, Problem, compact, empty_heads, empty_stats

LARGEST_HEAD = 256
_LARGEST_STRIDE = 1 << 22  # offsets within a tile have 32 bits
_CLEAR_OF_FAINT_BIAS = -1e20

_fitting: dict[Hashable, Tiles] = {}  # what stands in for tiles that needed too much shared memory


class Flash:
    """The back end, with one of the `alternatives` for its tiles."""

    takes_spans = True

    def __init__(self, alternative: int = 0) -> None:
        self.alternative = alternative

    def refusal(self, problem: Problem, bias_needs_grad: bool) -> str | None:
        q, bias = problem.q, problem.bias
        if reason := device_refusal(q.device):
            return reason
        if q.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"it does not compute in {q.dtype}"
        if max(q.shape[3], problem.v.shape[3]) > LARGEST_HEAD:
            return f"its heads hold at most {LARGEST_HEAD} values"
        if max(q.shape[1] * LARGEST_HEAD, problem.scores_shape[3]) > _LARGEST_STRIDE:
            return "it has too many heads or keys"
        if self.alternative and self.alternative >= len(_alternatives(problem)):
            return "there are no other tiles to try"
        shared_bias = bias_needs_grad and bias is not None and bias.shape != problem.scores_shape
        if shared_bias and q.is_cuda and torch.are_deterministic_algorithms_enabled():
            return "it sums the gradient of a broadcast bias in no fixed order"
        return None

    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]:
        q, (tiles, _) = problem.q, _alternatives(problem)[self.alternative]
        out, stats = empty_heads((*q.shape[:3], problem.v.shape[3]), q.dtype, q.device), empty_stats(q)
        with _on(q.device):
            (ranges,) = _find_ranges(problem, tiles, sides=1)
            _launch("forward", problem, tiles, ranges, _view(out), _view(stats), problem.empty_row_log_sum)
        return out, stats

    def backward(
        self, problem: Problem, grad_out: Tensor, out: Tensor, stats: Tensor, bias_needs_grad: bool
    ) -> Gradients:
        bias, (_, tiles) = problem.bias, _alternatives(problem)[self.alternative]
        if any(x.stride(2) > _LARGEST_STRIDE for x in problem.gradients or ()):
            problem = problem._replace(gradients=None)
        dq, dk, dv = map(problem.empty_gradient, range(3))
        dbias = stats.new_zeros(bias.shape) if bias_needs_grad and bias is not None else None
        batch, heads, queries, _ = problem.scores_shape
        drowned = stats.new_empty((batch, heads, -(-queries // tiles.block)), dtype=torch.int32)
        shared = _view(grad_out), stats.new_empty((batch, heads, 3, queries)), drowned
        for_queries = _view(stats), _view(out), _view(dq), _view(dbias)
        with _on(stats.device):
            of_queries, of_keys = _find_ranges(problem, tiles, sides=2)
            _launch("backward_queries", problem, tiles, of_queries, *shared, *for_queries)
            _launch("backward_keys", problem, tiles, of_keys, *shared, _view(dk), _view(dv))
        return dq, dk, dv, dbias


def device_refusal(device: torch.device) -> str | None:
    if device.type == "cuda":
        if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs compute capability 8.0"
        return None if generated.can_compile("cuda") else "triton is not installed, or cannot launch"
    if not (device.type == "cpu" and _interpreting()):
        return "it needs a GPU, or TRITON_INTERPRET=1"
    return None if importlib.util.find_spec("triton") else "triton is not installed"


def _alternatives(problem: Problem) -> list[tuple[Tiles, Tiles]]:
    q, v = problem.q, problem.v
    return alternatives(q.device, q.dtype, _padded(max(q.shape[3], v.shape[3])), problem.options.dropout > 0)


def _hiding_bias(problem: Problem) -> Tensor | None:
    """The bias, if it is worth a search for tiles that it hides: one that differs by head is seldom a mask."""
    bias = problem.bias if problem.bias is None else compact(problem.bias)
    return bias if bias is not None and bias.shape[1] == 1 else None


def _floor(problem: Problem) -> float | None:
    """Next to a score above this, those of skipped tiles weigh nothing. None if they never have weight."""
    floor = problem.options.fill + 128 if problem.hides_keys else -math.inf
    floor = floor if _hiding_bias(problem) is None else max(floor, _CLEAR_OF_FAINT_BIAS)
    return floor if floor > -math.inf else None


def _find_ranges(problem: Problem, tiles: Tiles, sides: int) -> list[Any]:
    """What the masks leave to each block of queries, and then of keys. Heads that share the masks share that too."""
    from . import flash_ranges

    keep, bias, (_, _, queries, keys) = problem.keep, _hiding_bias(problem), problem.scores_shape
    shapes = [mask.shape for mask in (keep, bias) if mask is not None]
    if not shapes:
        return [None] * sides
    batch, heads, *_ = map(max, zip(*shapes))
    blocks = [-(-length // tiles.block) for length in (queries, keys)]
    ranges = [problem.q.new_empty((batch, heads, count, 4), dtype=torch.int32) for count in blocks[:sides]]
    masks = _view(keep if keep is None else keep.view(torch.uint8)), _view(bias)
    flash_ranges.find_ranges[(batch * heads * sum(blocks[:sides]),)](
        *masks, *[*ranges, None][:2], heads, queries, keys, BLOCK=tiles.block, num_warps=8
    )
    return [_view(x) for x in ranges]


def _launch(name: str, problem: Problem, tiles: Tiles, *rest: Any) -> None:
    """One program for each block of positions in each head. Those outside their span find nothing to do."""
    import triton.language as tl
    from triton.runtime.errors import OutOfResources

    from . import flash_kernels

    q, k, v, bias, keep, seed, options = problem[:7]
    fill = float(options.fill) if problem.hides_keys and options.fill > -math.inf else None
    if _interpreting():  # it multiplies neither bfloat16 nor split floats
        precision = "widened" if q.dtype == torch.bfloat16 else "ieee"
    else:
        precision = "bf16x6" if q.dtype == torch.float32 else "ieee"  # float32's accuracy, on tensor cores
    batch, heads, queries, keys = problem.scores_shape
    owned_heads, length = (k.shape[1], keys) if name == "backward_keys" else (heads, queries)
    query_spans, key_spans = problem.tables
    kind = name, tiles, q.device, q.dtype, q.shape[3], v.shape[3], bias is None or bias.dtype, keep is None
    tiles = _fitting.get(kind, tiles)
    while True:
        try:
            getattr(flash_kernels, name)[(batch * owned_heads * -(-length // tiles.block),)](
                *map(_view, (q, k, v, bias, keep if keep is None else keep.view(torch.uint8))),
                *rest,
                sizes=(heads, k.shape[1], queries, keys),
                query_spans=query_spans,
                key_spans=key_spans,
                reach=problem.reach if options.causal or options.window is not None else None,
                scale=float(problem.scale),
                softcap=options.softcap and float(options.softcap),
                fill=fill,
                floor=_floor(problem),
                seed=seed if options.dropout else None,
                threshold=rng.drop_threshold(options.dropout),
                gain=problem.gain,
                BLOCK=tiles.block,
                TILE=tiles.tile,
                D=q.shape[3],
                E=v.shape[3],
                PADDED_D=_padded(q.shape[3]),
                PADDED_E=_padded(v.shape[3]),
                PRECISION=precision,
                BASE_2=bias is None and fill is None and options.softcap is None,
                INDEX=tl.int64 if options.dropout and math.prod(problem.scores_shape) > 1 << 32 else tl.uint32,
                num_warps=tiles.warps,
                num_stages=tiles.stages,
            )
            return
        except OutOfResources:  # masks are prefetched too, and GPUs of one architecture differ in their shared memory
            if (leaner := tiles.leaner()) is None:
                raise
            tiles = _fitting[kind] = leaner


def _view(x: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor and its strides, which are 0 where it is broadcast."""
    if x is None:
        return None
    strides = [stride * (size > 1) for size, stride in zip(x.shape, x.stride())]
    if max(strides[2:]) > _LARGEST_STRIDE:
        return _view(x.contiguous())  # `refusal` sees to it that this helps, and that results need none
    return x, *strides


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
