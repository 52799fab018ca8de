"""`GradScaler`."""

import collections

import torch
from torch import Tensor

from ortmodule_kernels import multi_tensor


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, with all gradients checked and unscaled by one kernel.

    Everything else is inherited, so the decisions and the `state_dict` are torch's own.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        """Spelled out, so that the defaults do not change with torch's version."""
        super().__init__(device, init_scale, growth_factor, backoff_factor, growth_interval, enabled)

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        dtypes = (torch.float32, torch.bfloat16, torch.float16) if allow_fp16 else (torch.float32, torch.bfloat16)
        by_device = collections.defaultdict(list)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if type(gradient) is not Tensor or gradient.is_sparse or gradient.dtype not in dtypes:
                    return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
                by_device[gradient.device].append(gradient)
        return {
            device: multi_tensor.scale(gradients, gradients, inv_scale.to(device)).float()
            for device, gradients in by_device.items()
        }
