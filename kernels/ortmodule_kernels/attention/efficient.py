"""ATen's fused kernels: the memory-efficient one on CUDA, and the flash one on the CPU.

They take one additive mask and keep one log-sum-exp, so rows that are masked throughout need help. Such a row is
"drowned": its mask is so low that adding it rounds the scores away. It runs with a zero query and its mask lifted
to zero, which gives the same weights.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import reference
from .problem import Gradients, Problem, compact, empty_heads

aten = torch.ops.aten

_DROWNING = -(2.0**26)  # float32 steps by 8 here
_LIFTED = -(2.0**10)  # below this, a log-sum-exp starts to lose digits
_HEAD_ALIGNMENT, _MASK_ALIGNMENT, _LOG_SUM_ALIGNMENT = 8, 16, 32  # elements, on CUDA


def refusal(problem: Problem, bias_needs_grad: bool) -> str | None:
    q, options = problem.q, problem.options
    if not (q.is_cpu or (q.is_cuda and torch.version.hip is None)):
        return "it runs on the CPU and on NVIDIA GPUs only"
    if q.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it does not compute in {q.dtype}"
    if options.softcap is not None:
        return "it has no soft capping"
    if options.dropout and (q.is_cpu or options.dropout == 1):
        return "ATen's CPU kernel has no dropout" if q.is_cpu else "it cannot drop every weight"
    if bias_needs_grad and q.is_cpu:
        return "ATen's CPU kernel gives no gradient for the bias"
    if problem.hides_keys and options.fill > -math.inf and (options.fill > _DROWNING or problem.bias is not None):
        return f"an additive mask cannot stand for filling with {options.fill:g} here"
    return None


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    mask = _Mask.of(problem)
    q, k, v = _operands(problem, problem.q if mask is None else problem.q.masked_fill(mask.drowned, 0))
    additive, causal = (None, problem.options.causal) if mask is None else (mask.for_kernel(problem), False)
    if q.is_cpu:
        out, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, causal, attn_mask=additive, scale=problem.scale
        )
    else:
        out, log_sum = _forward_on_cuda(problem, q, k, v, additive, causal)
    out, log_sum = out[..., : problem.v.shape[3]], log_sum[:, :, : q.shape[2], None]
    if mask is None:
        return out, pad(log_sum, (1, 0))
    out.masked_fill_(mask.empty, math.nan if problem.options.nan_rows else 0)
    log_sum = log_sum.masked_fill(mask.empty, problem.empty_row_log_sum)
    return out, torch.cat([mask.shift.expand_as(log_sum), log_sum], -1)


def backward(problem: Problem, grad_out: Tensor, out: Tensor, stats: Tensor, bias_needs_grad: bool) -> Gradients:
    mask, size = _Mask.of(problem), problem.q.shape[3]
    q, k = problem.q, problem.k
    shift, log_sum = stats.split(1, -1)
    if mask is None:
        additive, causal, log_sum = None, problem.options.causal, shift + log_sum
    else:
        additive, causal = mask.for_kernel(problem), False
        log_sum = (shift - mask.shift + log_sum).masked_fill(mask.empty, math.log(k.shape[2]))
        grad_out, out = grad_out.masked_fill(mask.empty, 0), out.masked_fill(mask.empty, 0)
        q = q.masked_fill(mask.drowned, 0)
        # Scores that a bias drowns still have a gradient. Their queries go into further columns, where the keys are
        # zero: the scores stay as they are, and those columns of dk collect what is owed.
        if problem.bias is not None and (mask.drowned & ~mask.empty).any():
            q, k = torch.cat([q, problem.q - q], -1), pad(k, (0, size))
    widened = q.shape[3] > size
    q, k, v = _operands(problem._replace(k=k), q)
    arguments = _aligned(grad_out, v.shape[3]), q, k, v
    out, log_sum, dbias = _aligned(out, v.shape[3]), log_sum.squeeze(-1), None
    if q.is_cpu:
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *arguments, out, log_sum, 0.0, causal, attn_mask=additive, scale=problem.scale
        )
    else:
        log_sum = pad(log_sum, (0, -q.shape[2] % _LOG_SUM_ALIGNMENT), value=math.inf).contiguous()
        seed_and_offset = torch.tensor(problem.seed, device="cpu"), torch.tensor(0, device="cpu")
        wanted = [True, True, True, bias_needs_grad]
        dq, dk, dv, dbias = aten._scaled_dot_product_efficient_attention_backward(
            *arguments, additive, out, log_sum, *seed_and_offset, problem.options.dropout, wanted, causal,
            scale=problem.scale,
        )  # fmt: skip
    dq, dv = dq[..., :size], dv[..., : problem.v.shape[3]]
    dk = dk[..., :size] + dk[..., size : 2 * size] if widened else dk[..., :size]
    dbias = dbias if bias_needs_grad else None
    if mask is not None:
        mask.correct(problem, dq, dk, dv, dbias)
    return dq, reference.sum_groups(dk, problem.k), reference.sum_groups(dv, problem.v), dbias


def survivors(problem: Problem) -> Tensor:
    """The dropout mask that the CUDA kernel draws from the seed."""
    uniform = torch.empty(problem.scores_shape, dtype=torch.float32, device=problem.q.device)
    aten._fill_mem_eff_dropout_mask_(uniform, problem.options.dropout, problem.seed, 0)
    return uniform > problem.options.dropout


class _Mask(NamedTuple):
    """Bias, keep and band as one float32 tensor, no larger than they are together, and facts about its rows."""

    lifted: Tensor
    seen: Tensor | None
    shift: Tensor
    drowned: Tensor
    empty: Tensor

    @classmethod
    def of(cls, problem: Problem) -> "_Mask | None":
        if problem.bias is None and problem.keep is None and problem.options.window is None:
            return None
        seen = reference.visible(problem, range(problem.q.shape[2]))
        total = problem.q.new_zeros((), dtype=torch.float32) if problem.bias is None else compact(problem.bias).float()
        if seen is not None:
            total = total.where(seen, problem.options.fill)
        top = total.amax(-1, keepdim=True)
        empty = top == -math.inf
        shift = top.where((top < _LIFTED) & ~empty, 0)
        return cls((total - shift).masked_fill_(empty, 0), seen, shift, top <= _DROWNING, empty)

    def for_kernel(self, problem: Problem) -> Tensor:
        q, keys = problem.q, problem.k.shape[2]
        row_stride = keys if q.is_cpu else keys + -keys % _MASK_ALIGNMENT
        mask = q.new_empty((*self.lifted.shape[:3], row_stride), dtype=torch.float32 if q.is_cpu else q.dtype)
        return mask[..., :keys].copy_(self.lifted).expand(problem.scores_shape)

    def correct(self, problem: Problem, dq: Tensor, dk: Tensor, dv: Tensor, dbias: Tensor | None) -> None:
        """Filled scores pass on no gradient, and the NaN weights of an empty row reach all that they touch."""
        if problem.bias is None:
            dq.masked_fill_(self.drowned, 0)
        if not problem.options.nan_rows:
            return
        dv.masked_fill_(self.empty.any(2, keepdim=True), math.nan)
        if problem.bias is not None:
            spoilt = self.empty if self.seen is None else self.empty & self.seen
            dq.masked_fill_(spoilt.any(3, keepdim=True), math.nan)
            dk.masked_fill_(spoilt.any(2)[..., None], math.nan)
            if dbias is not None:
                dbias.masked_fill_(spoilt, math.nan)


def _forward_on_cuda(
    problem: Problem, q: Tensor, k: Tensor, v: Tensor, additive: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    arguments = q, k, v, additive, True, problem.options.dropout, causal
    if not problem.options.dropout:
        return aten._scaled_dot_product_efficient_attention(*arguments, scale=problem.scale)[:2]
    # The kernel takes its Philox seed and offset from the device's generator; seeding makes them (seed, 0).
    with torch.random.fork_rng([q.device.index]):
        torch.cuda.default_generators[q.device.index].manual_seed(problem.seed)
        return aten._scaled_dot_product_efficient_attention(*arguments, scale=problem.scale)[:2]


def _operands(problem: Problem, q: Tensor) -> list[Tensor]:
    size, value_size = q.shape[3], problem.v.shape[3]
    sizes = [max(size, value_size)] * 3 if q.is_cpu else [n + -n % _HEAD_ALIGNMENT for n in (size, size, value_size)]
    return [_aligned(reference.repeat_groups(x, q.shape[1]), n) for x, n in zip((q, problem.k, problem.v), sizes)]


def _aligned(x: Tensor, size: int) -> Tensor:
    """x with heads of `size`, zero-padded; on CUDA also dense in [B, S, H, D] order and on a 16-byte boundary."""
    dense = x.transpose(1, 2).is_contiguous() and not any(
        n % _HEAD_ALIGNMENT for n in (x.storage_offset(), *x.stride()[:3])
    )
    if x.shape[3] == size and x.stride(3) == 1 and (x.is_cpu or dense):
        return x
    padded = empty_heads((*x.shape[:3], size), x.dtype, x.device)
    padded[..., : x.shape[3]] = x
    padded[..., x.shape[3] :] = 0
    return padded
