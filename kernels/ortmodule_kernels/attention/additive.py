"""Fits a problem to a library's kernel, which takes one additive mask and keeps one log-sum-exp.

Rows that are masked throughout then need help. Such a row is "drowned" if its mask is so low that adding it rounds the
scores away. It runs with a zero query and its mask lifted to zero, which gives the same weights.
"""

import abc
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import reference
from .problem import Gradients, Problem, compact, empty_heads

_DROWNING = -(2.0**26)  # float32 steps by 8 here
_LIFTED = -(2.0**10)  # below this, a log-sum-exp starts to lose digits
HEAD_ALIGNMENT = 8  # elements, on a GPU


class Call(NamedTuple):
    """A problem as a library takes it."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    causal: bool


class Library(abc.ABC):
    """A back end around one pair of ATen's operators."""

    @abc.abstractmethod
    def attend(self, problem: Problem, call: Call) -> tuple[Tensor, Tensor]:
        """The result, and the log-sum-exp as [B, H, M or more]."""

    @abc.abstractmethod
    def attend_backward(
        self, problem: Problem, call: Call, grad_out: Tensor, out: Tensor, log_sum: Tensor, bias_needs_grad: bool
    ) -> Gradients: ...

    def operands(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """By default, grouped heads and gaps between rows are taken as they are."""
        return [aligned(x, x.shape[3] + -x.shape[3] % HEAD_ALIGNMENT, dense=False) for x in (q, k, v)]

    def mask(self, problem: Problem, lifted: Tensor) -> Tensor:
        raise NotImplementedError

    def refusal(self, problem: Problem, bias_needs_grad: bool) -> str | None:
        q, options = problem.q, problem.options
        if options.softcap is not None:
            return "it has no soft capping"
        if problem.has_wide_bias and not q.is_cpu:
            return f"it would round the bias to {q.dtype}"
        if problem.hides_keys and options.fill > -math.inf and (options.fill > _DROWNING or problem.bias is not None):
            return f"an additive mask cannot stand for filling with {options.fill:g} here"
        return None

    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]:
        mask = _Mask.of(problem)
        q = problem.q if mask is None or mask.drowned is None else problem.q.masked_fill(mask.drowned, 0)
        out, log_sum = self.attend(problem, self._call(problem, q, problem.k, mask))
        out, log_sum = out[..., : problem.v.shape[3]], log_sum[:, :, : q.shape[2], None]
        if mask is None:
            return out, pad(log_sum, (1, 0))
        out.masked_fill_(mask.empty, math.nan if problem.options.nan_rows else 0)
        log_sum.masked_fill_(mask.empty, problem.empty_row_log_sum)
        if mask.shift is None:
            return out, pad(log_sum, (1, 0))
        return out, torch.cat([mask.shift.expand_as(log_sum), log_sum], -1)

    def backward(
        self, problem: Problem, grad_out: Tensor, out: Tensor, stats: Tensor, bias_needs_grad: bool
    ) -> Gradients:
        mask, size = _Mask.of(problem), problem.q.shape[3]
        q, k = problem.q, problem.k
        shift, log_sum = stats.split(1, -1)
        log_sum = log_sum + (shift if mask is None or mask.shift is None else shift - mask.shift)
        if mask is not None:
            log_sum.masked_fill_(mask.empty, math.log(k.shape[2]))
            grad_out = grad_out.where(mask.has_keys, 0)
            out = out.where(mask.has_keys, 0) if problem.options.nan_rows else out
        if mask is not None and mask.drowned is not None:
            q = q.masked_fill(mask.drowned, 0)
            # Scores that a bias drowns still have a gradient. Their queries go into further columns, where the keys
            # are zero: the scores stay as they are, and those columns of dk collect what is owed. A GPU is not asked
            # whether there are any.
            if problem.bias is not None and (not q.is_cpu or (mask.drowned & mask.has_keys).any()):
                q, k = torch.cat([q, problem.q - q], -1), pad(k, (0, size))
        call = self._call(problem, q, k, mask)
        grad_out, out = (aligned(x, call.v.shape[3]) for x in (grad_out, out))
        dq, dk, dv, dbias = self.attend_backward(problem, call, grad_out, out, log_sum.squeeze(-1), bias_needs_grad)
        dk = dk[..., :size] + dk[..., size : 2 * size] if q.shape[3] > size else dk[..., :size]
        dk, dv = reference.sum_groups(dk, problem.k), reference.sum_groups(dv[..., : problem.v.shape[3]], problem.v)
        gradients = dq[..., :size], dk, dv, dbias if bias_needs_grad else None
        if mask is not None:
            mask.correct(problem, *gradients)
        return gradients

    def _call(self, problem: Problem, q: Tensor, k: Tensor, mask: "_Mask | None") -> Call:
        q, k, v = self.operands(q, k, problem.v)
        if mask is None:
            return Call(q, k, v, None, problem.options.causal)
        return Call(q, k, v, self.mask(problem, mask.lifted), False)


