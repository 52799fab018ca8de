"""A trace that only finds out whether a method computes with parameters."""

import collections
import types
from collections.abc import Collection
from typing import Any

import torch

from ortmodule.private import internals


class Answer(BaseException):
    """Ends a trace that was a question."""


class Question:
    """Follows a trace up to the first operator that combines a parameter with other data, in the caller's mode."""

    loops = dead_end = None

    def __init__(self) -> None:
        self._needs_gradients = torch.is_grad_enabled()
        self._visits: collections.Counter[Any] = collections.Counter()

    def before_call(self, site: Any, target: Any, arguments: Any) -> None:
        nodes = [x.node for x in internals.leaves(arguments) if isinstance(x, torch.fx.Proxy)]
        kinds = {_is_of_parameters(node) for node in nodes if isinstance(node.meta.get("example_value"), torch.Tensor)}
        if len(kinds) == 2 and not str(getattr(target, "__name__", target)).endswith(("_", "setitem")):
            if torch.is_grad_enabled() or not self._needs_gradients:
                raise Answer(True)
            self._visits.update(filter(_is_of_parameters, nodes))
            if max(self._visits.values()) > 2:  # the method generates, which could take long to trace
                raise Answer(False)

    def before_break(self, *_: Any) -> None:
        raise Answer(False)

    def before_inlining(self, line: int, code: types.CodeType) -> None:
        pass

    def symbolic_axes(self, x: torch.Tensor) -> Collection[int]:
        return ()

    on_guards = before_break


def _is_of_parameters(node: torch.fx.Node) -> bool:
    if node.op == "placeholder":
        return isinstance(node.meta.get("example_value"), torch.nn.Parameter)
    return any(map(_is_of_parameters, node.all_input_nodes[:1]))
