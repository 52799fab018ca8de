"""`ORTModule`: the same module, with a `forward` that runs through ONNX.

A wrapper is an instance of a subclass of the module's class, and shares the module's `__dict__`. So every attribute,
method, hook and `isinstance` check is the module's own, and nothing needs forwarding.
"""

import copy
import functools
import inspect
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ortmodule.options import DebugOptions
from ortmodule.report import Report
from ortmodule.session import Session
from ortmodule.settings import resolve
from ortmodule.signatures import signature_of
from ortmodule_kernels import buffers

_SLOTS = ("_ortmodule_inner", "_ortmodule_session", "_ortmodule_arguments", "_ortmodule_patch")


class ORTModule(nn.Module):
    """Trains `module`'s own parameters, faster. `settings` are listed in docs/settings.md."""

    __slots__ = _SLOTS
    _ortmodule_inner: Any
    _ortmodule_session: Session
    _ortmodule_arguments: tuple[DebugOptions | None, dict[str, Any]]
    _ortmodule_wraps: Any = None  # on a generated class, the class of the module

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls._ortmodule_wraps is not None:  # the module's own code calls its class, as a Sequential does for a slice
            return cls._ortmodule_wraps(*args, **kwargs)
        module = args[0] if args else kwargs.get("module")
        if not isinstance(module, nn.Module):
            raise TypeError(f"ORTModule wraps a torch.nn.Module, not {type(module).__name__}")
        return object.__new__(_wrapper_class(cls, type(unwrap(module))))

    def __init__(self, module: nn.Module, debug_options: DebugOptions | None = None, **settings: Any) -> None:
        module = unwrap(module)
        session = Session(type(module).__name__, resolve(debug_options, settings))
        for name, value in zip(("__dict__", *_SLOTS), (vars(module), module, session, (debug_options, settings), None)):
            object.__setattr__(self, name, value)
        weakref.finalize(self, buffers.release).atexit = False

    @property
    def module(self) -> Any:
        """The module itself, which runs in eager; unless it has a member of this name."""
        inner = self._ortmodule_inner
        return inner.module if "module" in self._modules or "module" in vars(self) else inner

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and not issubclass(value, ORTModule):  # a lazy module takes its final form
            self._ortmodule_inner.__class__ = value
            object.__setattr__(self, name, _wrapper_class(ORTModule, value))
        elif name in ("forward", "__class__"):
            object.__setattr__(self, name, value)
        elif name == "module":
            setattr(self._ortmodule_inner, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore, (self._ortmodule_inner, *self._ortmodule_arguments)

    def __copy__(self) -> Any:
        return restore(copy.copy(self._ortmodule_inner), *self._ortmodule_arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        inner = copy.deepcopy(self._ortmodule_inner, memo)
        return memo[id(self)] if id(self) in memo else restore(inner, *self._ortmodule_arguments)

    def _replicate_for_data_parallel(self) -> Any:
        self._ortmodule_session.note_eager_call(
            "DataParallel copies the module on each call; use DistributedDataParallel"
        )
        return self._ortmodule_inner._replicate_for_data_parallel()


def restore(module: nn.Module, debug_options: DebugOptions | None, settings: dict[str, Any]) -> ORTModule:
    """Pickles name this function, so it keeps its place and its arguments."""
    try:
        return ORTModule(module, debug_options, **settings)
    except OSError as error:  # on another machine, the model matters more than its debug files
        warnings.warn(f"the restored wrapper saves no graphs: {error}", stacklevel=2)
        return ORTModule(module, debug_options, **settings | {"save_onnx": False})


def reconfigure(wrapper: Any, debug_options: DebugOptions | None, settings: dict[str, Any]) -> None:
    """Start afresh, with these arguments on top of those that the wrapper was made with."""
    (old_options, old_settings), patch = wrapper._ortmodule_arguments, wrapper._ortmodule_patch
    ORTModule.__init__(wrapper, wrapper, debug_options or old_options, **(old_settings | settings))
    wrapper.forward = patch


def unwrap(module: Any) -> nn.Module:
    return module._ortmodule_inner if isinstance(module, ORTModule) else module


def session_of(model: Any) -> Session:
    """The session of a wrapper, or of the one wrapper inside another module such as DistributedDataParallel."""
    found = [m for m in model.modules() if isinstance(m, ORTModule)] if isinstance(model, nn.Module) else []
    if not found or (len(found) > 1 and found[0] is not model):
        raise TypeError(
            f"expected an ORTModule or a module with one in it; this {type(model).__name__} has {len(found)}"
        )
    return found[0]._ortmodule_session


def explain(model: nn.Module) -> Report:
    """The graphs, rewrites, kernels, graph breaks and fallbacks of the calls so far."""
    session = session_of(model)
    return Report(session.title, session.record)


def terminate(model: nn.Module) -> None:
    """From any thread, make the run in progress, or else the next one, raise `Terminated` between two nodes."""
    session_of(model).stop.append(True)


class _Forward:
    """A data descriptor, so that a library's `model.forward = ...` stays on the wrapper, out of the shared dict."""

    def __init__(self, original: Callable[..., Any]) -> None:
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            inner = self._ortmodule_inner
            # A parametrization of the wrapper itself puts its properties on the wrapper's class alone.
            own = "parametrizations" in inner._modules and "forward" not in vars(inner)
            target = types.MethodType(type(inner).forward, self) if own else inner.forward
            return self._ortmodule_session.run(inner, target, args, kwargs)

        # Not functools.wraps: accelerate follows `__wrapped__`, and would run the module in eager.
        forward.__signature__ = signature_of(original)  # type: ignore[attr-defined]
        forward.__doc__ = original.__doc__
        self.function = forward

    def __get__(self, wrapper: Any, owner: Any = None) -> Any:
        if wrapper is None:
            return self.function
        patch = wrapper._ortmodule_patch
        if patch is not None:
            return patch
        if torch.compiler.is_dynamo_compiling():  # an outer wrapper, or torch.compile, takes the module into its graph
            return wrapper._ortmodule_inner.forward
        return types.MethodType(self.function, wrapper)

    def __set__(self, wrapper: Any, value: Any) -> None:
        object.__setattr__(wrapper, "_ortmodule_patch", value)

    def __delete__(self, wrapper: Any) -> None:
        self.__set__(wrapper, None)


# Decoding changes shapes with every token, and has no backward to speed up. FSDP finds its state by identity.
_METHODS_OF_THE_MODULE = ("generate", "_get_fsdp_state")


def _on_the_module(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method(self._ortmodule_inner, *args, **kwargs)

    return call


_classes: weakref.WeakValueDictionary[tuple[type, type], type] = weakref.WeakValueDictionary()


def _wrapper_class(base: type, original: Any) -> Any:
    if (known := _classes.get((base, original))) is not None:
        return known
    members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__slots__": (), "_ortmodule_wraps": original, "forward": _Forward(original.forward)}
    for name in _METHODS_OF_THE_MODULE:
        if inspect.isfunction(method := inspect.getattr_static(original, name, None)):
            members[name] = _on_the_module(method)
    bases = (base,) if original is nn.Module else (base, original)
    created = _classes[base, original] = types.new_class(
        original.__name__, bases, exec_body=lambda n: n.update(members)
    )
    return created
