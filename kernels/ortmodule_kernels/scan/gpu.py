"""Launches the Triton kernel. With `y` it is backward, and `b` is the gradient."""

from typing import Any

import torch
from torch import Tensor

from ..generated import can_compile

_BLOCK = 128


def refusal(a: Tensor, b: Tensor, start: Tensor | None, reverse: bool, y: Tensor | None = None) -> str | None:
    if not (a.is_cuda and can_compile("cuda")):
        return "it needs a GPU and Triton"
    return None if a.dtype == torch.float32 and a.numel() else "not float32, or empty"


def run(a: Tensor, b: Tensor, start: Tensor | None, reverse: bool, y: Tensor | None = None) -> Any:
    from . import gpu_kernels

    given = [x if x is None else x.contiguous() for x in (a, b, start, y)]
    out, db, columns = a.new_empty(a.shape), None if y is None else a.new_empty(a.shape), a.numel() // len(a)
    with torch.cuda.device(a.device if a.is_cuda else -1):
        gpu_kernels.scan[(-(-columns // _BLOCK),)](
            *given, out, db, len(a), columns, DESCENDS=reverse != (y is not None), BLOCK=_BLOCK
        )
    return out if y is None else (out, db)
