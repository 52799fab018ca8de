"""One wrapper's life: its calls, its compilations and its fallbacks. It never holds the module, nor its weights."""

import contextlib
import functools
import inspect
import itertools
import logging
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ortmodule.aside.referee import refereed
from ortmodule.capture import internals
from ortmodule.capture.export import PARAMETER_PREFIX, export
from ortmodule.capture.frames import FrontEnd
from ortmodule.capture.health import health, warn_once
from ortmodule.capture.interpreter import first_line_of
from ortmodule.capture.saved_tensors import FailsInBackward
from ortmodule.diagnostics import MemoryLog
from ortmodule.executor.steps import TrainingStep
from ortmodule.fallback import (
    Cause,
    FallbackWarning,
    ORTModuleIOError,
    ORTModuleONNXModelException,
    Uncapturable,
    Untrusted,
    users_line,
)
from ortmodule.options import LogLevel
from ortmodule.pipeline import build_step
from ortmodule.progress import Progress
from ortmodule.report import Record
from ortmodule.settings import Settings
from ortmodule.signatures import signature_of
from ortmodule.without_compiler import NO_COMPILER, has_no_kernels, may_run_in_eager
from ortmodule_kernels import cache, choice

_log = logging.getLogger("ortmodule")


def named_arguments(forward: Callable[..., Any], args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    """Each leaf of the arguments, named after its parameter and its place in that."""
    try:
        signature = signature_of(forward)
        given = signature.bind(*args, **kwargs).arguments
        extra = [name for name in given if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD]
        given.update(given.pop(extra[0]) if extra else {})
    except (TypeError, ValueError):
        given = {"input": args, **kwargs}
    return [("_".join(map(str, path)), x) for path, x in internals.named_leaves(dict(given))]


class _Call:
    """What is known about the call in progress."""

    __slots__ = ("args", "fallbacks", "kwargs", "module", "progress")

    def __init__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.module, self.args, self.kwargs = module, args, kwargs
        self.fallbacks: list[Cause] = []
        self.progress: Progress | None = None

    def tensor_names(self) -> dict[int, str]:
        names = {id(x): name for name, x in reversed(named_arguments(self.module.forward, self.args, self.kwargs))}
        state = itertools.chain(self.module.named_parameters(), self.module.named_buffers())
        return names | {id(x): PARAMETER_PREFIX + name for name, x in state}


class _Current(threading.local):
    call: _Call | None = None


class Session:
    def __init__(self, title: str, settings: Settings) -> None:
        self.title, self.settings = title, settings
        self.record = Record()
        self.stop: list[Any] = []
        self._current = _Current()
        self._may_skip_capture = may_run_in_eager(settings)
        if settings.cache_dir:
            cache.set_cache_dir(settings.cache_dir)
        self._health = health()
        if self._health.can_capture:
            self._run = FrontEnd(self, settings.fallback_retry, self._health.working).run
            if settings.log_level <= LogLevel.WARNING:
                warn_once()
        if settings.print_memory_stats and self._health.can_capture:
            self._run = functools.partial(MemoryLog(title).watch, self._run)
        if settings.enable_tuning is not None:
            choice.set_tuning(settings.enable_tuning)

    def run(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._health.can_capture:
            self._fall_back([Cause(self._health.loss_of_capture(), "", cure="use another version of torch")])
            return forward(*args, **kwargs)
        if transform := internals.active_transform():
            self.note_eager_call(f"the model is called under {transform}")
            return forward(*args, **kwargs)
        if self._may_skip_capture:
            if has_no_kernels():
                self.record.fallbacks[:] = [NO_COMPILER]
                return forward(*args, **kwargs)
            self._may_skip_capture = False
        current = self._current
        outer, call = current.call, _Call(module, args, kwargs)
        try:
            current.call = call
            result = self._run(forward, args, kwargs, self.settings.outputs if module.training else ())
        finally:
            current.call = outer
            if call.progress:
                call.progress.close()
        if call.fallbacks:  # only now, so that an error which eager raises too reaches the user as eager's
            self._fall_back(call.fallbacks)
        return result

    def compile(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        can_break_at: Callable[[Any], bool] = lambda site: False,
        is_pass: bool = False,
    ) -> Callable[..., Any]:
        """Dynamo's backend. It raises `Uncapturable` only for a call site at which the graph can end instead."""
        call, start = self._current.call, time.perf_counter()
        if (call or is_pass) and (refusal := self._health.refusal(module)):
            raise Untrusted(refusal)
        try:
            self._show("exporting to ONNX")
            eager_rng = self.settings.eager_rng or is_pass  # the other pass may draw the same numbers again, in eager
            exported = export(module, inputs, call.tensor_names() if call else {}, eager_rng)
            step = build_step(exported, self.title, self.settings, self.record, self.stop, self._show)
        except FailsInBackward as error:
            self.note_graph_break(Cause(f"{error}; eager runs it, and raises its error", first_line_of(module)))
            return module.forward
        except (Uncapturable, NotImplementedError) as error:
            if can_break_at(getattr(error, "call_site", None)):
                raise
            place = getattr(error, "place", "") or first_line_of(module)
            cause = Cause(str(error), place, ORTModuleONNXModelException)
            self._say(LogLevel.VERBOSE, "".join(traceback.format_exception(error)))
            return self._in_eager(module, cause)
        self._say(LogLevel.INFO, f"{len(step.plan.nodes)} nodes planned in {time.perf_counter() - start:.1f} s")
        self._say(LogLevel.VERBOSE, step.forward.program.source)

        boundary, trains = exported.boundary, isinstance(step, TrainingStep)
        run = refereed(
            lambda *a: boundary.run(step, a, trains), module, boundary, step, self.title, self.settings, self.record
        )
        if not boundary.updates:
            return run
        overlap = Cause(
            "an argument that is changed in place overlaps another", first_line_of(module), ORTModuleIOError
        )
        eager = self._in_eager(module, overlap)
        return lambda *a: eager(*a) if boundary.writes_to_shared_memory(a) else run(*a)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        self._show("capturing")
        yield
        self._show("choosing kernels")

    def note_graph_break(self, cause: Cause) -> None:
        if cause not in self.record.graph_breaks:
            self.record.graph_breaks.append(cause)
            self._say(LogLevel.INFO, f"graph break: {cause}")

    def note_fallback(self, cause: Cause) -> None:
        if self._current.call:
            self._current.call.fallbacks.append(cause)
        else:
            self._fall_back([cause])

    def note_eager_call(self, reason: str) -> None:
        self._fall_back([Cause(reason, users_line(traceback.extract_stack()))])

    def _in_eager(self, module: torch.fx.GraphModule, cause: Cause) -> Callable[..., Any]:
        # Dynamo keeps the function in the user's globals. Under torch.compile, nothing else keeps the session.
        session = weakref.proxy(self) if self._current.call else self

        def run(*arguments: Any) -> Any:
            result = module.forward(*arguments)
            session.note_fallback(cause)
            return result

        return run

    def _fall_back(self, causes: list[Cause]) -> None:
        policy = self.settings.fallback_policy
        new = [cause for cause in dict.fromkeys(causes) if cause not in self.record.fallbacks]
        self.record.fallbacks += new
        for cause in causes:
            if policy.is_disabled() or not policy & cause.error.allowed_by:
                raise cause.error(f"{self.title} cannot run through ONNX, and fallback to eager is off: {cause}")
        if new and self.settings.log_level <= LogLevel.WARNING:
            message = f"ortmodule runs a part of {self.title} in eager: {new[0]}. See ortmodule.explain(model)."
            warnings.warn(message, FallbackWarning, stacklevel=6)

    def _show(self, activity: str) -> None:
        call = self._current.call
        if call and self.settings.log_level <= LogLevel.WARNING:
            call.progress = call.progress or Progress(self.title)
            call.progress.activity = activity

    def _say(self, level: LogLevel, message: str) -> None:
        if self.settings.log_level <= level:
            # The wrapper's own level has decided, so the logger's is passed by.
            record = _log.makeRecord(_log.name, logging.INFO, __file__, 0, f"{self.title}: {message}", (), None)
            (_log.handle if _log.hasHandlers() else logging.StreamHandler().handle)(record)
