"""`ORTFunction`: a plain function that uses models, captured together with them."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from ortmodule.options import DebugOptions
from ortmodule.session.session import Session
from ortmodule.settings import resolve


class ORTFunction:
    """Calls `function` through ONNX, as one graph with the models that it calls, wrapped or not.

    It takes the settings of `ORTModule`, works as a decorator of functions and methods, and can be given to `explain`.
    """

    def __init__(
        self, function: Callable[..., Any], debug_options: DebugOptions | None = None, **settings: Any
    ) -> None:
        if isinstance(function, torch.nn.Module) or not callable(function):
            raise TypeError(f"ORTFunction wraps a function, not {type(function).__name__}; ORTModule wraps a module")
        functools.update_wrapper(self, function, updated=())
        self._function, self._arguments = function, (debug_options, settings)
        title = getattr(function, "__name__", type(function).__name__)
        self._ortmodule_session = Session(title, resolve(debug_options, settings))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._function(*args, **kwargs)
        session = self._ortmodule_session
        return session.run(None, self._function, args, kwargs, session.settings.outputs, session.settings.zero_padding)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A decorated function is stored by name, as it is in eager: its name now means this object."""
        owner, name = sys.modules.get(self.__module__), vars(self).get("__qualname__", "")
        for part in name.split("."):
            owner = getattr(owner, part, None)
        debug_options, settings = self._arguments
        return name if owner is self else (functools.partial(ORTFunction, **settings), (self._function, debug_options))