class _Mask(NamedTuple):
    """Bias, keep and band as one tensor, no larger than they are together, and facts about its rows."""

    lifted: Tensor
    seen: Tensor | None
    empty: Tensor
    has_keys: Tensor
    shift: Tensor | None = None  # this and the next are None where the mask holds only 0 and -inf
    drowned: Tensor | None = None

    @classmethod
    def of(cls, problem: Problem) -> "_Mask | None":
        if not problem.needs_mask:
            return None
        seen = reference.visible(problem, range(problem.q.shape[2]))
        if seen is not None and problem.bias is None and problem.options.fill == -math.inf:
            has_keys = seen.any(-1, keepdim=True)
            hidden = seen != has_keys  # none in an empty row
            return cls(problem.q.new_zeros(seen.shape).masked_fill_(hidden, -math.inf), seen, ~has_keys, has_keys)
        total = problem.q.new_zeros((), dtype=torch.float32) if problem.bias is None else compact(problem.bias).float()
        if seen is not None:
            total = total.where(seen, problem.options.fill)
        top = total.amax(-1, keepdim=True)
        empty = top == -math.inf
        has_keys = ~empty
        shift = top.where((top < _LIFTED) & has_keys, 0)
        return cls((total - shift).masked_fill_(empty, 0), seen, empty, has_keys, shift, top <= _DROWNING)

    def correct(self, problem: Problem, dq: Tensor, dk: Tensor, dv: Tensor, dbias: Tensor | None) -> None:
        """Filled scores pass on no gradient, and the NaN weights of an empty row reach all that they touch."""

        def in_any_query(flags: Tensor) -> Tensor:
            return flags.unflatten(1, (min(flags.shape[1], dk.shape[1]), -1)).any((2, 3))[..., None]

        if problem.bias is None and self.drowned is not None:
            dq.masked_fill_(self.drowned, 0)
        if not problem.options.nan_rows:
            return
        dv.masked_fill_(in_any_query(self.empty), math.nan)
        if problem.bias is not None:
            spoilt = self.empty if self.seen is None else self.empty & self.seen
            dq.masked_fill_(spoilt.any(3, keepdim=True), math.nan)
            dk.masked_fill_(in_any_query(spoilt), math.nan)
            if dbias is not None:
                dbias.masked_fill_(spoilt, math.nan)


def aligned(x: Tensor, size: int, dense: bool = True) -> Tensor:
    """x with heads of `size`, zero-padded. On a GPU it also lies in [B, S, H, D] order, on 16-byte boundaries."""
    if x.shape[3] == size and x.stride(3) == 1 and (x.is_cpu or _lies_well(x, dense)):
        return x
    padded = empty_heads((*x.shape[:3], size), x.dtype, x.device)
    padded[..., : x.shape[3]] = x
    if size > x.shape[3]:
        padded[..., x.shape[3] :] = 0
    return padded


def _lies_well(x: Tensor, dense: bool) -> bool:
    batch, head, row, _ = x.stride()
    if any(n % HEAD_ALIGNMENT for n in (x.storage_offset(), batch, head, row)):
        return False
    return x.transpose(1, 2).is_contiguous() or (not dense and batch > row > head >= x.shape[3])
