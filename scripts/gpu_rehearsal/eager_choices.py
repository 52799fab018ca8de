"""The ATen functions that ask the GPU which kernel to take, answered as a recent GPU would."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Always one fused kernel, which is eager at its best."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        zero, hidden = (torch.scalar_tensor(x, dtype=q.dtype, device=q.device) for x in (0, -torch.inf))
        attn_mask = torch.where(attn_mask, zero, hidden)
    if attn_mask is None and q.dtype != torch.float32:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    bias = None if attn_mask is None else attn_mask.expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, dropout_p, is_causal, scale=scale)[0]


_ANSWERS = {aten.scaled_dot_product_attention.default: _attention}


@contextlib.contextmanager
def eager_choices() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for op, answer in _ANSWERS.items():
            with warnings.catch_warnings(action="ignore"):
                library.impl(op, answer, "AutogradCUDA")
            stack.enter_context(mock.patch.dict(op.py_kernels, {_COMPOSITE: answer}))
        stack.enter_context(mock.patch.object(torch._C, "_select_conv_backend", _convolution_backend))
        yield


def _convolution_backend(*args: Any, **kwargs: Any) -> Any:
    return torch._C._ConvBackend.Cudnn
