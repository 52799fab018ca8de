"""`ORTModule`: the same module, with a `forward` that runs through ONNX.

A wrapper is an instance of a subclass of the module's class, and shares the module's `__dict__`. So every attribute,
method, hook and `isinstance` check is the module's own, and nothing needs forwarding.
"""

import copy
import inspect
import pickle
import types
import warnings
import weakref
from typing import Any

import torch
from torch import nn

from ortmodule.function import ORTFunction
from ortmodule.options import DebugOptions
from ortmodule.reports.report import Report
from ortmodule.session.entries import Entries
from ortmodule.session.members import members_for, replaced_forward
from ortmodule.session.session import Session
from ortmodule.settings import resolve
from ortmodule_kernels import buffers

_SLOTS = ("_ortmodule_inner", "_ortmodule_session", "_ortmodule_entries", "_ortmodule_arguments", "_ortmodule_patch")


class ORTModule(nn.Module):
    """Trains `module`'s own parameters, faster.

    The result is an instance of the module's class, and shares its attributes, hooks and `state_dict`. Each of the
    `settings` is also an `ORTMODULE_*` variable; the manual's page on settings lists them.
    """

    __slots__ = _SLOTS
    _ortmodule_inner: Any
    _ortmodule_session: Session
    _ortmodule_entries: Entries
    _ortmodule_base: type  # on a generated class: ORTModule, or the user's subclass of it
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
        forward, module = replaced_forward(module) if isinstance(module, ORTModule) else None, unwrap(module)
        session = Session(type(module).__name__, resolve(debug_options, settings), module)
        state = module, session, Entries(module, session), (debug_options, settings), None
        for name, value in zip(("__dict__", *_SLOTS), (vars(module), *state)):
            object.__setattr__(self, name, value)
        if forward is not None:
            self.forward = forward
        weakref.finalize(self, buffers.release).atexit = False

    @property
    def module(self) -> Any:
        """The module itself, which runs in eager; unless it has a member of this name."""
        inner = self._ortmodule_inner
        return inner.module if "module" in self._modules or "module" in vars(self) else inner

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and not issubclass(value, ORTModule):  # a lazy module takes its final form
            self._ortmodule_inner.__class__ = value
            object.__setattr__(self, name, _wrapper_class(self._ortmodule_base, value))
        elif name in ("forward", "__class__"):
            object.__setattr__(self, name, value)
        elif name == "module":
            setattr(self._ortmodule_inner, name, value)
        else:
            super().__setattr__(name, value)
            if isinstance(value, nn.Module) and not torch.compiler.is_dynamo_compiling():
                self._ortmodule_entries.refresh()

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        self._ortmodule_entries.refresh()

    def __reduce_ex__(self, protocol: Any) -> Any:
        subclass = () if self._ortmodule_base is ORTModule else (self._ortmodule_base,)
        arguments = self._ortmodule_inner, *self._ortmodule_arguments, *subclass
        return restore, arguments, _stored_forward(self), None, None, restore_forward

    def __copy__(self) -> Any:
        twin = restore(copy.copy(self._ortmodule_inner), *self._ortmodule_arguments, self._ortmodule_base)
        if (forward := replaced_forward(self)) is not None:
            twin.forward = forward
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        inner = copy.deepcopy(self._ortmodule_inner, memo)
        if id(self) not in memo:  # else the module refers to its wrapper
            memo[id(self)] = twin = restore(inner, *self._ortmodule_arguments, self._ortmodule_base)
            if (forward := replaced_forward(self)) is not None:
                twin.forward = copy.deepcopy(forward, memo)
        memo[id(self)]._ortmodule_entries.refresh()
        return memo[id(self)]

    def _replicate_for_data_parallel(self) -> Any:
        self._ortmodule_session.note_eager_call(
            "DataParallel copies the module on each call; use DistributedDataParallel"
        )
        return self._ortmodule_inner._replicate_for_data_parallel()


