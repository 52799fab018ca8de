"""The two passes of an autograd.Function that ended a graph, each as a graph of its own.

Autograd still owns the call. Backward is traced only when it runs, so it sees the gradients that really arrive, None
included, and Python's state as it then is. A pass becomes one graph or stays in eager, where it is part of the break.

A driver takes the place of the pass's code. It calls a copy of that code, under Dynamo, with a stand-in for `ctx`.
"""

import ast
import collections
import contextlib
import dis
import inspect
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ortmodule.private import internals
from ortmodule.private.audit import Audit, under_a_mode
from ortmodule.private.dynamo import sources
from ortmodule.private.dynamo.conversion import Converter, compiling, verdict_to_run
from ortmodule.private.names import private

LEAST_ELEMENTS = 1 << 16  # in the tensors of a call. With fewer, the guards would cost more than the graph gains.
MAX_COMPILATIONS = 12  # of one pass; calls that fit none of them then run in eager

Hooks = private("torch._dynamo.hooks.Hooks")
Verdict = private("torch._dynamo.types.ConvertFrameReturn")


class Context:
    """Dynamo traces and guards this like any object. The real one unpacks its saved tensors at each look."""

    def __init__(self) -> None:
        self.__told: dict[str, Any] = {}

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.__told["save_for_backward"] = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.__told["mark_non_differentiable"] = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.__told["set_materialize_grads"] = (value,)


_READ_ONLY = ("needs_input_grad", "saved_tensors")
_IMITATED = {*_READ_ONLY, *(name for name in vars(Context) if not name.startswith("_"))}
_NOT_IMITATED = set(dir(BackwardCFunction)) - _IMITATED


class Passes:
    """A frame callback. `under(callback, function, args, kwargs)` makes a call with one installed."""

    def __init__(self, converter: Converter, under: Callable[..., Any]) -> None:
        self._converter, self._under = converter, under
        self._drivers: dict[int, tuple[types.CodeType, types.CodeType | None]] = {}
        self._budgets: collections.Counter[int] = collections.Counter()  # compilations left, by the id of a copy

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        code = frame.f_code
        if id(code) not in self._budgets:
            return self.take_over(frame) or Verdict(apply_to_code=False)
        if self._budgets[id(code)]:
            with compiling():
                verdict = self._converter.convert(frame, cache_entry, Hooks(), frame_state, 1).verdict
            self._budgets[id(code)] = 0 if verdict is None else self._budgets[id(code)] - 1
            if verdict is not None:
                return verdict
        raise _NoGraph

    def take_over(self, frame: Any) -> Any:
        """The verdict that puts a driver in the place of this frame, if it is a pass that can have one."""
        code = frame.f_code
        if not code.co_argcount or not issubclass(type(frame.f_locals.get(code.co_varnames[0])), BackwardCFunction):
            return None
        if id(code) not in self._drivers:
            self._drivers[id(code)] = code, self._driver_for(code)
        driver = self._drivers[id(code)][1]
        return driver and verdict_to_run(driver)

    def _driver_for(self, code: types.CodeType) -> types.CodeType | None:
        function = self._converter.allows_driver(code) and _can_have_stand_in(code) and sources.definition_of(code)
        if not function:
            return None
        copy, uncaptured = code.replace(), code.replace()
        self._budgets[id(copy)] = MAX_COMPILATIONS

        def run(scope: dict[str, Any], closure: Any, /, *args: Any, **kwargs: Any) -> Any:
            captured, eager = (types.FunctionType(each, scope, closure=closure) for each in (copy, uncaptured))
            return self._under(None, self._run, (captured, eager, args, kwargs), {})

        return _calling(run, code, function)

    def _run(self, captured: Any, eager: Any, args: Any, kwargs: Any) -> Any:
        ctx, *rest = args
        given, is_backward = [*rest, *kwargs.values()], "apply" in vars(ctx)
        with Audit.paused():
            is_worth_it = _is_plain(given) and (is_backward or _elements(given) >= LEAST_ELEMENTS)
            if not is_worth_it or (stand_in := _stand_in_for(ctx, captured.__code__)) is None:
                return eager(*args, **kwargs)
            stand_in.apply = _Backward(self, ctx)  # which autograd calls
            try:
                with contextlib.suppress(_NoGraph):
                    return self._under(self, captured, (stand_in, *rest), kwargs)
                return eager(stand_in, *rest, **kwargs)
            finally:
                _copy_back(stand_in, ctx)

    def run_backward(self, ctx: Any, gradients: Any) -> Any:
        return self._under(self, type(ctx).apply, (ctx, *gradients), {})


