"""torch.compile on the pretended GPU. Inductor writes its program as usual, which then runs on fake tensors."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch.utils import _triton

from .device import Binary, Gpu

_BOUND_AT_IMPORT = "get_device_properties", "is_bf16_supported", "current_device"


def _reinterpret(x: Tensor, shape: Any, strides: Any, offset: int = 0) -> Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + offset)


def _empty(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _nothing(*_: Any, **__: Any) -> None:
    pass


@contextlib.contextmanager
def pretended_inductor(gpu: Gpu) -> Iterator[None]:
    """Padding of products and folding of constants are off, since they run kernels."""
    with (
        config.patch(fx_graph_cache=False, compile_threads=1, size_asserts=False),
        config.patch(shape_padding=False, joint_graph_constant_folding=False),
        mock.patch.object(AsyncCompile, "triton", lambda _, name, *__, **___: Binary(gpu, name.rpartition("_")[0])),
        mock.patch.multiple(
            torch._C._dynamo.guards,
            _empty_strided_cuda=_empty,
            _reinterpret_tensor=_reinterpret,
            assert_alignment=_nothing,
        ),
        mock.patch.object(torch.cuda, "set_device", _nothing),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", torch.cuda.get_device_properties),
        mock.patch.multiple(CudaInterface, **{name: getattr(torch.cuda, name) for name in _BOUND_AT_IMPORT}),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch.object(_triton, "triton_hash_with_backend", lambda: ""),
    ):
        yield
    torch.compiler.reset()
