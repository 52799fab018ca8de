"""What is known about the call in progress, and the names that it gives to tensors."""

import inspect
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ortmodule.capture.export import Label
from ortmodule.fallback import Cause
from ortmodule.private import internals
from ortmodule.reports.progress import Progress
from ortmodule.session.signatures import signature_of


def named_arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    """Each leaf of the arguments, named after its parameter and its place in that."""
    try:
        signature = signature_of(function)
        given = signature.bind(*args, **kwargs).arguments
        extra = [name for name in given if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD]
        given.update(given.pop(extra[0]) if extra else {})
    except (TypeError, ValueError):
        given = {"input": args, **kwargs}
    return [("_".join(map(str, path)), x) for path, x in internals.named_leaves(dict(given))]


class Call:
    __slots__ = ("args", "eager_work", "fallbacks", "function", "kwargs", "module", "outer", "progress")

    def __init__(self, module: nn.Module | None, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.module, self.function, self.args, self.kwargs = module, function, args, kwargs
        self.outer: Call | None = None  # after a graph break, a call may enter its own wrapper again
        self.fallbacks: list[Cause] = []
        self.progress: Progress | None = None
        self.eager_work: Mapping[str, int] | None = None  # if the call was audited

    def entry(self) -> Any:
        """Equal for the calls of one function on one kind of module."""
        function = self.function
        return id(getattr(function, "__func__", function)), type(getattr(function, "__self__", None))

    def labels(self) -> dict[int, Label]:
        arguments = named_arguments(self.function, self.args, self.kwargs)
        labels = {id(x): Label(name) for name, x in reversed(arguments)}
        for prefix, module in arguments if self.module is None else [("", self.module)]:
            if isinstance(module, nn.Module):
                state = itertools.chain(module.named_parameters(prefix), module.named_buffers(prefix))
                labels |= {id(x): Label(name, is_state=True) for name, x in state}
        return labels


class Current(threading.local):
    call: Call | None = None


class _Eager(threading.local):
    everything = False  # no wrapper captures, as during `generate`


eager = _Eager()
