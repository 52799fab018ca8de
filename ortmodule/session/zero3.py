"""DeepSpeed's ZeRO-3 gathers weights in hooks around each module, and a graph ends at each hook.

So a block of a container takes the weights inside it as its own, and their hooks rest while it runs. That is what
`fully_shard` on each block does. DeepSpeed's own "leaf modules" would also change when gradients are reduced, and lose
those of a block whose positional arguments have none.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

_HOOKS_FILE = "deepspeed.runtime.zero.parameter_offload"
_CONTAINERS = (nn.ModuleList, nn.Sequential)

_between_graphs = torch.compiler.disable(reason="ZeRO-3")


def gather_by_block(model: nn.Module) -> None:
    """Does nothing unless ZeRO-3 has put new hooks on `model`."""
    if _HOOKS_FILE not in sys.modules or not any(map(_is_deepspeeds, model._forward_hooks.values())):
        return
    for module in model.modules():
        for hooks in _hooks_of(module):
            hooks.update({key: _Untraced(hook) for key, hook in hooks.items() if _is_deepspeeds(hook)})
    for block in _blocks_in(model):
        for weight in block.parameters():
            sys.modules["deepspeed"].zero.register_external_parameter(block, weight)
        if not any(isinstance(getattr(hook, "__self__", None), _Rest) for hook in block._forward_hooks.values()):
            rest = _Rest()
            block.register_forward_pre_hook(rest.begin)
            block.register_forward_hook(rest.end, prepend=True, always_call=True)


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        has_forward = type(child).forward is not nn.Module.forward
        if isinstance(module, _CONTAINERS) and has_forward and child._modules:
            yield child
        else:
            yield from _blocks_in(child)


def _hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def _is_deepspeeds(hook: Any) -> bool:
    """Some are inside a decorator that keeps nothing of them."""
    if not inspect.isfunction(hook) or not str(hook.__module__).startswith("deepspeed."):
        return False
    inner = inspect.getclosurevars(hook).nonlocals.values() if hook.__module__ != _HOOKS_FILE else [hook]
    return any(inspect.isfunction(function) and function.__module__ == _HOOKS_FILE for function in inner)


class _Untraced:
    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    @_between_graphs
    def __call__(self, *arguments: Any) -> Any:
        return self._hook(*arguments)


class _Rest:
    """Takes DeepSpeed's hooks off the modules inside a block, from the start of its call to the end."""

    def __init__(self) -> None:
        self._taken: list[tuple[dict[int, Any], int, _Untraced]] = []

    @_between_graphs
    def begin(self, block: nn.Module, *_: Any) -> None:
        for hooks in (hooks for module in block.modules() if module is not block for hooks in _hooks_of(module)):
            self._taken += [(hooks, key, hooks.pop(key)) for key in list(hooks) if isinstance(hooks[key], _Untraced)]

    @_between_graphs
    def end(self, *_: Any) -> None:
        for hooks, key, hook in self._taken:
            hooks[key] = hook
        self._taken.clear()
