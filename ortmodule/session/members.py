"""What a wrapper's class has in front of the module's: a `forward` that can be replaced, and the other methods.

While Dynamo traces, each steps out of the way, so that an outer graph takes the module in.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ortmodule.private.opaque import graph_break
from ortmodule.session.entries import in_eager
from ortmodule.session.signatures import signature_of
from ortmodule.settings.outputs import check_names, keep_only


def members_for(original: type[nn.Module]) -> dict[str, Any]:
    members: dict[str, Any] = {"forward": Forward(original.forward)}
    for name in set(dir(original)) - {*dir(nn.Module), "module"}:
        if _is_plain_method(inspect.getattr_static(original, name)) and not name.endswith("__"):
            members[name] = Method(original, name, _SPECIAL.get(name, _entry)(original, name))
    return members


def _is_plain_method(member: Any) -> bool:
    suspends = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return inspect.isfunction(member) and not member.__code__.co_flags & suspends


class Forward:
    """A data descriptor, so that a library's `model.forward = ...` stays on the wrapper, out of the shared dict."""

    def __init__(self, original: Callable[..., Any]) -> None:
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            inner, session = self._ortmodule_inner, self._ortmodule_session
            outputs = session.settings.outputs if inner.training else ()
            if torch.compiler.is_dynamo_compiling():
                result = inner.forward(*args, **kwargs)
                if outputs:
                    result, known = keep_only(result, outputs)
                    check_names(result, outputs, known)
                return result
            if not torch.is_grad_enabled():
                self._ortmodule_entries.note_forward_without_gradients()
            # A parametrization of the wrapper itself puts its properties on the wrapper's class alone.
            own = "parametrizations" in inner._modules and "forward" not in vars(inner)
            target = types.MethodType(type(inner).forward, self) if own else inner.forward
            return session.run(inner, target, args, kwargs, outputs, session.settings.zero_padding)

        # Not functools.wraps: accelerate follows `__wrapped__`, and would run the module in eager.
        forward.__signature__ = signature_of(original)  # type: ignore[attr-defined]
        forward.__doc__ = original.__doc__
        self.function = forward

    def __get__(self, wrapper: Any, owner: Any = None) -> Any:
        if wrapper is None:
            return self.function
        patch = wrapper._ortmodule_patch
        if torch.compiler.is_dynamo_compiling():
            return functools.partial(self.function, wrapper) if patch is None else patch.target
        return types.MethodType(self.function if patch is None else patch.function, wrapper)

    def __set__(self, wrapper: Any, value: Any) -> None:
        function = value.__func__ if inspect.ismethod(value) and value.__self__ is wrapper else None
        if value is None or function is self.function:
            patch = None
        else:  # a library may put back what it has read
            patch = getattr(function, "patch", None)
            patch = patch if isinstance(patch, Patch) and patch.function is function else Patch(value, wrapper)
        object.__setattr__(wrapper, "_ortmodule_patch", patch)

    def __delete__(self, wrapper: Any) -> None:
        self.__set__(wrapper, None)


def replaced_forward(wrapper: Any) -> Any:
    return (patch := getattr(wrapper, "_ortmodule_patch", None)) and patch.target


class Patch:
    """A replaced `forward`. `function` captures it, and looks like it to a library that goes on to wrap it."""

    def __init__(self, target: Any, wrapper: Any) -> None:
        is_bound = inspect.ismethod(target) and target.__self__ is wrapper

        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            own = target if self is wrapper or not is_bound else types.MethodType(target.__func__, self)
            if torch.compiler.is_dynamo_compiling():
                return own(*args, **kwargs)
            return self._ortmodule_session.run(self._ortmodule_inner, own, args, kwargs)

        if not callable(target):
            raise TypeError(f"forward must be callable, and {type(target).__name__} is not")
        self.target, self.function = target, forward
        vars(forward).update(vars(target) if inspect.isroutine(target) else {}, patch=self)
        forward.__doc__ = target.__doc__
        try:
            signature = signature_of(target)
            first = inspect.Parameter(
                "self_" if "self" in signature.parameters else "self", inspect.Parameter.POSITIONAL_ONLY
            )
            vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
        except ValueError:  # a builtin
            pass


class Method:
    """The class still shows the module's own function, so that a check for an override finds what it did."""

    def __init__(self, original: type, name: str, function: Callable[..., Any]) -> None:
        self.original, self.name = original, name
        self.function = functools.wraps(getattr(original, name))(function)

    def __get__(self, wrapper: Any, owner: Any = None) -> Any:
        if wrapper is None:
            return getattr(self.original, self.name)
        if torch.compiler.is_dynamo_compiling():
            return functools.partial(self.function, wrapper)
        manages = self.name not in _SPECIAL and wrapper._ortmodule_entries.manages(self.name)
        return types.MethodType(getattr(self.original, self.name) if manages else self.function, wrapper)


def _entry(original: type, name: str) -> Callable[..., Any]:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return getattr(original, name)(self, *args, **kwargs)
        method = types.MethodType(getattr(original, name), self)
        return self._ortmodule_entries.call_method(name, method, args, kwargs)

    return call


def _in_eager(original: type, name: str) -> Callable[..., Any]:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            graph_break()
        model = self._ortmodule_inner if self._ortmodule_patch is None else self
        return in_eager(getattr(original, name), model, *args, **kwargs)

    return call


def _on_the_module(original: type, name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: getattr(original, name)(self._ortmodule_inner, *args, **kwargs)


# Decoding changes shapes with every token, and has no backward to speed up. FSDP finds its state by identity.
_SPECIAL = {"generate": _in_eager, "_get_fsdp_state": _on_the_module}
