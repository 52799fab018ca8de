"""The linear recurrence `y[t] = a[t] * y[t - 1] + b[t]` along the first axis, from its end if `reverse`.

    forward(a, b, start, reverse)           `start` comes before the first step. Without one, that step gives `b`.
    backward(a, dy, start, reverse, y)      the gradients of `a` and `b`

All have one shape and one type; `start` lacks the first axis.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..choice import Choice, random_like
from . import cpp, gpu

__all__ = ["backward", "forward", "looped_backward", "looped_forward"]

_SAMPLE = 9, 3, 171


def looped_forward(a: Tensor, b: Tensor, start: Tensor | None, reverse: bool) -> Tensor:
    state, states, order = start, [], -1 if reverse else 1
    for gate, term in zip(a.unbind()[::order], b.unbind()[::order]):
        states.append(state := term if state is None else torch.addcmul(term, gate, state))
    return torch.stack(states[::order]) if states else b.clone()


def looped_backward(a: Tensor, dy: Tensor, start: Tensor | None, reverse: bool, y: Tensor) -> tuple[Tensor, Tensor]:
    step, first = (-1, slice(-1, None)) if reverse else (1, slice(1))
    db, before = looped_forward(a.roll(-step, 0), dy, None, not reverse), y.roll(step, 0)
    before[first] = 0 if start is None else start
    return db * before, db


def _size_class(a: Tensor, b: Tensor, start: Tensor | None, reverse: bool, *_: Tensor) -> Hashable:
    return str(a.device), a.dtype, start is None, reverse


def _sample(a: Tensor, b: Tensor, start: Tensor | None, reverse: bool, *y: Tensor) -> Any:
    a, b, other = (random_like(a.new_empty(_SAMPLE), seed) for seed in range(3))
    return (a, b, None if start is None else other[0], reverse, *[other] * len(y)), {}


forward = Choice("scan", looped_forward, _size_class, _sample, timed=False, may_draw=False)
backward = Choice("scan_gradient", looped_backward, _size_class, _sample, timed=False, may_draw=False)
for _name, _kernels in {"cpp": cpp, "triton": gpu}.items():
    forward.candidate(_name, _kernels.refusal)(_kernels.run)
    backward.candidate(_name, _kernels.refusal)(_kernels.run)
