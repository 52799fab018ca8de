"""From scaled 16-bit gradients to the float32 gradients of master weights."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ortmodule.amp import graph
from ortmodule_kernels import multi_tensor

_SOURCE_DTYPES = {torch.float16, torch.bfloat16, torch.float32}


def unscale_fp16_grads_into_fp32_grads(
    halves: Iterable[Tensor], masters: Iterable[Tensor], found_inf: Tensor, scale: float
) -> None:
    """Adds each `half.grad.float() * (1 / scale)` to `master.grad`, which is created if it is None.

    A half without a gradient is skipped. `found_inf`, one int32, is set to 1 if a half's gradient holds an infinity or
    a NaN, and is never cleared. Mismatched lists are refused before anything is written. Nothing waits for the GPU.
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

    gradients, totals = [half.grad for half in halves], [master.grad for master in masters]
    sources = [half if gradient is None else gradient for half, gradient in zip(halves, gradients)]
    targets = [master if total is None else total for master, total in zip(masters, totals)]
    dtypes = tuple([source.dtype for source in sources])
    _check_pairs(sources, targets, dtypes, found_inf)

    factor = torch.full((), 1 / scale, dtype=torch.float32, device=found_inf.device)
    _, *results = graph.run(dtypes, [found_inf, factor, *gradients, *totals])
    for master, old, new in zip(masters, totals, results):
        if new is not old:  # optimizers count on a gradient having its parameter's strides
            master.grad = new if master.is_contiguous() else torch.empty_like(master).copy_(new)


def _check_pairs(sources: list[Tensor], targets: list[Tensor], dtypes: tuple[torch.dtype, ...], flag: Tensor) -> None:
    facts = multi_tensor.describe([sources, targets])
    wrong = (facts.shape[0] != facts.shape[1]) | (facts.dtype[1] != facts.dtype[1, 0])
    wrong |= ((facts.device != facts.device[0, 0]) | ((facts.address == 0) & (facts.size > 0))).any(axis=0)
    wrong[0] |= targets[0].dtype != torch.float32 or sources[0].device != flag.device
    if not _SOURCE_DTYPES.issuperset(dtypes):
        wrong |= [dtype not in _SOURCE_DTYPES for dtype in dtypes]
    if wrong.any():
        index = int(wrong.argmax())
        raise _Mismatch(
            f"pair {index} is {_describe(sources[index])} and {_describe(targets[index])}; expected a dense 16-bit "
            f"tensor and a float32 one of the same shape, both on found_inf's device, {flag.device}"
        )


class _Mismatch(ValueError, RuntimeError):
    """Also a RuntimeError, which is what the original raises."""


def _describe(tensor: Tensor) -> str:
    return f"{'sparse ' * (tensor.layout != torch.strided)}{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
