"""From scaled 16-bit gradients to the float32 gradients of master weights."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ortmodule.amp import graph

_SOURCE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def unscale_fp16_grads_into_fp32_grads(
    halves: Iterable[Tensor], masters: Iterable[Tensor], found_inf: Tensor, scale: float
) -> None:
    """Adds each `half.grad.float() * (1 / scale)` to `master.grad`, which is created if it is None.

    A half without a gradient is skipped. `found_inf`, one int32, is set to 1 if a half's gradient holds an infinity or
    a NaN, and is never cleared. Nothing waits for the GPU.
    """
    halves, masters = list(halves), list(masters)
    if not halves or not masters:
        return
    if len(halves) != len(masters):
        raise _Mismatch(f"there are {len(halves)} halves and {len(masters)} masters")
    if not isinstance(found_inf, Tensor) or found_inf.dtype != torch.int32 or found_inf.numel() != 1:
        raise _Mismatch("found_inf must be an int32 tensor of one element")
    if not 0 < (scale := float(scale)) < math.inf:
        raise _Mismatch(f"scale must be positive and finite, not {scale}")
    if len(set(map(id, masters))) < len(masters):
        raise _Mismatch("a master is listed twice")

    device = found_inf.device
    inputs: list[Tensor | None] = [found_inf, torch.full((), 1 / scale, dtype=torch.float32, device=device)]
    dtypes = []
    for index, (half, master) in enumerate(zip(halves, masters)):
        gradient, total = half.grad, master.grad
        source, target = half if gradient is None else gradient, master if total is None else total
        dtypes.append(source.dtype)
        if not (
            dtypes[-1] in _SOURCE_DTYPES
            and target.dtype is torch.float32
            and source.shape == target.shape
            and source.device == device == target.device
            and source.layout is torch.strided is target.layout
        ):
            raise _Mismatch(
                f"pair {index} is {_describe(source)} and {_describe(target)}; expected a dense 16-bit tensor and a "
                f"float32 one of the same shape, both on found_inf's device, {device}"
            )
        inputs += gradient, total

    _, *totals = graph.run(tuple(dtypes), inputs)
    for master, old, new in zip(masters, inputs[3::2], totals):
        if new is not old:  # optimizers count on a gradient having its parameter's strides
            master.grad = new if master.is_contiguous() else torch.empty_like(master).copy_(new)


class _Mismatch(ValueError, RuntimeError):
    """Also a RuntimeError, which is what the original raises."""


def _describe(tensor: Tensor) -> str:
    return f"{'sparse ' * (tensor.layout != torch.strided)}{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
