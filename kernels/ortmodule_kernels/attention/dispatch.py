"""Which back end runs: the one that the options force, or else the fastest right one."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from ..choice import Candidate, Choice, bucket
from . import additive, cpp, efficient, flash, libraries, reference
from .padded import Padded
from .problem import Gradients, Problem
from .spans import Spans, pack


class BackEnd(Protocol):
    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, problem: Problem, grad_out: Tensor, out: Tensor, stats: Tensor, bias_needs_grad: bool
    ) -> Gradients: ...


# The earlier wins a tie. So eager's kernels lead, except where their mask would have to be prepared.
BACK_ENDS: dict[str, Any] = {
    "cpp": cpp,
    "cudnn": libraries.Cudnn(masked=False),
    "aten_flash": libraries.Flash(),
    "flash": flash.Flash(0),
    "flash_other_tiles": flash.Flash(1),
    "cudnn_masked": libraries.Cudnn(masked=True),
    "efficient": efficient.Efficient(),
}
_CPU_TRIAL = 2, 2, 256  # batch, key heads and length
_GPU_TRIAL_LENGTH = 2048
_GPU_TRIAL_ELEMENTS = 1 << 23  # of q, and of a mask: enough to fill a GPU, in a small part of its memory

# What to do with a back end. One choice serves forward and backward, and its trial runs both.
Step = Callable[[BackEnd, Problem], Any]


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    return _run(problem, False, lambda back_end, problem: back_end.forward(problem))


def backward(problem: Problem, grad_out: Tensor, out: Tensor, stats: Tensor, bias_needs_grad: bool) -> Gradients:
    return _run(
        problem, bias_needs_grad, lambda back_end, _: back_end.backward(problem, grad_out, out, stats, bias_needs_grad)
    )


def needs_host_seed(device: torch.device, use_flash: bool | None, use_efficient: bool | None) -> bool:
    """Whether dropout on this device falls to ATen's kernel, which cannot read a seed from the device."""
    if device.type != "cuda" or use_efficient is False:
        return False
    return use_flash is False or (bool(use_efficient) and not use_flash) or flash.device_refusal(device) is not None


def differentiable(problem: Problem) -> Tensor:
    own_mask = problem.options.dropout and _settled(problem, False) == "efficient"
    with _without_autocast(problem):
        out = reference.differentiable(problem.unpacked(), efficient.survivors(problem) if own_mask else None)
    return pack(out, problem.queries, problem.q.shape[2])


def _run(problem: Problem, bias_needs_grad: bool, step: Step) -> Any:
    is_frozen = problem.options.dropout and problem.q.is_cuda and isinstance(problem.seed, int)
    if is_frozen and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("attention: with its seed on the host, a CUDA graph would repeat one dropout mask")
    name = _settled(problem, bias_needs_grad)
    with _without_autocast(problem):
        return (_measured if name is None else _always(name))(problem, bias_needs_grad, step)


def _without_autocast(problem: Problem) -> AbstractContextManager[Any]:
    device = problem.q.device.type
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


def _settled(problem: Problem, bias_needs_grad: bool) -> str | None:
    """The back end's name, where measuring has no say."""
    options = problem.options
    if not (problem.q.numel() and problem.v.numel()) or options.use_flash is options.use_efficient is False:
        return "aten"
    if options.use_flash or options.use_efficient:
        for name, forced in ("flash", options.use_flash), ("efficient", options.use_efficient):
            if forced:
                reason = _own_refusal(BACK_ENDS[name], problem, bias_needs_grad)
                if reason is None:
                    return name
                warnings.warn(f"{name} attention was asked for, but cannot run here: {reason}", stacklevel=1)
        return "aten"
    # ATen's kernel draws a mask of its own. It never competes under dropout, but stands in where flash cannot run.
    if options.dropout and problem.q.is_cuda and options.use_efficient is None:
        no_flash = options.use_flash is False or _own_refusal(BACK_ENDS["flash"], problem, False)
        return "efficient" if no_flash and not _own_refusal(BACK_ENDS["efficient"], problem, False) else None
    return None


def _refusal(name: str, problem: Problem, bias_needs_grad: bool, step: Step) -> str | None:
    options, back_end = problem.options, BACK_ENDS[name]
    if isinstance(back_end, flash.Flash) and (options.use_flash is False or problem.q.is_cpu):
        return "it is ruled out, or would only be interpreted"
    if isinstance(back_end, additive.Library) and (options.use_efficient is False or options.dropout):
        return "it is ruled out, or would draw another dropout mask"
    if isinstance(back_end, additive.Library) and problem.q.is_cpu and _outgrows_cpu_trial(problem):
        return "it skips no tiles, which a trial is too short to show"
    return _own_refusal(back_end, problem, bias_needs_grad)


def _outgrows_cpu_trial(problem: Problem) -> bool:
    return problem.scores_shape[3] > 2 * _CPU_TRIAL[2] and problem.may_hide_tiles


def _must_unpack(back_end: Any, problem: Problem) -> bool:
    return problem.is_packed and not getattr(back_end, "takes_spans", False)


def _own_refusal(back_end: Any, problem: Problem, bias_needs_grad: bool) -> str | None:
    return back_end.refusal(problem.padded_outline() if _must_unpack(back_end, problem) else problem, bias_needs_grad)


