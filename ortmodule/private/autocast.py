"""What autocast does inside composite operators, which fake tensors do not show by themselves."""

import functools
from typing import Any

import torch
from torch import Tensor

from ortmodule.private.fakes import unset_fake_temporarily
from ortmodule.private.names import private

_without_modes = private("torch.utils._python_dispatch._disable_current_modes")

DEVICES = {"cuda"}


def is_autocast(x: Any, on_cpu_too: bool = False) -> bool:
    is_eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    return (
        is_eligible
        and (x.device.type in DEVICES or (on_cpu_too and x.is_cpu))
        and torch.is_autocast_enabled(x.device.type)
    )


def widened(x: Any) -> Any:
    return x.float() if is_autocast(x) else x


def cast_floats(nested: Any, dtype: torch.dtype) -> Any:
    if isinstance(nested, list | tuple):
        return type(nested)(cast_floats(item, dtype) for item in nested)
    return nested.to(dtype) if isinstance(nested, Tensor) and nested.is_floating_point() else nested


def recurrent_dtype(x: Tensor, states: Any, is_gated: bool) -> torch.dtype | None:
    """That of a recurrent layer's results under autocast. None where they differ, or a GPU does not use cuDNN."""
    if x.is_cpu and isinstance(states, Tensor):  # a GRU mixes its old state into the new one
        narrow = torch.get_autocast_dtype("cpu")
        return torch.promote_types(states.dtype, narrow) if is_gated else narrow
    if x.is_cpu:
        is_onednns = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        return torch.get_autocast_dtype("cpu") if is_onednns and states[0].shape[-1] == states[1].shape[-1] else None
    return _ask_cudnn(x.device, x.dtype, torch.get_autocast_dtype("cuda")) if torch.backends.cudnn.enabled else None


@functools.cache
def _ask_cudnn(device: torch.device, given: torch.dtype, autocast: torch.dtype) -> torch.dtype | None:
    """Some versions of torch take float16 whatever autocast's dtype is, so a tiny layer is run to find out."""
    with unset_fake_temporarily(), _without_modes():
        layer = torch.nn.RNN(8, 8, device="meta").to_empty(device=device)
        x = torch.zeros(1, 1, 8, dtype=given, device=device)
        if not torch.backends.cudnn.is_acceptable(x):
            return None
        with torch.no_grad(), torch.autocast("cuda", autocast, cache_enabled=False):
            return layer(x)[0].dtype  # type: ignore[no-any-return]
