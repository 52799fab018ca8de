"""ATen's memory-efficient kernel on CUDA, and its flash kernel on the CPU."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import reference
from .additive import HEAD_ALIGNMENT, Call, Library, aligned
from .problem import Gradients, Problem

aten = torch.ops.aten

_MASK_ALIGNMENT, _LOG_SUM_ALIGNMENT = 16, 32  # elements, on CUDA


class Efficient(Library):
    def refusal(self, problem: Problem, bias_needs_grad: bool) -> str | None:
        q, options = problem.q, problem.options
        if not (q.is_cpu or (q.is_cuda and torch.version.hip is None)):
            return "it runs on the CPU and on NVIDIA GPUs only"
        if q.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"it does not compute in {q.dtype}"
        if q.is_cuda and q.dtype == torch.bfloat16 and torch.cuda.get_device_capability(q.device) < (8, 0):
            return "it needs compute capability 8.0 for bfloat16"
        if options.dropout and (q.is_cpu or options.dropout == 1):
            return "ATen's CPU kernel has no dropout" if q.is_cpu else "it cannot drop every weight"
        if options.dropout and isinstance(problem.seed, Tensor):
            return "it cannot read a seed from the device"
        if bias_needs_grad and q.is_cpu:
            return "ATen's CPU kernel gives no gradient for the bias"
        return super().refusal(problem, bias_needs_grad)

    def operands(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        if q.is_cpu:
            return [aligned(x, max(q.shape[3], v.shape[3])) for x in (q, k, v)]
        repeated = (reference.repeat_groups(x, q.shape[1]) for x in (q, k, v))
        return [aligned(x, x.shape[3] + -x.shape[3] % HEAD_ALIGNMENT) for x in repeated]

    def mask(self, problem: Problem, lifted: Tensor) -> Tensor:
        q, keys = problem.q, problem.k.shape[2]
        row_stride = keys if q.is_cpu else keys + -keys % _MASK_ALIGNMENT
        mask = q.new_empty((*lifted.shape[:3], row_stride), dtype=torch.float32 if q.is_cpu else q.dtype)
        return mask[..., :keys].copy_(lifted).expand(problem.scores_shape)

    def attend(self, problem: Problem, call: Call) -> tuple[Tensor, Tensor]:
        q, k, v, mask, causal = call
        if q.is_cpu:
            return aten._scaled_dot_product_flash_attention_for_cpu(
                q, k, v, 0.0, causal, attn_mask=mask, scale=problem.scale
            )
        arguments = q, k, v, mask, True, problem.options.dropout, causal
        if not problem.options.dropout:
            return aten._scaled_dot_product_efficient_attention(*arguments, scale=problem.scale)[:2]
        # The kernel takes its Philox seed and offset from the device's generator; seeding makes them (seed, 0).
        with torch.random.fork_rng([q.device.index]):
            torch.cuda.default_generators[q.device.index].manual_seed(int(problem.seed))
            return aten._scaled_dot_product_efficient_attention(*arguments, scale=problem.scale)[:2]

    def attend_backward(
        self, problem: Problem, call: Call, grad_out: Tensor, out: Tensor, log_sum: Tensor, bias_needs_grad: bool
    ) -> Gradients:
        q, k, v, mask, causal = call
        if q.is_cpu:
            dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad_out, q, k, v, out, log_sum, 0.0, causal, attn_mask=mask, scale=problem.scale
            )
            return dq, dk, dv, None
        if q.shape[2] % _LOG_SUM_ALIGNMENT:
            log_sum = pad(log_sum, (0, -q.shape[2] % _LOG_SUM_ALIGNMENT), value=math.inf)
        dropout, seed = problem.options.dropout, problem.seed if isinstance(problem.seed, int) else 0
        seed_and_offset = torch.tensor(seed, device="cpu"), torch.tensor(0, device="cpu")
        wanted = [True, True, True, bias_needs_grad]
        return aten._scaled_dot_product_efficient_attention_backward(
            grad_out, q, k, v, mask, out, log_sum.contiguous(), *seed_and_offset, dropout, wanted, causal,
            scale=problem.scale,
        )  # fmt: skip


def survivors(problem: Problem) -> Tensor:
    """The dropout mask that the CUDA kernel draws from the seed."""
    uniform = torch.empty(problem.scores_shape, dtype=torch.float32, device=problem.q.device)
    aten._fill_mem_eff_dropout_mask_(uniform, problem.options.dropout, problem.seed, 0)
    return uniform > problem.options.dropout
