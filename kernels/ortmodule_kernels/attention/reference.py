"""Attention in plain torch operators: always available, and what the kernels are checked against.

It works through the queries a block at a time, so its memory too grows linearly with the sequence.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import rng
from .problem import Gradients, Problem, empty_heads

SCORES_PER_BLOCK = {"cpu": 2**19, "cuda": 2**23}


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    q, k, v = _widened(problem)
    out = empty_heads((*q.shape[:3], v.shape[3]), problem.q.dtype, q.device)
    stats = q.new_zeros((*q.shape[:3], 2))
    if k.shape[2] == 0:
        return out.zero_(), stats
    for rows in _blocks(problem):
        scores = _masked(problem, _logits(problem, _rows(q, rows), k), rows)
        top = scores.amax(-1, keepdim=True)
        empty = top == -math.inf
        shift = top.masked_fill(empty, 0)
        log_sum = (scores - shift).exp().sum(-1, keepdim=True).log().masked_fill(empty, problem.empty_row_log_sum)
        weights = (scores - shift - log_sum).exp()
        _rows(out, rows).copy_(weights * _dropout_factor(problem, rows, q.dtype) @ v)
        _rows(stats, rows).copy_(torch.cat([shift, log_sum], -1))
    return out, stats


def backward(problem: Problem, grad_out: Tensor, out: Tensor, stats: Tensor, bias_needs_grad: bool) -> Gradients:
    q, k, v = _widened(problem)
    dq, dk, dv = empty_heads(q.shape, problem.q.dtype, q.device), torch.zeros_like(k), torch.zeros_like(v)
    dbias = q.new_zeros(problem.bias.shape) if bias_needs_grad and problem.bias is not None else None
    for rows in _blocks(problem):
        grad, queries = _rows(grad_out, rows).to(q.dtype), _rows(q, rows)
        shift, log_sum = _rows(stats, rows).split(1, -1)
        logits = _logits(problem, queries, k)
        weights = (_masked(problem, logits, rows) - shift - log_sum).exp()
        factor = _dropout_factor(problem, rows, q.dtype)
        dv += (weights * factor).mT @ grad
        dscores = weights * (grad @ v.mT * factor - (grad * _rows(out, rows)).sum(-1, keepdim=True))
        if (seen := visible(problem, rows)) is not None:
            dscores = dscores.where(seen, 0)
        if dbias is not None:
            _rows(dbias, rows).add_(dscores.sum_to_size(_rows(dbias, rows).shape))
        if problem.options.softcap is not None:
            dscores *= 1 - (logits / problem.options.softcap).square()
        _rows(dq, rows).copy_(dscores @ k * problem.scale)
        dk += dscores.mT @ queries * problem.scale
    return dq, sum_groups(dk, problem.k), sum_groups(dv, problem.v), dbias


def differentiable(problem: Problem, survivors: Tensor | None = None) -> Tensor:
    """The whole formula under autograd. `survivors` stands in for the seed's own dropout mask."""
    q, k, v = _widened(problem)
    rows = range(q.shape[2])
    scores = _masked(problem, _logits(problem, q, k), rows)
    if problem.options.nan_rows:
        weights = scores.softmax(-1)
    else:
        empty = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return (weights * _dropout_factor(problem, rows, q.dtype, survivors) @ v).to(problem.q.dtype)


def visible(problem: Problem, rows: range) -> Tensor | None:
    """Which keys the given queries see; None when they see all."""
    keep = None if problem.keep is None else _rows(problem.keep, rows)
    if not problem.options.causal and problem.options.window is None:
        return keep
    behind, ahead = problem.reach
    band = problem.q.new_ones((1, 1, len(rows), problem.k.shape[2]), dtype=torch.bool)
    band = band.tril_(rows.start + ahead).triu_(rows.start - behind)
    return band if keep is None else band & keep


def repeat_groups(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def sum_groups(gradient: Tensor, like: Tensor) -> Tensor:
    """The gradient of `repeat_groups`."""
    if gradient.shape[1] != like.shape[1]:
        gradient = gradient.unflatten(1, (like.shape[1], -1)).sum(2)
    return gradient.to(like.dtype)


def _widened(problem: Problem) -> list[Tensor]:
    dtype = torch.promote_types(problem.q.dtype, torch.float32)
    return [repeat_groups(x.to(dtype), problem.q.shape[1]) for x in problem[:3]]


def _blocks(problem: Problem) -> Iterator[range]:
    batch, heads, queries, keys = problem.scores_shape
    step = max(16, SCORES_PER_BLOCK.get(problem.q.device.type, 2**22) // max(batch * heads * keys, 1))
    return (range(start, min(start + step, queries)) for start in range(0, queries, step))


def _rows(x: Tensor, rows: range) -> Tensor:
    return x if x.shape[2] == 1 else x[:, :, rows.start : rows.stop]


def _logits(problem: Problem, q: Tensor, k: Tensor) -> Tensor:
    logits, cap = q @ k.mT * problem.scale, problem.options.softcap
    return logits if cap is None else cap * (logits / cap).tanh()


def _masked(problem: Problem, logits: Tensor, rows: range) -> Tensor:
    scores = logits if problem.bias is None else logits + _rows(problem.bias, rows).to(logits.dtype)
    seen = visible(problem, rows)
    return scores if seen is None else scores.where(seen, problem.options.fill)


def _dropout_factor(
    problem: Problem, rows: range, dtype: torch.dtype, survivors: Tensor | None = None
) -> Tensor | float:
    if not problem.options.dropout:
        return 1.0
    if survivors is None:
        batch, heads, queries, keys = problem.scores_shape
        first = torch.arange(batch * heads, device=problem.q.device).view(batch, heads, 1, 1) * (queries * keys)
        within = torch.arange(rows.start * keys, rows.stop * keys, device=problem.q.device).view(len(rows), keys)
        survivors = rng.random_bits(problem.seed, first + within) >> 8 >= rng.drop_threshold(problem.options.dropout)
    return survivors.to(dtype) * problem.gain
