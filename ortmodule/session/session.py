"""One wrapper's life: its calls, its compilations and its fallbacks. It never holds the module, nor its weights."""

import contextlib
import functools
import logging
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from graph_transformers.facts import facts
from ortmodule.capture.export import export
from ortmodule.capture.interpreter import has_tensors
from ortmodule.capture.layouts import GradientLayouts
from ortmodule.capture.shards.tail import cut_tail
from ortmodule.compiler import pipeline, precompile
from ortmodule.compiler.forward.user_rules import has_optimizers, is_users_fault
from ortmodule.compiler.ranges.repeats import Repeats
from ortmodule.executor.boundary import run_inside, writes_to_shared_memory
from ortmodule.executor.steps import TrainingStep, step_for
from ortmodule.fallback import (
    Cause,
    FallbackWarning,
    ORTModuleIOError,
    Untrusted,
    users_line,
)
from ortmodule.graph.compiled import Compiled
from ortmodule.options import LogLevel
from ortmodule.private import internals
from ortmodule.private.dtensor import has_peers, only_moves
from ortmodule.private.dynamo.frames import FrontEnd
from ortmodule.private.dynamo.subgraphs import with_real_checkpoints
from ortmodule.private.dynamo.traced import Traced, first_line_of
from ortmodule.private.dynamo.wording import cause_of_failure
from ortmodule.private.saved_tensors import FailsInBackward
from ortmodule.reports.coverage import Coverage
from ortmodule.reports.diagnostics import MemoryLog, dump_generated_kernels
from ortmodule.reports.progress import Progress
from ortmodule.reports.report import Origin, Record, Report
from ortmodule.reports.saving import save_graph
from ortmodule.session import census
from ortmodule.session.aside.referee import refereed
from ortmodule.session.calls import Call, Current, eager
from ortmodule.session.health import health, warn_once
from ortmodule.session.ranks import Ranks, in_eagers_order, refuse_to_go_alone
from ortmodule.session.without_compiler import NO_COMPILER, has_no_kernels, may_run_in_eager
from ortmodule.session.zero3 import gather_by_block
from ortmodule.settings import Settings
from ortmodule.store import graphs
from ortmodule.store.frames import Shelf
from ortmodule_kernels import cache

_log = logging.getLogger("ortmodule")
_ACTIVITIES = {  # that begin at a stage
    "post_processed": "applying rules",
    "optimized_pre_grad": "building gradients",
    "execution_model": "preparing kernels",
}


