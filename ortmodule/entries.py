"""The ways into a model besides `forward`: its other methods, and the submodules that outside code calls.

Each is captured if it computes with parameters in training. Nothing is recognised by name.
"""

import collections
import contextlib
import inspect
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from ortmodule.calls import eager
from ortmodule.capture import internals
from ortmodule.capture.health import health
from ortmodule.capture.opaque import driver
from ortmodule.session import Session

LOOKS = 3  # a method that has computed nothing in so many calls only manages the model
REPEATS = 4  # more calls than this between two backward passes are generation or evaluation

_DOOR = "_compiled_call_impl"  # what torch calls in place of a module's `forward` and hooks. Copies leave it out.
_wrapped: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # each `model.module`, by id
_their_codes: dict[int, types.CodeType] = {}


class Entries:
    def __init__(self, module: nn.Module, session: Session) -> None:
        self.module, self.session, self.rhythm = module, session, _Rhythm()
        self._works = health().can_capture  # else torch may lack what is used here
        self._captured: set[str] = set()
        self._looks: collections.Counter[str] = collections.Counter()
        _wrapped[id(module)] = module
        for kind in type(module).__mro__:
            for member in filter(inspect.isfunction, vars(kind).values()):
                codes = [each.__code__ for each in (member, inspect.unwrap(member)) if inspect.isfunction(each)]
                _their_codes.update((id(code), code) for code in codes if code.co_argcount)
        if isinstance(vars(module).get(_DOOR), _Door):
            del vars(module)[_DOOR]
        session.before_capture = weakref.WeakMethod(self.refresh)
        self.refresh()

    def refresh(self) -> None:
        """Find the submodules and weights, which libraries go on adding."""
        if self._works:
            with contextlib.suppress(AttributeError):  # a copy that refers to its wrapper is still being filled
                self.session.record.coverage.watch(self.module)
                self._place_doors()

    def note_forward_without_gradients(self) -> None:
        if self._works:
            self.rhythm.is_between_steps("forward")

    def _place_doors(self) -> None:
        pending, seen = [self.module], set()
        while pending:
            for child in pending.pop().children():
                if child not in seen and not (_is_wrapped(child) or isinstance(child, torch.jit.ScriptModule)):
                    seen.add(child)
                    pending.append(child)
                    door = vars(child).get(_DOOR)
                    is_free = door is None or (isinstance(door, _Door) and door.entries() is not self)
                    if is_free and next(nn.Module.parameters(child), None) is not None:
                        vars(child)[_DOOR] = _Door(self, child)

    def manages(self, name: str) -> bool:
        return not self._works or (self._looks[name] >= LOOKS and name not in self._captured)

    def call_method(self, name: str, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        if eager.everything or not (internals.is_training() or self.rhythm.is_between_steps(name)):
            return method(*args, **kwargs)
        if name not in self._captured and not self._looks[name]:
            # A trace that stops at the first parameter tells without running anything.
            has_tensors = any(isinstance(x, Tensor) for x in internals.leaves((args, kwargs)))
            if has_tensors and self.session.reads_parameters(method, args, kwargs):
                self._captured.add(name)
        if name in self._captured:
            return self.session.run(self.module, method, args, kwargs)
        self._looks[name] += 1
        start = internals.count_autograd_nodes()
        result = method(*args, **kwargs)
        # Under a checkpoint, the second run must be like the first.
        may_change = internals.count_autograd_nodes() > start and not internals.may_be_recomputed()
        if may_change and any(internals.has_gradient_since(start, x) for x in internals.leaves(result)):
            self._captured.add(name)
        return result


def _is_wrapped(module: nn.Module) -> bool:
    return id(module) in _wrapped or hasattr(type(module), "_ortmodule_wraps")


class _Rhythm:
    """Tells a pass without gradients that belongs to training, such as a reference model's, from generation.

    The first comes back between steps, with a few calls each time.
    """

    def __init__(self) -> None:
        self._step = -1
        self._calls: collections.Counter[Any] = collections.Counter()  # since autograd last recorded anything
        self._busiest: dict[Any, int] = {}  # the most calls of any entry, when this one was last called

    def is_between_steps(self, entry: Any) -> bool:
        if (step := internals.count_autograd_nodes()) != self._step:
            self._busiest |= dict.fromkeys(self._calls, max(self._calls.values(), default=0))
            self._step, self._calls = step, collections.Counter()
        self._calls[entry] += 1
        return max(self._calls[entry], self._busiest.get(entry, REPEATS + 1)) <= REPEATS


class _Inside(threading.local):
    eager_submodule = False


_inside = _Inside()


class _Door:
    """Stands before a submodule, which the wrapper and the module share. So it is the caller that decides."""

    def __init__(self, entries: Entries, module: nn.Module) -> None:
        self.entries, self._module = weakref.ref(entries), weakref.ref(module)
        self._captures = False  # as in the last pass with gradients, which a checkpoint may be repeating

    def __reduce__(self) -> Any:
        return type(None), ()

    @driver
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._module()._call_impl(*args, **kwargs)  # type: ignore[union-attr]
        caller, entries = sys._getframe(1), self.entries()
        module = caller.f_locals["self"]
        is_own = module is self._module()  # a shallow copy shares its original's door
        is_decided = _inside.eager_submodule or eager.everything or internals.is_being_captured()
        if is_decided or entries is None or not is_own:
            self._captures &= not internals.is_training()
            return module._call_impl(*args, **kwargs)
        if self._opens(entries, module, caller):
            return entries.session.run(entries.module, module._call_impl, args, kwargs)
        try:
            _inside.eager_submodule = True
            return module._call_impl(*args, **kwargs)
        finally:
            _inside.eager_submodule = False

    def _opens(self, entries: Entries, module: nn.Module, caller: types.FrameType) -> bool:
        if internals.is_in_backward():
            return self._captures
        may_open = not (isinstance(module, LazyModuleMixin) or internals.active_transform() or _in_eager(caller))
        if not internals.is_training():
            return may_open and entries.rhythm.is_between_steps(id(self))
        self._captures = may_open
        return may_open


def _in_eager(frame: types.FrameType | None) -> bool:
    """Whether the call comes from a method of `model.module`."""
    while frame is not None:
        if id(code := frame.f_code) in _their_codes and id(frame.f_locals.get(code.co_varnames[0])) in _wrapped:
            return True
        frame = frame.f_back
    return False


def in_eager(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with every wrapper out of the way."""
    before = eager.everything
    try:
        eager.everything = True
        return function(*args, **kwargs)
    finally:
        eager.everything = before
