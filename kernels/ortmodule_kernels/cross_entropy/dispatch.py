"""Which back end runs: on a GPU the Triton kernels, once they have agreed with the portable ones on a small sample."""

import functools
from collections.abc import Hashable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import generated
from ..choice import Choice
from . import gpu, portable
from .definition import Operands, Options
from .problem import Problem

_ROWS, _WIDTH, _CLASSES, _STEP = 8, 16, 400, 256  # of the sample


def back_end(problem: Problem) -> ModuleType:
    if not (problem.rows.is_cuda and len(problem.rows)) or problem.options.has_targets:
        return portable
    return portable if _checked.select(problem.operands, problem.options) is _checked.reference else gpu


def _kind(operands: Operands, options: Options) -> Hashable:
    return str(operands.x.device), tuple(x if x is None else x.dtype for x in operands), options


def _sample(operands: Operands, options: Options) -> tuple[tuple[Operands, Options], dict[str, Any]]:
    """Quarters up to one, whose products are exact at any precision."""
    device = operands.x.device
    generator = torch.Generator(device).manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device=device)

    labels = integers(0, _CLASSES, _ROWS)
    labels[:2] = options.ignore_index
    x, weight = integers(-4, 5, _ROWS, _WIDTH) / 4, integers(-4, 5, _CLASSES, _WIDTH) / 4
    values = x, weight, integers(-4, 5, _CLASSES) / 4, labels, integers(1, 5, _CLASSES) / 4, x @ weight.T
    like_operands: list[Any] = [like if like is None else x.to(like.dtype) for x, like in zip(values, operands)]
    return (Operands(*like_operands), options), {}


def _both_ways(back_end: ModuleType, operands: Operands, options: Options) -> list[Tensor]:
    problem = Problem(operands, options, torch.arange(1, _ROWS, device=operands.x.device), _STEP)
    loss, statistics = back_end.forward(problem)
    found = back_end.gradients(problem, torch.ones_like(loss), statistics, operands.x.dtype, True, False)
    return [loss, statistics, *(dz.clone() for _, dz, _ in found)]


def _refusal(operands: Operands, options: Options) -> str | None:
    return None if generated.can_compile("cuda") else "triton is not installed, or cannot launch"


_checked = Choice("projected_loss", functools.partial(_both_ways, portable), _kind, _sample, False, may_draw=False)
_checked.candidate("triton", _refusal)(functools.partial(_both_ways, gpu))
