"""The original's multi-tensor extension, with the arguments that it took over from Apex. `chunk_size` is unused."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ortmodule.amp import unscale_fp16_grads_into_fp32_grads
from ortmodule.optim.fused_adam import AdamWMode, adam_numbers
from ortmodule_kernels import multi_tensor

__all__ = [
    "TorchTensorVector",
    "multi_tensor_adam",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "unscale_fp16_grads_into_fp32_grads",
]

TorchTensorVector = list
Lists = Sequence[Sequence[Tensor]]


def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: float) -> None:
    """Writes `source * scale` to each target, and sets the flag if a source is not all finite."""
    sources, targets = tensor_lists
    noop_flag.masked_fill_(multi_tensor.scale(sources, targets, _number(scale, noop_flag)), 1)


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The norm of all tensors, and of each if asked for. Sets the flag if the first is not finite."""
    (tensors,), one = tensor_lists, _number(1, noop_flag)
    norm = multi_tensor.sum_of_squares(tensors, one).sqrt()
    noop_flag.masked_fill_(~norm.isfinite(), 1)
    each = [multi_tensor.sum_of_squares([tensor], one) for tensor in tensors if per_tensor]
    return norm.view(1), torch.stack(each).sqrt() if each else norm.new_empty(0)


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: bool,
    weight_decay: float,
) -> None:
    """The lists are gradients, parameters and the two moments. The flag is neither read nor set."""
    gradients, parameters, *moments = tensor_lists
    group = {"lr": lr, "betas": (beta1, beta2), "eps": epsilon, "weight_decay": weight_decay}
    numbers = adam_numbers(group | {"bias_correction": bias_correction}, AdamWMode(mode))
    columns = [parameters, gradients, *moments, [_number(step, noop_flag)] * len(parameters)]
    multi_tensor.adam(columns, _number(1, noop_flag), _number(0, noop_flag), numbers)


def _number(value: float, beside: Tensor) -> Tensor:
    return beside.new_full((), value, dtype=torch.float32)
