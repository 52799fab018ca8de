"""One frame through Dynamo: compiled, split around its loops, or left to eager with a cause."""

import collections
import contextlib
import functools
import logging
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ortmodule.fallback import Cause, Uncapturable, Untrusted, is_users, users_line
from ortmodule.private.dynamo import memos, python_corrections, repeats, stored  # noqa: F401 (they register corrections)
from ortmodule.private.dynamo.changes import Assumptions
from ortmodule.private.dynamo.corrections import QUANTIZATION, corrected_dynamo, end_graph
from ortmodule.private.dynamo.dead_ends import Break, DeadEnd
from ortmodule.private.dynamo.first_sizes import REGARDLESS_OF_SIZES, axes_that_change
from ortmodule.private.dynamo.loops import Loops
from ortmodule.private.dynamo.questions import Answer, Question
from ortmodule.private.dynamo.rewinding import without_rewinding
from ortmodule.private.dynamo.splitting import Splitter
from ortmodule.private.dynamo.trail import KNOWN_BREAK, Trail
from ortmodule.private.dynamo.wording import message_of
from ortmodule.private.garbage import without_collections
from ortmodule.private.names import private

config = private("torch._dynamo.config")
compile_lock = private("torch._dynamo.convert_frame.compile_lock")
converter_for = private("torch._dynamo.convert_frame.convert_frame_assert")
has_tensor_in_frame = private("torch._dynamo.convert_frame.has_tensor_in_frame")
BackendFailed = private("torch._dynamo.exc.BackendCompilerFailed")
Unsupported = private("torch._dynamo.exc.Unsupported")
InternalError = private("torch._dynamo.exc.InternalTorchDynamoError")
Guards = private("torch._dynamo.guards.GuardManagerWrapper")
GuardedCode = private("torch._dynamo.types.GuardedCode")
verdict_for = private("torch._dynamo.types.wrap_guarded_code")
CompileId = private("torch._guards.CompileId")
pgo = private("torch._dynamo.pgo")
break_reasons = private("torch._dynamo.utils.graph_break_reasons")
GLOBAL_HOOKS = [
    private(f"torch.nn.modules.module._global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]

_log = logging.getLogger("ortmodule.store")
_LATEST = 4
_SETTINGS = {
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # `.to()` and `requires_grad_` leave a module's dict as it is
    "skip_guards_on_constant_func_defaults": False,
    "allow_unspec_int_on_nn_module": True,  # a step counter becomes a symbol instead of a compilation each step
    "allow_empty_graphs": True,  # or a function that once did nothing is never looked at again
    "allow_rnn": True,
    "use_numpy_random_stream": True,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # they happen once, and not again in the recomputation
    "optimize_ddp": False,  # backward is split for DDP already
    "fake_tensor_cache_enabled": False,  # with symbolic sizes, an entry costs more than the operator
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "nested_graph_breaks": False,
    "suppress_errors": False,
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,
    "log_compilation_metrics": False,
}


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    # A log message is sent after the graph instead of ending it. Libraries add methods such as `warning_once`.
    logs = {method for name, method in vars(logging.Logger).items() if name.startswith(("debug", "info", "warn"))}
    settings = _SETTINGS | {"reorderable_logging_functions": config.reorderable_logging_functions | logs}
    with compile_lock, config.patch({name: value for name, value in settings.items() if hasattr(config, name)}):
        yield


@dataclass
class Outcome:
    verdict: Any = None  # Dynamo's, with the code to run. Without one, the frame runs in eager.
    breaks: list[Cause] = field(default_factory=list)
    failure: Cause | None = None
    is_fallback: bool = False  # even if the function computes nothing itself
    with_callees: bool = False  # what it calls runs in eager too

    @staticmethod
    def too_often(code: types.CodeType, times: int) -> "Outcome":
        reason = f"{code.co_name} has been compiled {times} times, as what it reads keeps changing"
        cure = "pass what changes as a tensor, or keep it out of this function"
        return Outcome(failure=Cause(reason, _place_of(code), cure=cure), is_fallback=True)


class _Split(BaseException):
    """Ends a trace. Dynamo lets only a BaseException through unchanged."""


class _WithFixedSizes(BaseException):
    """Ends a trace that may have stumbled over a size which was symbolic only as a precaution."""


class Converter:
    def __init__(self, client: Any, corrections: Collection[str], cleanups: list[Callable[[], None]]) -> None:
        self._client, self._corrections, self._cleanups = client, corrections, cleanups
        self._refused: dict[Any, str] = {}  # the calls at which a graph ends, and why
        self._dynamic_sizes: Any = collections.defaultdict(pgo.CodeState)
        self._convert = converter_for(self._compile_graph, one_graph=False)
        self._splitter = Splitter()
        self.trail = Trail()
        self.dead_end: DeadEnd | None = None  # of the frame in hand
        self.loops = Loops() if client.may_fall_back() else None
        self.compiled: list[tuple[types.CodeType, Any]] = []  # with the guards
        self._assumptions: dict[int, list[Assumptions]] = collections.defaultdict(list)  # by the id of the code
        self._fixed: set[int] = set()  # the code that needs its sizes fixed until they change
        self._axes: dict[int, set[int]] = {}
        self._has_guessed = False
        self._reliance: stored.Reliance | None = None  # of the trace that has just ended

    def convert(self, frame: Any, cache_entry: Any, hooks: Any, frame_state: Any, skip: int) -> Outcome:
        code = self._code = frame.f_code
        here, seen = _place_of(code), len(break_reasons)
        if refusal := self._refusal_of_loop():
            return refusal
        if (known := self.trail.through(code)) and (driver := self._driver(known, can_resume=True)):
            return Outcome(self._verdict_for(driver))
        try:
            state = self._private_state(self._dynamic_sizes)
            with self._client.capturing(self._why(frame)), state, without_collections(), self._shelf(frame) as shelf:
                if verdict := self._load(frame, shelf) or (shelf.wait_for_others() and self._load(frame, shelf)):
                    return Outcome(verdict)
                self.dead_end = DeadEnd(frame, shelf)
                if (found := self.dead_end.recall()) and (outcome := self._end_at(found)).verdict:
                    return outcome
                with without_rewinding():
                    verdict = self._around_refusals(frame, cache_entry, hooks, frame_state, skip + 1)
                if verdict.guarded_code is not None and self._reliance is not None:
                    self._keep(
                        frame, verdict.guarded_code.code, self._reliance, shelf, is_whole=len(break_reasons) == seen
                    )
        except _Split as split:
            return Outcome(split.args[0])
        except BackendFailed as error:
            if isinstance(error.inner_exception, Untrusted):
                return Outcome(failure=Cause(str(error.inner_exception), here), is_fallback=True)
            raise error.inner_exception from None
        except Exception as error:
            return self._refusal_of_loop() or self._after_failure(error, here)
        finally:
            reasons, break_reasons[seen:], self._reliance, self.dead_end = break_reasons[seen:], [], None, None
        if verdict.guarded_code is None and verdict.apply_to_code:
            skipped = Cause(f"{code.co_name} is not a function that can be traced", here)
            return Outcome(failure=skipped if has_tensor_in_frame(frame) else None)
        if verdict.guarded_code is not None:
            self.compiled.append((code, verdict.guarded_code.guard_manager))
        return Outcome(verdict, [self.trail.cause_of(found.reason, found.user_stack, here) for found in reasons])

    def reads_parameters(self, frame: Any, cache_entry: Any, hooks: Any, frame_state: Any) -> bool:
        question, seen = Question(), len(break_reasons)
        try:
            state = self._private_state(collections.defaultdict(pgo.CodeState))
            with (
                state,
                without_rewinding(),
                corrected_dynamo(self._corrections, question),
                contextlib.suppress(Exception),
            ):
                converter_for(question.before_break, one_graph=False)(frame, cache_entry, hooks, frame_state)
        except Answer as answer:
            return answer.args[0]
        finally:
            del break_reasons[seen:]
        return False

    def _refusal_of_loop(self) -> Outcome | None:
        refusal = self.loops and self.loops.refused.get(self._code)
        return Outcome(failure=refusal.cause, is_fallback=True, with_callees=refusal.is_light) if refusal else None

    def _after_failure(self, error: Exception, here: str) -> Outcome:
        stack = getattr(error, "real_stack", None) or []
        cause = self.trail.cause_of(message_of(error), stack, here)
        if "_fully_shard" in f"{error}{stack}":
            # Sharding asks for a graph for each unit, so the loop over the units is the break and no fault.
            return Outcome(breaks=[Cause("FSDP's hooks run between graphs", cause.place)])
        if not isinstance(error, Unsupported | InternalError):
            return Outcome(failure=cause, is_fallback=True)
        raises = str(error).startswith("Observed exception")  # which says more about this call than about the code
        if not raises and (outcome := self._end_at(Break(message_of(error), stack, can_resume=False))).verdict:
            return outcome
        return Outcome(failure=cause)

    def _end_at(self, found: Break) -> Outcome:
        """With a verdict if the function is to be split there."""
        cause = self.trail.cause_of(found.message, found.stack, _place_of(self._code))
        if self.dead_end and not found.message.startswith(KNOWN_BREAK):
            self.dead_end.keep(found)
        driver = self._driver(found.stack, found.can_resume)
        return Outcome(driver and self._verdict_for(driver), [cause])

    def _around_refusals(self, frame: Any, cache_entry: Any, hooks: Any, frame_state: Any, skip: int) -> Any:
        """Where the graph has no form for a call, trace again with a break there."""
        seen = len(break_reasons)
        while True:
            is_fixed = id(frame.f_code) in self._fixed or self._client.wants_fixed_sizes()
            self._axes = {} if is_fixed else axes_that_change(frame.f_locals)
            self._has_guessed = False
            try:
                with corrected_dynamo(self._corrections, self):
                    return self._convert(frame, cache_entry, hooks, frame_state, skip=skip + 1)
            except (Exception, _WithFixedSizes) as error:
                cause = error.inner_exception if isinstance(error, BackendFailed) else error
                is_ours = isinstance(error, BackendFailed) and self._has_guessed and not isinstance(cause, Untrusted)
                if is_ours or (self._may_be_the_sizes(str(cause)) and cause is error):
                    self._fixed.add(id(frame.f_code))
                    del break_reasons[seen:]
                elif isinstance(cause, Uncapturable) and cause is not error:
                    self._refused[cause.call_site] = cause.reason
                else:
                    raise

    def symbolic_axes(self, x: torch.Tensor) -> Collection[int]:
        self._has_guessed |= bool(axes := self._axes.get(id(x), ()))
        return axes

    def _may_be_the_sizes(self, reason: str) -> bool:
        return self._has_guessed and not REGARDLESS_OF_SIZES.search(reason.partition("\n")[0])

    def _why(self, frame: Any) -> str:
        """Of the code's earlier traces, the one that comes nearest tells."""
        broken = [each.broken_by(frame) for each in self._assumptions[id(frame.f_code)][-_LATEST:]]
        return "" if not broken else (min(broken, key=len) or ["something that it reads has changed"])[0]

    def _shelf(self, frame: Any) -> Any:
        """Global hooks have no guards: the front end keeps the traces under them apart."""
        works = all(name in self._corrections for name in ("stored_frames", "release")) and not any(GLOBAL_HOOKS)
        return self._client.shelf((stored.key_of(frame), list(self._corrections)) if works else None)

    def _load(self, frame: Any, shelf: Any) -> Any:
        for data, load_graph in shelf.entries():
            try:
                with corrected_dynamo(self._corrections, self):
                    restored = stored.load(data, frame, lambda: self._held(load_graph()))  # noqa: B023
            except Exception as error:  # a name is missing here, say
                _log.debug("a stored trace of %s does not hold: %r", frame.f_code.co_name, error)
                continue
            if restored:
                self._cleanups += [functools.partial(frame.f_globals.pop, name, None) for name in restored.added]
                self._assumptions[id(frame.f_code)].append(Assumptions(frame, restored.witnesses, restored.conditions))
                self.compiled.append((frame.f_code, restored.guards.guard_manager))
                return verdict_to_run(restored.code, restored.guards.guard_manager)
        return None

    def _keep(self, frame: Any, code: types.CodeType, trace: stored.Reliance, shelf: Any, is_whole: bool) -> None:
        try:
            self._assumptions[id(frame.f_code)].append(Assumptions(frame, trace.witnesses, trace.conditions))
            trace.doubts += ["it has a graph break"] * (not is_whole)  # the functions that resume are Dynamo's to make
            shelf.add(lambda: stored.dump(frame, code, trace))
        except Exception as error:
            _log.debug("the trace of %s is not stored: %r", frame.f_code.co_name, error)

    def _compile_graph(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        return self._held(self._compile(module, inputs))

    def _held(self, function: Any) -> Any:
        held = [function]
        self._cleanups.append(held.clear)  # what this gives is put among the user's globals
        return function and (lambda *arguments: held[0](*arguments))

    def _compile(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        def can_try_again(site: Any) -> bool:
            return self._has_guessed or (site is not None and site not in self._refused)

        return self._client.compile(module, inputs, can_try_again)

    def before_call(self, site: Any, target: Any, arguments: Any) -> None:
        self._client.note_call(target, arguments)
        if site in self._refused:
            end_graph(self._refused[site])

    def before_inlining(self, line: int, code: types.CodeType) -> None:
        if self.trail.leads(self._code.co_filename, line, code):
            end_graph(KNOWN_BREAK)

    def before_break(self, reason: Any) -> None:
        if self._may_be_the_sizes(reason.reason):
            raise _WithFixedSizes
        leaves_rest_to_eager = reason.reason in ("step_unsupported", "comprehension_graph_break")
        if verdict := self._end_at(Break(reason.reason, reason.user_stack, not leaves_rest_to_eager)).verdict:
            raise _Split(verdict)

    def on_guards(self, manager: Any, output: Any) -> None:
        if self.loops:
            self.loops.after_trace(output)
        with contextlib.suppress(Exception):  # then the trace is neither stored nor explained
            self._reliance = stored.Reliance(output) if hasattr(output, "traced_code") else None
        self._cleanups.append(functools.partial(manager.invalidate, "the wrapper"))

    def allows_driver(self, code: types.CodeType) -> bool:
        return "split_functions" in self._corrections and (
            is_users(file := code.co_filename) or file.startswith(QUANTIZATION)
        )

    def _driver(self, stack: Sequence[traceback.FrameSummary], can_resume: bool) -> types.CodeType | None:
        code = self._code
        if not self.allows_driver(code):
            return None
        line = stack[0].lineno if stack and stack[0].filename == code.co_filename else None
        return self._splitter.split(code, line or code.co_firstlineno, can_resume)

    def _verdict_for(self, driver: types.CodeType) -> Any:
        guards = Guards()
        if whole := [found for code, found in self.compiled if code is self._code]:  # earlier graphs keep their calls
            guards.root.add_lambda_guard(lambda scope: not any(each.check(scope) for each in whole), ["split"], None)
        return verdict_to_run(driver, guards)

    @contextlib.contextmanager
    def _private_state(self, dynamic_sizes: Any) -> Iterator[None]:
        shared, pgo._CODE_STATE = pgo._CODE_STATE, dynamic_sizes
        loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch._dynamo", "torch._subclasses"))}
        try:
            # Dynamo's advice is about torch.compile; what matters of it goes into the wrapper's own report.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module=r"torch\._dynamo")
                for logger, level in loggers.items():
                    logger.setLevel(logging.CRITICAL if level in (logging.NOTSET, logging.WARNING) else level)
                yield
        finally:
            pgo._CODE_STATE = shared
            for logger, level in loggers.items():
                logger.setLevel(level)


class WholeConverter(Converter):
    """For a pass of an autograd.Function, which is one graph or none."""

    def before_break(self, reason: Any) -> None:
        raise _WithFixedSizes if self._has_guessed else _Split(None)

    def _compile(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        try:
            return self._client.compile(module, inputs, lambda site: True, is_pass=True)
        except (Uncapturable, NotImplementedError):
            raise (_WithFixedSizes if self._has_guessed else _Split(None)) from None

    def _driver(self, stack: Sequence[traceback.FrameSummary], can_resume: bool) -> None:
        return None


def verdict_to_run(driver: types.CodeType, guards: Any = None) -> Any:
    """Dynamo runs the code of a cache entry untraced, and traces what that calls."""
    return verdict_for(GuardedCode(driver, guards or Guards(), CompileId(frame_id=0, frame_compile_id=0)))


def _place_of(code: types.CodeType) -> str:
    own = f"{code.co_filename}:{code.co_firstlineno}"
    return own if is_users(code.co_filename) else users_line(traceback.extract_stack())
