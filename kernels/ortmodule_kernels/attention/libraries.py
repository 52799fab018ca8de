"""The kernels that eager's `scaled_dot_product_attention` prefers on a GPU: cuDNN's, and ATen's flash attention.

Torch's own checks say where they run, so its switches apply. Both take grouped heads as they are. Neither drops
weights here: they draw from the generator, and no seed of ours could make them draw the same mask again.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .additive import Call, Library
from .problem import Gradients, Problem

aten = torch.ops.aten
_CUDA: Any = torch.backends.cuda

_ROOMY = (8, 0), (9, 0), (10, 0)  # compute capabilities
_HIDDEN = -65504.0  # in place of -inf, for which some releases of cuDNN give NaN


def switches() -> Hashable:
    return _CUDA.cudnn_sdp_enabled(), _CUDA.flash_sdp_enabled()


class _Preferred(Library):
    def refusal(self, problem: Problem, bias_needs_grad: bool) -> str | None:
        if not (problem.q.is_cuda and torch.cuda.is_available()):
            return "it needs a GPU"
        if problem.options.dropout or bias_needs_grad:
            return "it has neither our dropout mask nor a gradient for the bias"
        return super().refusal(problem, bias_needs_grad)


class Cudnn(_Preferred):
    """It builds a plan for each new shape, so it runs only on the GPUs where eager pays for that too."""

    def __init__(self, masked: bool) -> None:
        self.masked = masked

    def refusal(self, problem: Problem, bias_needs_grad: bool) -> str | None:
        if problem.needs_mask != self.masked:
            return "it is for problems with a mask" if self.masked else "it is for problems without a mask"
        if reason := super().refusal(problem, bias_needs_grad):
            return reason
        q, k, v = problem[:3]
        if problem.bias is not None:  # backward doubles these heads
            q, k = (x.new_empty(2 * x.shape[3]).expand(*x.shape[:3], -1) for x in (q, k))
        is_preferred = torch.cuda.get_device_capability(q.device)[0] in (9, 10)
        would_run = is_preferred and _CUDA.can_use_cudnn_attention(_described(problem, q, k, v))
        return None if would_run else "eager would not use it"

    def mask(self, problem: Problem, lifted: Tensor) -> Tensor:
        batch, _, queries, keys = problem.scores_shape
        mask = lifted.expand(-1, -1, -1, keys).clamp(min=_HIDDEN).to(problem.q.dtype).contiguous()
        return mask.expand(batch, -1, queries, -1)

    def attend(self, problem: Problem, call: Call) -> tuple[Tensor, Tensor]:
        out, log_sum, *_ = aten._scaled_dot_product_cudnn_attention(
            *call[:4], True, 0.0, call.causal, scale=problem.scale
        )
        return out, log_sum.flatten(2)

    def attend_backward(
        self, problem: Problem, call: Call, grad_out: Tensor, out: Tensor, log_sum: Tensor, bias_needs_grad: bool
    ) -> Gradients:
        # Torch keys its plans by the strides of q, k and v alone. Those of `grad_out` and `out` are always dense here.
        q, k, v, mask, causal = call
        no_seed = q.new_empty((), dtype=torch.int64)
        dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward(
            grad_out, q, k, v, out, log_sum.contiguous()[..., None], no_seed, no_seed, mask, None, None,
            q.shape[2], k.shape[2], 0.0, causal, scale=problem.scale,
        )  # fmt: skip
        return dq, dk, dv, None


class Flash(_Preferred):
    def refusal(self, problem: Problem, bias_needs_grad: bool) -> str | None:
        if problem.needs_mask:
            return "it takes no mask"
        if reason := super().refusal(problem, bias_needs_grad):
            return reason
        # Torch's check knows this limit of backward only for tensors that require gradients.
        if problem.q.shape[3] > 192 and torch.cuda.get_device_capability(problem.q.device) not in _ROOMY:
            return "its backward lacks shared memory"
        return None if _CUDA.can_use_flash_attention(_described(problem, *problem[:3])) else "eager would not use it"

    def attend(self, problem: Problem, call: Call) -> tuple[Tensor, Tensor]:
        return aten._scaled_dot_product_flash_attention(*call[:3], 0.0, call.causal, scale=problem.scale)[:2]

    def attend_backward(
        self, problem: Problem, call: Call, grad_out: Tensor, out: Tensor, log_sum: Tensor, bias_needs_grad: bool
    ) -> Gradients:
        q, k, v, _, causal = call
        no_seed = q.new_empty(2, dtype=torch.uint64)
        dq, dk, dv = aten._scaled_dot_product_flash_attention_backward(
            grad_out, q, k, v, out, log_sum.contiguous(), None, None, q.shape[2], k.shape[2], 0.0, causal,
            no_seed, no_seed, scale=problem.scale,
        )  # fmt: skip
        return dq, dk, dv, None


def _described(problem: Problem, q: Tensor, k: Tensor, v: Tensor) -> Any:
    causal = problem.options.causal and not problem.needs_mask
    return _CUDA.SDPAParams(q, k, v, None, 0.0, causal, q.shape[1] != k.shape[1])
