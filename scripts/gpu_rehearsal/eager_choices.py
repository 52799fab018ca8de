"""The ATen functions that ask the GPU which kernel to take, answered as a recent GPU would."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ortmodule.private import autocast

from .tensors import GpuTensors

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


def _grouped_product(a: Tensor, b: Tensor, offs: Tensor, bias: None = None, out_dtype: None = None) -> Tensor:
    """But for bfloat16, ATen copies the offsets to the host and loops over the groups."""
    groups = list(
        itertools.starmap(slice, itertools.pairwise([0, *aten._to_copy(offs, device=torch.device("cpu")).tolist()]))
    )
    if b.dim() == 2:
        out = a.new_empty(len(groups), len(a), b.shape[1])
        parts = [(a[:, rows], b[rows], out[group]) for group, rows in enumerate(groups)]
    else:
        out = a.new_empty(len(a), b.shape[2])
        parts = [(a[rows], b[group], out[rows]) for group, rows in enumerate(groups)]
    for left, right, result in parts:
        torch.mm(left, right, out=result)
    return out


class _Lstm(torch.autograd.Function):
    """cuDNN's layer, which counts as one launch in each direction."""

    @staticmethod
    def forward(ctx: Any, tensors: GpuTensors, x: Tensor, h: Tensor, *others: Tensor) -> Any:
        ctx.tensors, ctx.given = tensors, (x, h, *others)
        results = x.new_empty((*x.shape[:2], h.shape[2])), x.new_empty(h.shape), x.new_empty(h.shape)
        tensors.counts.add_kernel("cudnn_rnn", (ctx.given, results))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        results = list(map(torch.empty_like, ctx.given))
        ctx.tensors.counts.add_kernel("cudnn_rnn_backward", (ctx.given, gradients, results))
        return None, *results


def _lstm(tensors: GpuTensors, x: Tensor, states: list[Tensor], weights: list[Tensor], *options: Any) -> Any:
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype
    return _Lstm.apply(tensors, *(tensor.to(dtype) for tensor in (x, *states, *weights)))


@contextlib.contextmanager
def eager_choices(tensors: GpuTensors) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        attention = aten.scaled_dot_product_attention.default
        library.impl(attention, _attention, "AutogradCUDA")
        stack.enter_context(mock.patch.dict(attention.py_kernels, {_COMPOSITE: _attention}))
        tensors.opened[aten._grouped_mm.default] = _grouped_product
        library.impl(aten.lstm.input, functools.partial(_lstm, tensors), "AutogradCUDA")
        stack.enter_context(mock.patch.object(autocast, "_ask_cudnn", lambda device, given, dtype: dtype))
        stack.enter_context(mock.patch.object(torch.nn.RNNBase, "flatten_parameters", lambda self: None))
        stack.enter_context(mock.patch.object(torch._C, "_select_conv_backend", _convolution_backend))
        yield


def _convolution_backend(*args: Any, **kwargs: Any) -> Any:
    return torch._C._ConvBackend.Cudnn
