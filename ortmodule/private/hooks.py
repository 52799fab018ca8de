"""The hooks that other libraries put on weights and results."""

from collections.abc import Callable
from typing import Any

import torch


def has_accumulation_hook(x: Any) -> bool:
    """Other than ours."""
    hooks = getattr(x, "_post_accumulate_grad_hooks", None) or {}
    return any(not _module_of(hook).startswith("ortmodule.") for hook in hooks.values())


def only_starts_backward(hook: Callable[..., Any]) -> bool:
    """FSDP and DeepSpeed put such a hook on each result. Any one of them will do, and it ignores the gradient."""
    if _module_of(hook) == "deepspeed.runtime.utils":  # it scales the gradient, unless the engine has scaled the loss
        return hook(probe := torch.empty(0)) is probe
    return _module_of(hook).startswith("torch.distributed.fsdp._fully_shard.")


def _module_of(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))
