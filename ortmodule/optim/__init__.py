"""Optimizers that update all tensors in one pass. See docs/guides/mixed-precision.md."""

from ortmodule.optim.fp16_optimizer import FP16_Optimizer
from ortmodule.optim.fused_adam import AdamWMode, FusedAdam

__all__ = ["AdamWMode", "FP16_Optimizer", "FusedAdam"]
