"""The product of a mixture of experts: rows `ends[g - 1]:ends[g]` of `x` times `weights[g]`. Later rows give zeros.

Torch has a GPU kernel for bfloat16 alone. For other types it loops over the groups, and waits for `ends` to do so.
"""

import itertools
import os
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from .choice import Choice, bucket, random_like
from .generated import can_compile

_BLOCK, _STEP = 64, 32


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return _GroupedProduct.apply(x, weights, ends)  # type: ignore[no-any-return]


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor) -> Any:
        ctx.save_for_backward(x, weights, ends)
        return product(x, weights, ends)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weights, ends = ctx.saved_tensors
        dx = product(dy, weights.mT, ends) if ctx.needs_input_grad[0] else None
        return dx, weight_gradient(x, weights, ends, dy) if ctx.needs_input_grad[1] else None, None


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def _looped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    out = x.new_zeros(len(x), weights.shape[2])
    for group, rows in _groups(ends):
        torch.mm(x[rows], weights[group], out=out[rows])
    return out


def _looped_weight_gradient(x: Tensor, weights: Tensor, ends: Tensor, dy: Tensor) -> Tensor:
    out = torch.empty_like(weights)
    for group, rows in _groups(ends):
        torch.mm(x[rows].T, dy[rows], out=out[group])
    return out


def _size_class(x: Tensor, weights: Tensor, *_: Tensor) -> Hashable:
    return str(x.device), x.dtype, bucket(len(x)), tuple(weights.shape), weights.stride(2) == 1


def _sample(*tensors: Tensor) -> Any:
    return [random_like(x, seed) if x.is_floating_point() else x for seed, x in enumerate(tensors)], {}


def _refusal(x: Tensor, weights: Tensor, *_: Tensor) -> str | None:
    if not (x.is_cuda and can_compile("cuda")):
        return "it needs a GPU and Triton"
    if x.dtype != weights.dtype or x.dtype not in (torch.float32, torch.float16):
        return f"it does not compute in {x.dtype}"
    return None if x.numel() and weights.numel() else "an operand is empty"


product = Choice("grouped_product", _looped_product, _size_class, _sample, may_draw=False)
weight_gradient = Choice("grouped_weight_gradient", _looped_weight_gradient, _size_class, _sample, may_draw=False)


@product.candidate("triton", _refusal)
def triton_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    out = x.new_zeros(len(x), weights.shape[2])
    operands = _matrix(x), _matrix(weights), weights.stride(0), ends.contiguous(), out
    _launch("grouped_product", x, weights, out.shape, operands)
    return out


@weight_gradient.candidate("triton", _refusal)
def triton_weight_gradient(x: Tensor, weights: Tensor, ends: Tensor, dy: Tensor) -> Tensor:
    out = torch.empty_like(weights)
    operands = _matrix(x), _matrix(dy), ends.contiguous(), _matrix(out), out.stride(0)
    _launch("grouped_weight_gradient", x, weights, out.shape[1:], operands)
    return out


def _matrix(x: Tensor) -> tuple[Any, ...]:
    return x, *x.stride()[-2:]


def _launch(name: str, x: Tensor, weights: Tensor, tiled: torch.Size, operands: tuple[Any, ...]) -> None:
    from . import grouped_kernels

    grid = *(-(-size // _BLOCK) for size in tiled), len(weights)
    with torch.cuda.device(x.device if x.is_cuda else -1):
        getattr(grouped_kernels, name)[grid](
            *operands, len(x), *weights.shape[1:], BLOCK=_BLOCK, STEP=_STEP, PRECISION=_precision(x.dtype)
        )


def _precision(dtype: torch.dtype) -> str:
    if dtype != torch.float32 or os.environ.get("TRITON_INTERPRET") == "1":
        return "ieee"
    backends: Any = torch.backends
    return "tf32" if backends.cuda.matmul.fp32_precision == "tf32" else "bf16x6"  # float32's accuracy, on tensor cores
