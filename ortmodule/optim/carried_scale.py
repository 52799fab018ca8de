"""Which loss scale an optimizer's gradients carry, whoever cleared them and whichever backward made them."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ortmodule_kernels import multi_tensor

_INSTANCES: "weakref.WeakSet[CarriedScale]" = weakref.WeakSet()
_RUNNING: dict["CarriedScale", Tensor] = {}  # each scaled backward in progress; it may reach others' parameters too


class CarriedScale:
    """Keeps all gradients at one scale: before any of another scale are added, those present are converted to it."""

    def __init__(self) -> None:
        self.scale: Tensor | None = None  # None for plain gradients; never changed in place
        self.norm: Tensor | None = None  # the unscaled one, from when it is taken until more gradients arrive
        self._is_cleared = True  # no backward has been seen since, so there is nothing to convert
        self._watched: dict[int, tuple[Tensor, RemovableHandle]] = {}
        weakref.finalize(self, _unhook, self._watched)
        _INSTANCES.add(self)

    def watch(self, parameters: Iterable[Tensor]) -> None:
        """Takes them over from any other optimizer, so that no gradient is converted twice."""
        for parameter in parameters:
            if id(parameter) not in self._watched and parameter.requires_grad:
                for other in _INSTANCES:
                    if taken := other._watched.pop(id(parameter), None):
                        taken[1].remove()
                hook = unserializable_hook(functools.partial(_on_gradient, weakref.ref(self), id(parameter)))
                self._watched[id(parameter)] = parameter, parameter.register_hook(hook)

    def backward(self, loss: Tensor, scale: Tensor, options: dict[str, Any]) -> None:
        try:
            _RUNNING[self] = scale
            self._convert()
            (loss.float() * scale.to(loss.device)).backward(**options)
        finally:
            _RUNNING.pop(self, None)

    def clear(self) -> None:
        self.scale, self.norm, self._is_cleared = None, None, True

    def _arriving(self) -> Tensor | None:
        return _RUNNING[self] if self in _RUNNING else next(iter(_RUNNING.copy().values()), None)

    def _convert(self) -> None:
        old, new = self.scale, self._arriving()
        if old is not new and not self._is_cleared:
            _multiply([gradient for p, _ in self._watched.values() if (gradient := p.grad) is not None], new, old)
        self.scale, self.norm, self._is_cleared = new, None, False


def _on_gradient(reference: Callable[[], CarriedScale | None], key: int, gradient: Tensor) -> None:
    self = reference()
    if self and (self.scale is not self._arriving() or self._is_cleared or self.norm is not None):
        # `autograd.grad` comes here too, but only a backward that adds to `.grad` goes on to run the parameter's node.
        with torch.enable_grad():
            node = get_gradient_edge(self._watched[key][0]).node

        def once(gradients: Any) -> None:
            handle.remove()  # the node may outlive this backward, as under DDP
            if self := reference():
                self._convert()

        handle = node.register_prehook(once)


@torch.no_grad()
def _multiply(gradients: list[Tensor], by: Tensor | None, over: Tensor | None) -> None:
    if gradients:
        one = torch.ones((), dtype=torch.float32, device=gradients[0].device)
        factor = (one if by is None else by.to(one)) / (one if over is None else over.to(one))
        dense = [gradient for gradient in gradients if not gradient.is_sparse]
        multi_tensor.scale(dense, dense, factor)
        for gradient in gradients:
            if gradient.is_sparse:
                gradient.copy_(gradient.to(torch.promote_types(gradient.dtype, one.dtype)) * factor)


def _unhook(watched: dict[int, tuple[Tensor, RemovableHandle]]) -> None:
    for _, handle in watched.values():
        handle.remove()
