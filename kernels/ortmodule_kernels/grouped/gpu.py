"""Launches the Triton kernels. Torch has one for bfloat16 alone, and for other types waits for `ends` to loop."""

import os
from typing import Any

import torch
from torch import Tensor

from ..generated import can_compile

_BLOCK, _STEP = 64, 32


def refusal(a: Tensor, b: Tensor, ends: Tensor) -> str | None:
    if not (a.is_cuda and can_compile("cuda")):
        return "it needs a GPU and Triton"
    if a.dtype != b.dtype or a.dtype not in (torch.float32, torch.float16):
        return f"it does not compute in {a.dtype}"
    return None if a.numel() and b.numel() and len(ends) else "an operand is empty"


def product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    out = x.new_zeros(len(x), weights.shape[2])
    operands = _matrix(x), _matrix(weights), weights.stride(0), ends.contiguous(), out
    _launch("grouped_product", x, weights.shape, out.shape, operands)
    return out


def outer_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    out = a.new_empty(len(ends), a.shape[1], b.shape[1])
    operands = _matrix(a), _matrix(b), ends.contiguous(), _matrix(out), out.stride(0)
    _launch("grouped_outer_product", a, out.shape, out.shape[1:], operands)
    return out


def _matrix(x: Tensor) -> tuple[Any, ...]:
    return x, *x.stride()[-2:]


def _launch(name: str, x: Tensor, weights: torch.Size, tiled: torch.Size, operands: tuple[Any, ...]) -> None:
    from . import gpu_kernels

    grid = *(-(-size // _BLOCK) for size in tiled), weights[0]
    with torch.cuda.device(x.device if x.is_cuda else -1):
        getattr(gpu_kernels, name)[grid](
            *operands, len(x), *weights[1:], BLOCK=_BLOCK, STEP=_STEP, PRECISION=_precision(x.dtype)
        )


def _precision(dtype: torch.dtype) -> str:
    if dtype != torch.float32 or os.environ.get("TRITON_INTERPRET") == "1":
        return "ieee"
    backends: Any = torch.backends
    return "tf32" if backends.cuda.matmul.fp32_precision == "tf32" else "bf16x6"  # float32's accuracy, on tensor cores