def _size_class(problem: Problem, bias_needs_grad: bool, step: Step) -> Hashable:
    q, k, v, bias, keep, _, options, has_wide_bias = problem[:8]
    longest = _CPU_TRIAL[2] if q.is_cpu else _GPU_TRIAL_LENGTH
    _, _, queries, keys = problem.scores_shape
    sizes = bucket(min(queries, longest)), bucket(min(keys, longest)), q.shape[3], v.shape[3], problem.is_packed
    masks = bias is None, keep is None, options.causal, options.window is None, options.fill
    variant = bias_needs_grad, options.dropout > 0, options.softcap is None, options.use_efficient, options.use_flash
    if q.is_cpu:
        return q.dtype, sizes, masks, variant
    # Only those who accept the first problem of a class compete for it.
    willing = has_wide_bias, queries == keys, libraries.switches()
    load = bucket(min(q.numel(), _GPU_TRIAL_ELEMENTS)), q.shape[1] // k.shape[1]
    return str(q.device), q.dtype, sizes, masks, variant, willing, load


def _corner(problem: Problem) -> tuple[int, int, int]:
    """The batch, key heads and length of a trial."""
    q, k, v = problem[:3]
    if q.is_cpu:
        return _CPU_TRIAL
    queries, keys = (min(x.shape[2], _GPU_TRIAL_LENGTH) for x in (q, k))
    group = q.shape[1] // k.shape[1]
    per_key_head = max(group * queries, keys) * max(q.shape[3], v.shape[3])
    per_sequence = 1
    for mask in problem.bias, problem.keep:
        if mask is not None and min(mask.shape[2:]) > 1:
            if mask.shape[1] > 1:
                per_key_head = max(per_key_head, group * queries * keys)
            per_sequence = queries * keys if mask.shape[0] > 1 else per_sequence
    key_heads = min(k.shape[1], max(1, _GPU_TRIAL_ELEMENTS // per_key_head))
    return max(1, _GPU_TRIAL_ELEMENTS // max(key_heads * per_key_head, per_sequence)), key_heads, _GPU_TRIAL_LENGTH


def _trial(problem: Problem, bias_needs_grad: bool, step: Step) -> tuple[tuple[Problem, bool, Step], dict[str, Any]]:
    """A corner of the problem with its masks, but random values: real ones may hide a fault or magnify rounding."""
    is_packed, problem = problem.is_packed, problem.padded_outline()
    batch, key_heads, length = _corner(problem)
    heads = key_heads * problem.q.shape[1] // problem.k.shape[1]
    generator = torch.Generator(problem.q.device).manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.empty_like(like).normal_(generator=generator)

    q = noise(problem.q[:batch, :heads, :length])
    k, v = (noise(x[:batch, :key_heads, :length]) for x in (problem.k, problem.v))
    bias, keep = (x if x is None else x[:batch, :heads, :length, :length] for x in (problem.bias, problem.keep))
    if bias is not None:
        bias = noise(bias).masked_fill_((bias < -100) & ~_first_keys(bias), -math.inf)
    if keep is not None:
        keep = keep | _first_keys(keep)
    dropout = min(problem.options.dropout, 0.5)
    options = dataclasses.replace(problem.options, scale=None, nan_rows=False, dropout=dropout)
    corner = problem._replace(q=q, k=k, v=v, bias=bias, keep=keep, options=options, gradients=None)
    corner = _packed_whole(corner) if is_packed else corner
    grad_out = noise(corner.q[..., :1].expand(-1, -1, -1, v.shape[3]))

    def both_ways(back_end: BackEnd, problem: Problem) -> tuple[Tensor, Tensor]:
        out, stats = back_end.forward(problem)
        *gradients, dbias = back_end.backward(problem, grad_out, out, stats, bias_needs_grad)
        if dbias is not None and bias is not None:
            gradients.append(dbias.sum_to_size(bias.shape).to(out.dtype))
        # Compared as one, since a single gradient can cancel to nothing but rounding errors.
        return out, torch.cat([gradient.flatten() for gradient in gradients])

    return (corner, bias_needs_grad, both_ways), {}


def _packed_whole(problem: Problem) -> Problem:
    batch, _, queries, keys = problem.scores_shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in problem[:3])
    of_queries, of_keys = (Spans.whole(batch, length, q.device) for length in (queries, keys))
    return problem._replace(q=q, k=k, v=v, queries=of_queries, keys=of_keys)


def _first_keys(mask: Tensor) -> Tensor:
    """A trial leaves these open, in case its corner is all padding."""
    return torch.arange(mask.shape[3], device=mask.device) < 4


def _take_step(back_end: BackEnd, problem: Problem, bias_needs_grad: bool, step: Step) -> Any:
    return step(Padded(back_end) if _must_unpack(back_end, problem) else back_end, problem)


@functools.cache
def _always(name: str) -> Choice:
    """A choice of one, so that recordings show a forced back end too."""
    run = functools.partial(_take_step, BACK_ENDS.get(name, reference))
    only = Choice("attention", run, lambda *arguments: None)
    only.reference = Candidate(name, run)
    return only


_measured = Choice("attention", functools.partial(_take_step, reference), _size_class, _trial, may_draw=False)
for _name, _back_end in BACK_ENDS.items():
    _measured.candidate(_name, functools.partial(_refusal, _name))(functools.partial(_take_step, _back_end))
