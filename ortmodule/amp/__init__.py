"""Loss scaling, with all gradients unscaled in one pass. See docs/guides/mixed-precision.md."""

from ortmodule.amp.grad_scaler import GradScaler
from ortmodule.amp.unscale import unscale_fp16_grads_into_fp32_grads

__all__ = ["GradScaler", "unscale_fp16_grads_into_fp32_grads"]