class _NoGraph(BaseException):
    """Raised before a pass has begun."""


class _Backward:
    def __init__(self, passes: Passes, ctx: Any) -> None:
        self._passes, self._ctx = passes, weakref.ref(ctx)

    def __call__(self, *gradients: Any) -> Any:
        return self._passes.run_backward(self._ctx(), gradients)


def _is_plain(arguments: list[Any]) -> bool:
    """Whether nothing needs to see the pass's own operators: a second derivative, a transform, a mode."""
    is_watched = torch.is_grad_enabled() or internals.active_transform() or under_a_mode()
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    return not (is_watched or any(internals.is_batched(x) or internals.is_lazy(x) for x in tensors))


def _elements(arguments: list[Any]) -> int:
    return sum(x.numel() for x in arguments if isinstance(x, Tensor))


def _stand_in_for(ctx: Any, code: types.CodeType) -> Any:
    stand_in = Context()
    try:
        vars(stand_in).update(vars(ctx), **{name: getattr(ctx, name) for name in _READ_ONLY if name in code.co_names})
    except RuntimeError:  # a saved tensor is stale, which is an error only if the pass does read it
        return None
    return stand_in


def _copy_back(stand_in: Context, ctx: Any) -> None:
    attributes = {name: value for name, value in vars(stand_in).items() if name not in _READ_ONLY}
    for method, arguments in attributes.pop("_Context__told").items():
        getattr(ctx, method)(*arguments)
    vars(ctx).clear()
    vars(ctx).update(attributes)


def _can_have_stand_in(code: types.CodeType) -> bool:
    """Whether `ctx` goes nowhere, and is asked only for what a `Context` has."""
    ctx = code.co_varnames[0]
    if ctx in code.co_cellvars or "locals" in code.co_names:
        return False
    instructions = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for this, following in itertools.pairwise(instructions):
        *earlier, last = this.argval if "_FAST_" in this.opname and type(this.argval) is tuple else [this.argval]
        if "FAST" in this.opname and ctx in (*earlier, last):
            is_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
            if ctx in earlier or "LOAD" not in this.opname or not is_attribute or following.argval in _NOT_IMITATED:
                return False
    return True


def _calling(run: Callable[..., Any], code: types.CodeType, function: ast.FunctionDef) -> types.CodeType | None:
    """Code for a frame of `code`, which hands `run` its globals, its closure and its arguments."""
    signature = inspect.signature(
        types.FunctionType(code, {}, closure=tuple(types.CellType() for _ in code.co_freevars))
    )
    spellings = {"VAR_POSITIONAL": "*{0}", "VAR_KEYWORD": "**{0}", "KEYWORD_ONLY": "{0}={0}"}
    arguments = ", ".join(spellings.get(p.kind.name, "{0}").format(p.name) for p in signature.parameters.values())
    cells = f"(lambda: [{', '.join(code.co_freevars)}])"
    source = (
        f"def {function.name}{signature}: return 'run'.__call__({cells}.__globals__, {cells}.__closure__, {arguments})"
    )
    definition: Any = ast.increment_lineno(ast.parse(source), function.lineno - 1).body[0]
    driver = sources.compile_in_place_of(code, definition)
    return driver and driver.replace(co_consts=tuple(run if each == "run" else each for each in driver.co_consts))