def restore(
    module: nn.Module, debug_options: DebugOptions | None, settings: dict[str, Any], base: type = ORTModule
) -> ORTModule:
    """Pickles name this function and the next, so they keep their places and their arguments.

    A subclass's `__init__` does not run again. What it has set is in the module's `__dict__`.
    """
    wrapper: Any = object.__new__(_wrapper_class(base, type(module)))
    try:
        ORTModule.__init__(wrapper, module, debug_options, **settings)
    except OSError as error:  # on another machine, the model matters more than its debug files
        warnings.warn(f"the restored wrapper saves no graphs: {error}", stacklevel=2)
        ORTModule.__init__(wrapper, module, debug_options, **settings | {"save_onnx": False})
    return wrapper


def restore_forward(wrapper: Any, stored: tuple[Any, bool]) -> None:
    forward, is_bound = stored
    wrapper.forward = types.MethodType(forward, wrapper) if is_bound else forward


def _stored_forward(wrapper: ORTModule) -> tuple[Any, bool] | None:
    """Pickle stores a bound method by its name alone, and would find the class's `forward` under that."""
    forward = replaced_forward(wrapper)
    if not (inspect.ismethod(forward) and forward.__self__ is wrapper):
        return None if forward is None else (forward, False)
    try:
        pickle.dumps(forward.__func__)
    except (pickle.PicklingError, AttributeError):
        if forward.__name__ != "forward":
            raise
        # In eager such a model is saved too, and loses the function without a word.
        warnings.warn("the replaced forward cannot be pickled: replace it again after loading", stacklevel=3)
        return None
    return forward.__func__, True


def reconfigure(wrapper: Any, debug_options: DebugOptions | None, settings: dict[str, Any]) -> None:
    """Start afresh, with these arguments on top of those that the wrapper was made with."""
    old_options, old_settings = wrapper._ortmodule_arguments
    ORTModule.__init__(wrapper, wrapper, debug_options or old_options, **(old_settings | settings))


def unwrap(module: Any) -> nn.Module:
    return module._ortmodule_inner if isinstance(module, ORTModule) else module


def session_of(model: Any) -> Session:
    """The session of a wrapper, or of the one wrapper inside another module such as DistributedDataParallel."""
    if isinstance(function := getattr(model, "__func__", model), ORTFunction):
        return function._ortmodule_session
    found = [m for m in model.modules() if isinstance(m, ORTModule)] if isinstance(model, nn.Module) else []
    if not found or (len(found) > 1 and found[0] is not model):
        raise TypeError(
            f"expected an ORTModule or a module with one in it; this {type(model).__name__} has {len(found)}"
        )
    return found[0]._ortmodule_session


def explain(model: nn.Module | ORTFunction) -> Report:
    """Whether the calls so far ran in graphs, and those graphs' rewrites, kernels, breaks and fallbacks."""
    return session_of(model).report()


def terminate(model: nn.Module | ORTFunction) -> None:
    """From any thread, make the run in progress, or else the next one, raise `Terminated` between two nodes.

    After that, as after Ctrl-C, the wrapper goes on working.
    """
    session_of(model).stop.append(True)


_classes: weakref.WeakValueDictionary[tuple[type, type], type] = weakref.WeakValueDictionary()


def _wrapper_class(base: type, original: Any) -> Any:
    """A subclass of ORTModule comes first, so that its own methods do, and reach the wrapper's by `super`."""
    if (known := _classes.get((base, original))) is not None:
        return known
    members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__slots__": (), "_ortmodule_wraps": original, "_ortmodule_base": base}
    if base is ORTModule:
        bases: tuple[type, ...] = (base,) if original is nn.Module else (base, original)
        members |= members_for(original)
    else:
        bases = base, _wrapper_class(ORTModule, original)
    created = _classes[base, original] = types.new_class(
        original.__name__, bases, exec_body=lambda n: n.update(members)
    )
    return created