class Session:
    def __init__(self, title: str, settings: Settings, module: nn.Module | None = None) -> None:
        self.title, self.settings = title, settings
        self.record = Record(Coverage(self._tell_of_low_share))
        self.before_capture: Callable[[], Any] = lambda: None  # a weak reference to a function
        self._has_gaps = False
        self._ranks = Ranks(settings)
        self.stop: list[Any] = []
        self._current = Current()
        self._may_skip_capture = may_run_in_eager(settings)
        if settings.cache_dir:
            cache.set_cache_dir(settings.cache_dir)
        if module is not None:
            precompile.start_for_module(module)
        # Two traces often have one graph, as when a model sets a flag in its first call.
        self._active: dict[tuple[str, str], Callable[..., Any]] = {}
        self._first_names: dict[str, str] = {}  # by the likeness of a graph
        self._shelf: Shelf | None = None  # of the frame that is being captured
        self._health = health()
        if self._health.can_capture:
            self._front_end = FrontEnd(self, settings.fallback_retry, self._health.working)
            self._run = self._front_end.run
            if settings.log_level <= LogLevel.WARNING:
                warn_once()
        if settings.print_memory_stats and self._health.can_capture:
            self._run = functools.partial(MemoryLog(title).watch, self._run)
        census.enter(self)

    def run(
        self,
        module: nn.Module | None,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        outputs: Sequence[str] = (),
        zero_padding: bool = False,
    ) -> Any:
        if module is not None and not self._current.call:
            gather_by_block(module)  # on every rank, whether or not it captures
        if eager.everything or not self._can_capture():
            first_node = internals.count_autograd_nodes() if has_peers() else 0  # this torch may lack the name
            result = function(*args, **kwargs)
            self._ranks.finish_call(module, result, first_node, has_eager_work=True)
            return result
        current, coverage = self._current, self.record.coverage
        call = Call(module, function, args, kwargs)
        call.outer = current.call
        first_node = internals.count_autograd_nodes()
        try:
            current.call = call
            result = self._run(function, args, kwargs, outputs, zero_padding)
        finally:
            current.call = call.outer
            if call.progress:
                call.progress.close()
        if coverage.calls is not None:
            coverage.calls.append(range(first_node, internals.count_autograd_nodes()))
        self._ranks.finish_call(module, result, first_node, self._has_gaps)
        if self._has_gaps:
            coverage.count_call(call.entry(), call.eager_work)
        if call.fallbacks:  # only now, so that an error which eager raises too reaches the user as eager's
            self._fall_back(call.fallbacks)
        return result

    def _can_capture(self) -> bool:
        if not self._health.can_capture:
            self._fall_back([Cause(self._health.loss_of_capture(), "", cure="use another version of torch")])
            return False
        if transform := internals.active_transform():
            self.note_eager_call(f"the model is called under {transform}")
            return False
        if self._may_skip_capture:
            if has_no_kernels():
                self.record.fallbacks[:] = [NO_COMPILER]
                return False
            self._may_skip_capture = False
        return True

    def reads_parameters(self, function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        can_trace = self._health.can_capture and not internals.active_transform()
        return can_trace and self._front_end.reads_parameters(function, args, kwargs)

    def report(self) -> Report:
        return Report(self.title, self.record, self.settings)

    def compile(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        can_break_at: Callable[[Any], bool] = lambda site: False,
        is_pass: bool = False,
    ) -> Callable[..., Any]:
        """Dynamo's backend. It raises `Uncapturable` only for a call site at which the graph can end instead."""
        if (self._current.call or is_pass) and (refusal := self._health.refusal(module)):
            raise Untrusted(refusal)
        if not has_tensors(module) or only_moves(module):
            return module.forward
        self._ranks.note_graph(module, inputs)
        if is_pass or not self._ranks.share_work or not (tail := cut_tail(module, inputs)):
            return self._compile(module, inputs, can_break_at, is_pass)
        self._has_gaps, rest = True, with_real_checkpoints(tail).forward
        head = self._compile(module, inputs, can_break_at, is_pass) if has_tensors(module) else module.forward
        return lambda *arguments: rest(*arguments, *head(*arguments))

    def _compile(
        self, module: torch.fx.GraphModule, inputs: Sequence[Any], can_break_at: Callable[[Any], bool], is_pass: bool
    ) -> Callable[..., Any]:
        call, boundary = self._current.call, None
        try:
            self._show("exporting to ONNX")
            # The other pass may draw the same numbers again in eager, and so may another rank.
            eager_rng = self.settings.eager_rng or is_pass or self._ranks.share_work
            graph, boundary = export(module, inputs, call.labels() if call else {}, eager_rng)
            facts(graph).module, traced = self.title, Traced.of(module)
            make = functools.partial(pipeline.compile_graph, graph, boundary, self.settings, self._observe)
            name = graphs.name_for(graph, boundary, circumstances := graphs.circumstances(self.settings))
            if self._has_gaps:  # so blocks are graphs of their own, and each may need a trace of its own
                name = self._first_names.setdefault(graphs.likeness_of(graph, boundary), name)
            if (key := (name, traced.argument_strides)) not in self._active:
                compiled, was_found = graphs.obtain(name, make) if circumstances else (make(), False)
                self._active[key] = self._activate(Origin.TRACED if was_found else Origin.COMPILED, compiled, traced)
        except FailsInBackward as error:
            self.note_graph_break(Cause(f"{error}; eager runs it, and raises its error", first_line_of(module)))
            return module.forward
        except Exception as error:
            if can_break_at(getattr(error, "call_site", None)) or is_users_fault(error):
                raise
            place = getattr(error, "place", "") or first_line_of(module)
            cause = cause_of_failure(error, place)
            self._say(LogLevel.VERBOSE, "".join(traceback.format_exception(error)))
            self._has_gaps = True
            if boundary and boundary.hidden_move and has_peers():
                return functools.partial(refuse_to_go_alone, cause, boundary.hidden_move)
            return self._in_eager(Traced.of(module), cause)
        if self._shelf:
            self._shelf.graph = name, traced
        return self._active[key]

    def shelf(self, key: Any) -> Shelf:
        circumstances = key and graphs.circumstances(self.settings)
        self._shelf = Shelf(circumstances and cache.key(key, self.title, circumstances), self._load)
        self._shelf.callback(setattr, self, "_shelf", None)
        return self._shelf

    def _load(self, name: str, traced: Traced) -> Callable[..., Any] | None:
        if (key := (name, traced.argument_strides)) not in self._active and (compiled := graphs.load(name)):
            precompile.start_compiling(compiled.graph, self.settings)
            self._active[key] = self._activate(Origin.LOADED, compiled, traced)
        return self._active.get(key)

    def _activate(self, origin: Origin, compiled: Compiled, traced: Traced) -> Callable[..., Any]:
        """The function that Dynamo's code calls."""
        observe = dump_generated_kernels if self.settings.triton_debug else lambda stage, graph: None
        repeats = Repeats(compiled.graph)
        lower = functools.partial(pipeline.lower, repeats=repeats, settings=self.settings, observe=observe)
        boundary, layouts = compiled.boundary, GradientLayouts(traced, compiled.boundary)
        step = step_for(compiled, lower, self.stop, layouts.orders)
        if origin is Origin.COMPILED and isinstance(step, TrainingStep):
            with contextlib.suppress(Exception):  # backward will meet it again, if it comes that way
                step.lower_backward()
        self._say(LogLevel.INFO, f"{len(step.plan.nodes)} nodes {origin}")
        self._say(LogLevel.VERBOSE, step.forward.program.source)
        self.record.add(compiled, step.plan, origin)
        trains, work, coverage = bool(compiled.stages), facts(compiled.graph).work, self.record.coverage
        step.plan.tuning, step.plan.cuda_graphs = self.settings.enable_tuning, self.settings.cuda_graphs
        self._ranks.agree_on_kernels(self.record.plans)
        step.plan.seconds = 0.0  # so far, it is part of capturing
        step.plan.on_failure = functools.partial(_note_failure, weakref.ref(self), traced.place)

        def ours(*arguments: Any) -> Any:
            coverage.inside += work
            if layouts.makers is None:
                layouts.observe(arguments)
            return run_inside(boundary, step, trains, arguments)

        count_eager = functools.partial(coverage.in_eager.update, {traced.place: work})
        run = refereed(ours, count_eager, traced, boundary, step, self.title, self.settings, self.record)
        if isinstance(step, TrainingStep) and has_peers() and not boundary.has_shards:
            unordered = Cause("the order in which eager finishes the weights' gradients is not known", traced.place)
            run = in_eagers_order(run, self._in_eager(traced, unordered), step, layouts)
        if not boundary.updates:
            return run
        reason = "an argument that is changed in place overlaps another"
        plain = self._in_eager(traced, Cause(reason, traced.place, ORTModuleIOError, "clone it"))
        return lambda *a: plain(*a) if writes_to_shared_memory(boundary, a) else run(*a)

    def _observe(self, stage: str, graph: ir.Graph) -> None:
        if self.settings.save_onnx:
            save_graph(graph, stage, self.record.count(facts(graph).mode), self.settings)
        if stage in _ACTIVITIES:
            self._show(_ACTIVITIES[stage])

    @contextlib.contextmanager
    def capturing(self, why: str) -> Iterator[None]:
        self._show("capturing")
        if prepare := self.before_capture():
            prepare()
        if why:
            self._say(LogLevel.INFO, f"a new graph is needed: {why}")
        with self.record.capturing(why):
            yield
        self._show("choosing kernels")

    note_call = staticmethod(precompile.start_for_call)
    wants_fixed_sizes = staticmethod(has_optimizers)  # a rule in Python may read sizes as numbers

    def may_fall_back(self) -> bool:
        policy = self.settings.fallback_policy
        return not policy.is_disabled() and bool(policy & Cause.error.allowed_by)

    def has_gaps(self) -> bool:
        return self._has_gaps

    def note_eager_work(self, work: Mapping[str, int]) -> None:
        if self._current.call:
            self._current.call.eager_work = work

    def note_graph_break(self, cause: Cause) -> None:
        self._has_gaps = True
        if cause not in self.record.graph_breaks:
            self.record.graph_breaks.append(cause)
            self._say(LogLevel.INFO, f"graph break: {cause}")

    def note_fallback(self, cause: Cause) -> None:
        self._has_gaps = True
        if self._current.call:
            self._current.call.fallbacks.append(cause)
        else:
            self._fall_back([cause])

    def note_eager_call(self, reason: str) -> None:
        self._fall_back([Cause(reason, users_line(traceback.extract_stack()))])

    def _in_eager(self, traced: Traced, cause: Cause) -> Callable[..., Any]:
        # Dynamo keeps the function in the user's globals. Under torch.compile, nothing else keeps the session.
        session = weakref.proxy(self) if self._current.call else self
        runnable = functools.cache(lambda: with_real_checkpoints(traced.module))

        def run(*arguments: Any) -> Any:
            result = runnable().forward(*arguments)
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

    def _tell_of_low_share(self) -> None:
        if not self.record.fallbacks and self.settings.log_level <= LogLevel.WARNING:  # else the user has been told
            report = self.report()
            message = f"only {report.share:.0%} of {self.title}'s matrix work runs in ortmodule's graphs"
            warnings.warn(f"{message}: {report.advice}. See ortmodule.explain(model).", FallbackWarning, stacklevel=1)

    def _show(self, activity: str) -> None:
        call = self._current.call
        while call and call.outer:
            call = call.outer
        if call and self.settings.log_level <= LogLevel.WARNING:
            call.progress = call.progress or Progress(self.title)
            call.progress.activity = activity

    def _say(self, level: LogLevel, message: str) -> None:
        if self.settings.log_level <= level:
            # The wrapper's own level has decided, so the logger's is passed by.
            record = _log.makeRecord(_log.name, logging.INFO, __file__, 0, f"{self.title}: {message}", (), None)
            (_log.handle if _log.hasHandlers() else logging.StreamHandler().handle)(record)


def _note_failure(session: weakref.ref[Session], place: str, error: Exception) -> None:
    if is_users_fault(error):
        raise error
    if found := session():
        found.note_fallback(cause_of_failure(error, place))
