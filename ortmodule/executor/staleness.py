"""A replay computes activations from what the inputs hold now, and eager's backward reads those of forward.

A fused optimizer or a write through `.data` changes an input without bumping its version. So the two are compared.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ortmodule.operators.autograd import Recording
from ortmodule.private.saved_tensors import saved_by

_LEAST_ROUNDING = 2e-5  # of a tensor's norm


def is_stale(kept: Mapping[str, Any], replayed: Mapping[str, Any], run_again: Callable[[], Mapping[str, Any]]) -> bool:
    """The replay's kernels round otherwise, so where it differs from what forward `kept`, forward's own decide."""
    if not any(isinstance(x, Recording) for x in kept.values()) and _agree(kept, replayed):
        return False
    return not _agree(kept, run_again())


@torch.no_grad()
def _agree(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    pairs = [pair for name in old for pair in zip(_activations(old[name]), _activations(new[name]))]
    rounding = max([_LEAST_ROUNDING, *(torch.finfo(x.dtype).eps for x, _ in pairs)])
    return all(x is y or _is_near(x, y, rounding) for x, y in pairs)


def _activations(value: Any) -> list[Tensor]:
    """What an ATen operator saves beside them is a workspace, parts of which may never be written."""
    if isinstance(value, Recording):
        saved = saved_by([edge.node for edge in value.edges if edge], also=["saved_tensors"])
        return [x for _, x in saved if x.requires_grad and x.is_floating_point()]
    return [value] if isinstance(value, Tensor) and value.is_floating_point() and not value.is_sparse else []


def _is_near(x: Tensor, y: Tensor, rounding: float) -> bool:
    if x.shape != y.shape:
        return False
    distance, size = (torch.linalg.vector_norm(z.nan_to_num(0, 0, 0).double()) for z in (x - y, x))
    return bool(distance <= rounding * size)
