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

from ortmodule.fallback import Cause
from ortmodule.private import internals
from ortmodule.private.opaque import driver
from ortmodule.session.calls import eager
from ortmodule.session.health import health
from ortmodule.session.session import Session

LOOKS = 3  # a method that has computed nothing in so many calls only manages the model
RESTLESS = 5  # a method that compiles in so many calls in a row is given up
REPEATS = 4  # more calls than this between two backward passes are generation or evaluation

_DOOR = "_compiled_call_impl"  # what torch calls in place of a module's `forward` and hooks. Copies leave it out.
_wrapped: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # each `model.module`, by id
_their_codes: dict[int, types.CodeType] = {}


class Entries:
    def __init__(self, module: nn.Module, session: Session) -> None:
        self.module, self.session, self.rhythm = module, session, _Rhythm()
        self._works = health().can_capture  # else torch may lack what is used here
        self._captured: set[str] = set()
        self._pinned: set[str] = set()  # methods that a checkpoint has called
        self._streaks: collections.Counter[str] = collections.Counter()  # calls in a row that compiled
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
                    if vars(child).get(_DOOR) is None and next(nn.Module.parameters(child), None) is not None:
                        vars(child)[_DOOR] = _Door(child)
                    if isinstance(door := vars(child).get(_DOOR), _Door):
                        door.add_owner(self)

    def manages(self, name: str) -> bool:
        return not self._works or (self._looks[name] >= LOOKS and name not in self._captured)

    def wants(self, entry: Any, module: nn.Module) -> bool:
        """Whether a call belongs to training."""
        return internals.is_training() or _may_drop(module) or self.rhythm.is_between_steps(entry)

    def call_method(self, name: str, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        if eager.everything or not self.wants(name, self.module):
            return method(*args, **kwargs)
        if name not in self._captured and not self._looks[name]:
            # A trace that stops at the first parameter tells without running anything.
            has_tensors = any(isinstance(x, Tensor) for x in internals.leaves((args, kwargs)))
            if has_tensors and self.session.reads_parameters(method, args, kwargs):
                self._captured.add(name)
        if internals.may_be_recomputed():
            self._pinned.add(name)
        return (self._capture if name in self._captured else self._watch)(name, method, args, kwargs)

    def _capture(self, name: str, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        before = self.session.record.capture_seconds
        result = self.session.run(self.module, method, args, kwargs)
        self._streaks[name] = self._streaks[name] + 1 if self.session.record.capture_seconds > before else 0
        if self._streaks[name] >= RESTLESS and self._may_reroute(name):
            self._captured.discard(name)
            self._looks[name], code = LOOKS, inspect.unwrap(method).__code__
            reason = f"{name} reads Python values that change with each call, so only its submodules are captured"
            place = f"{code.co_filename}:{code.co_firstlineno}"
            self.session.note_graph_break(Cause(reason, place, cure="pass them as tensors"))
        return result

    def _watch(self, name: str, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        self._looks[name] += 1
        start = internals.count_autograd_nodes()
        result = method(*args, **kwargs)
        leaves = internals.leaves(result) if internals.count_autograd_nodes() > start else []
        if any(internals.has_gradient_since(start, x) for x in leaves) and self._may_reroute(name):
            self._captured.add(name)
        return result

    def _may_reroute(self, name: str) -> bool:
        """A call that is repeated must go as it first went, to save the same tensors and draw the same masks."""
        return name not in self._pinned and not _may_drop(self.module)


def _may_drop(module: nn.Module) -> bool:
    """Whether dropout may be on. Its masks differ from eager's, so a pass without gradients must then go the way of one
    with them, which may be about to repeat it from the same random state.
    """
    for part in module.modules() if module.training else ():
        rates = [rate for name, rate in vars(part).items() if "drop" in name and isinstance(rate, float)]
        rates += [part.p] if isinstance(part, nn.Dropout) else []
        code = getattr(type(part).forward, "__code__", None)
        has_children = any("drop" in name for name in part._modules)
        if part.training and (any(rates) or (not rates and not has_children and code and "dropout" in code.co_names)):
            return True
    return False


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

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self._owners: list[weakref.ref[Entries]] = []  # wrappers can share a submodule; the newest takes its calls
        self._route: bool | None = None  # whether checkpoints capture it, until their backward has come
        self._was_repeated = False

    def __reduce__(self) -> Any:
        return type(None), ()

    def add_owner(self, entries: Entries) -> None:
        if weakref.ref(entries) not in self._owners:
            self._owners = [*(owner for owner in self._owners if owner()), weakref.ref(entries)]

    def _owner(self) -> Entries | None:
        return next(filter(None, (owner() for owner in reversed(self._owners))), None)

    @driver
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._module()._call_impl(*args, **kwargs)  # type: ignore[union-attr]
        caller = sys._getframe(1)
        module = caller.f_locals["self"]
        is_own = module is self._module()  # a shallow copy shares its original's door
        if not is_own or eager.everything or internals.is_being_captured():
            return module._call_impl(*args, **kwargs)
        if (entries := self._owner()) and self._opens(entries, module, caller):
            return entries.session.run(entries.module, module._call_impl, args, kwargs)
        before = _inside.eager_submodule
        try:
            _inside.eager_submodule = True
            return module._call_impl(*args, **kwargs)
        finally:
            _inside.eager_submodule = before

    def _opens(self, entries: Entries, module: nn.Module, caller: types.FrameType) -> bool:
        if internals.is_in_backward():
            self._was_repeated = True
            return bool(self._route)
        is_shut = _inside.eager_submodule or isinstance(module, LazyModuleMixin) or internals.active_transform()
        opens = not (is_shut or _in_eager(caller)) and entries.wants(id(self), module)
        if not internals.may_be_recomputed():
            return opens
        if self._route is None or self._was_repeated:
            self._route, self._was_repeated = opens, False
        return self._route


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
