"""Which back end runs: the one that the options force, or else the fastest right one."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..choice import Candidate, Choice, bucket
from . import cpp, efficient, flash, reference
from .problem import Gradients, Problem

BACK_ENDS = {"cpp": cpp, "flash": flash, "efficient": efficient}
_TRIAL_LIMITS = {True: (2, 2, 256), False: (8, 32, 2048)}  # batch, key heads and length, on the CPU and off it

# What to do with a back end. One choice serves forward and backward, and its trial runs both.
Step = Callable[[ModuleType, Problem], Any]


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    return _run(problem, False, lambda back_end, problem: back_end.forward(problem))


def backward(problem: Problem, grad_out: Tensor, out: Tensor, stats: Tensor, bias_needs_grad: bool) -> Gradients:
    return _run(
        problem, bias_needs_grad, lambda back_end, _: back_end.backward(problem, grad_out, out, stats, bias_needs_grad)
    )


def differentiable(problem: Problem) -> Tensor:
    own_mask = problem.options.dropout and _settled(problem, False) == "efficient"
    with _without_autocast(problem):
        return reference.differentiable(problem, efficient.survivors(problem) if own_mask else None)


def _run(problem: Problem, bias_needs_grad: bool, step: Step) -> Any:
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
                reason = BACK_ENDS[name].refusal(problem, bias_needs_grad)
                if reason is None:
                    return name
                warnings.warn(f"{name} attention was asked for, but cannot run here: {reason}", stacklevel=1)
        return "aten"
    # ATen's kernel draws a mask of its own. It never competes under dropout, but stands in where flash cannot run.
    if options.dropout and problem.q.is_cuda and options.use_efficient is None:
        no_flash = options.use_flash is False or flash.refusal(problem, False)
        return "efficient" if no_flash and efficient.refusal(problem, False) is None else None
    return None


def _refusal(name: str, problem: Problem, bias_needs_grad: bool, step: Step) -> str | None:
    options = problem.options
    if name == "flash" and (options.use_flash is False or problem.q.is_cpu):
        return "it is ruled out, or would only be interpreted"
    if name == "efficient" and (options.use_efficient is False or options.dropout):
        return "it is ruled out, or would draw another dropout mask"
    return BACK_ENDS[name].refusal(problem, bias_needs_grad)


def _size_class(problem: Problem, bias_needs_grad: bool, step: Step) -> Hashable:
    q, k, v, bias, keep, _, options = problem
    longest = _TRIAL_LIMITS[q.is_cpu][2]
    sizes = bucket(min(q.shape[2], longest)), bucket(min(k.shape[2], longest)), q.shape[3], v.shape[3]
    masks = bias is None, keep is None, options.causal, options.window is None, options.fill
    variant = bias_needs_grad, options.dropout > 0, options.softcap is None, options.use_efficient, options.use_flash
    return str(q.device), q.dtype, sizes, masks, variant


def _trial(problem: Problem, bias_needs_grad: bool, step: Step) -> tuple[tuple[Problem, bool, Step], dict[str, Any]]:
    """A corner of the problem with its masks, but random values: real ones may hide a fault or magnify rounding."""
    batch, key_heads, length = _TRIAL_LIMITS[problem.q.is_cpu]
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
    grad_out = noise(q[..., :1].expand(-1, -1, -1, v.shape[3]))

    def both_ways(back_end: ModuleType, problem: Problem) -> tuple[Tensor, Tensor]:
        out, stats = back_end.forward(problem)
        *gradients, dbias = back_end.backward(problem, grad_out, out, stats, bias_needs_grad)
        if dbias is not None and bias is not None:
            gradients.append(dbias.sum_to_size(bias.shape).to(out.dtype))
        # Compared as one, since a single gradient can cancel to nothing but rounding errors.
        return out, torch.cat([gradient.flatten() for gradient in gradients])

    return (Problem(q, k, v, bias, keep, problem.seed, options), bias_needs_grad, both_ways), {}


def _first_keys(mask: Tensor) -> Tensor:
    """A trial leaves these open, in case its corner is all padding."""
    return torch.arange(mask.shape[3], device=mask.device) < 4


def _take_step(back_end: ModuleType, problem: Problem, bias_needs_grad: bool, step: Step) -> Any:
    return step(back_end, problem)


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
