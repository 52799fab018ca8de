"""TorchDynamo as one wrapper's front end.

The wrapper installs a frame callback of its own instead of calling `torch.compile`. So it has its own cache entries,
limits and record of dynamic sizes; it learns of each frame that stays uncompiled; and Dynamo's settings are changed
only while a frame compiles.
"""

import collections
import contextlib
import gc
import inspect
import itertools
import logging
import sys
import threading
import traceback
import types
import warnings
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import config, convert_frame, eval_frame, exc, pgo, trace_rules, utils
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.autograd.function import FunctionCtx
from torch.nn.modules import module as nn_module

from ortmodule.capture.audit import Audit, under_a_mode
from ortmodule.capture.corrections import corrected_dynamo
from ortmodule.fallback import Cause, Uncapturable, is_users, users_line
from ortmodule.skipping.outputs import check_names, keep_only

MAX_COMPILATIONS = 64  # of one function, for one wrapper

_SETTINGS = {
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # `.to()` and `requires_grad_` leave a module's dict as it is
    "allow_unspec_int_on_nn_module": True,  # a step counter becomes a symbol instead of a compilation each step
    "allow_empty_graphs": True,  # or a function that once did nothing is never looked at again
    "allow_rnn": True,
    "use_numpy_random_stream": True,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # they happen once, and not again in the recomputation
    "optimize_ddp": False,  # backward is split for DDP already
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "suppress_errors": False,
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,
    "log_compilation_metrics": False,
}
_GLOBAL_HOOKS = [
    getattr(nn_module, f"_global_{kind}_hooks") for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
# Newer versions of torch count each region's cache entries apart, so that ours do not use up torch.compile's limit.
_REGIONS = getattr(eval_frame, "_next_isolate_recompiles_id", itertools.count())
_set_region = getattr(eval_frame, "set_eval_frame_isolate_recompiles_id", int)
_OURS = str(Path(__file__).parents[1])
_TORCH_MODULES = str(Path(nn_module.__file__).parent)
_FORWARDS = ("forward", "torch_dynamo_resume_in_forward")
_RUN_EAGERLY = ConvertFrameReturn(apply_to_code=False)
_RUN_ALL_EAGERLY = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)
_NEVER_TRACE = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


class Client(Protocol):
    def compile(
        self, module: torch.fx.GraphModule, inputs: Sequence[Any], can_break_at: Callable[[Any], bool]
    ) -> Callable[..., Any]: ...
    def capturing(self) -> contextlib.AbstractContextManager[Any]: ...
    def note_graph_break(self, cause: Cause) -> None: ...
    def note_fallback(self, cause: Cause) -> None: ...


def _dynamo_settings() -> dict[str, Any]:
    # A log message is sent after the graph instead of ending it. Libraries add methods such as `warning_once`.
    logs = {method for name, method in vars(logging.Logger).items() if name.startswith(("debug", "info", "warn"))}
    settings = _SETTINGS | {"reorderable_logging_functions": config.reorderable_logging_functions | logs}
    return {name: value for name, value in settings.items() if hasattr(config, name)}


def _call(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _call_for(outputs: Sequence[str], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The other outputs are dropped inside the captured frame, so that its graph does not have them."""
    return keep_only(forward(*args, **kwargs), outputs)


def _private_copy(function: Any) -> Any:
    """Dynamo keeps its cache, counts and verdicts on the code object. These are then the wrapper's, and die with it."""
    code = function.__code__.replace()
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class FrontEnd:
    def __init__(self, client: Client, retry: bool) -> None:
        self._retry = retry
        # Dynamo tells cache entries apart by their callback, and does not guard on global module hooks.
        self._callbacks: dict[Any, _Callback] = collections.defaultdict(lambda: _Callback(client))
        self._call, self._call_for = _private_copy(_call), _private_copy(_call_for)
        self._entries: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._region = next(_REGIONS)

    def run(self, forward: Any, args: Any, kwargs: Any, outputs: Sequence[str] = ()) -> Any:
        callback = self._callbacks[any(_GLOBAL_HOOKS) and tuple(key for hooks in _GLOBAL_HOOKS for key in hooks)]
        entry = self._entry_for(forward.__func__) if type(forward) is types.MethodType else None
        region, previous = _set_region(self._region), set_eval_frame(callback)  # type: ignore[arg-type]
        try:
            if outputs:
                result, known = self._call_for(outputs, forward, args, kwargs)
            else:
                result = entry(forward.__self__, *args, **kwargs) if entry else self._call(forward, args, kwargs)
        except BaseException:
            set_eval_frame(None)
            callback.forget_failures()  # eager raised too, so the input was at fault
            raise
        else:
            set_eval_frame(None)
            if callback.call.unsettled:
                callback.settle(self._retry)
            if outputs:
                check_names(result, outputs, known)
            return result
        finally:
            _set_region(region)
            set_eval_frame(previous)

    def _entry_for(self, function: Any) -> Any:
        """None where Dynamo would inline the function but not start in it, as for torch's own modules."""
        if getattr(function, "is_driver", False):  # see opaque.py
            return function
        if function not in self._entries:
            can_start = type(function) is types.FunctionType and not trace_rules.check(function.__code__)
            self._entries[function] = _private_copy(function) if can_start else None
        return self._entries[function]


class _Call(threading.local):
    def __init__(self, uncompiled: Container[types.CodeType]) -> None:
        self.unsettled: list[types.CodeType] = []  # the functions that first ran uncompiled in this call
        self.audit = Audit(uncompiled)


class _Callback:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._eager: dict[types.CodeType, tuple[Cause | None, bool]] = {}  # why, and whether that is a fallback
        self.call = _Call(self._eager)
        self._compilations: collections.Counter[types.CodeType] = collections.Counter()
        self._refused: dict[Any, str] = {}
        self._dynamic_sizes: Any = collections.defaultdict(pgo.CodeState)
        self._convert = convert_frame.convert_frame_assert(self._compile_graph, one_graph=False)
        self._filter = convert_frame.CatchErrorsWrapper(self._compile, Hooks())  # type: ignore[arg-type]

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> ConvertFrameReturn:
        code = frame.f_code
        if code in self._eager:
            cause, is_fallback = self._eager[code]
            if cause and is_fallback:
                self.client.note_fallback(cause)
            return _RUN_EAGERLY
        if code.co_filename.startswith(_OURS) and code not in (_call.__code__, _call_for.__code__):
            return _NEVER_TRACE
        if code.co_argcount and isinstance(frame.f_locals.get(code.co_varnames[0]), FunctionCtx):
            return _RUN_ALL_EAGERLY  # an autograd.Function that ended the graph is part of that break
        with convert_frame.compile_lock, config.patch(_dynamo_settings()), self.call.audit.paused():
            if code.co_name.startswith(_FORWARDS) and code.co_filename.startswith(_TORCH_MODULES):
                result = _RUN_EAGERLY if under_a_mode() else self._compile(frame, cache_entry, Hooks(), frame_state)
            else:
                result = self._filter(frame, cache_entry, frame_state)
        if code in self.call.unsettled:
            self.call.audit.start()
        return result

    def _compile(self, frame: Any, cache_entry: Any, hooks: Hooks, frame_state: Any, skip: int = 0) -> Any:
        code = frame.f_code
        here = f"{code.co_filename}:{code.co_firstlineno}" if is_users(code.co_filename) else _callers_line()
        self._compilations[code] += 1
        if self._compilations[code] > MAX_COMPILATIONS:
            reason = f"{code.co_name} has been compiled {MAX_COMPILATIONS} times, as what it reads keeps changing"
            return self._run_eagerly(code, Cause(reason, here), is_fallback=True)
        seen = len(utils.graph_break_reasons)
        try:
            with self.client.capturing(), self._private_state(), _older_objects_frozen():
                result = self._convert_around_refusals(frame, cache_entry, hooks, frame_state, skip + 1)
        except exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        except Exception as error:
            cause: Cause | None = _cause_of(str(error), getattr(error, "real_stack", None), here)
            if cause and "_fully_shard" in str(error) + str(getattr(error, "real_stack", "")):
                # Sharding asks for a graph for each unit, so the loop over the units is the break and no fault.
                self.client.note_graph_break(Cause("FSDP's hooks run between graphs", cause.place))
                cause = None
            return self._run_eagerly(code, cause, is_fallback=not isinstance(error, exc.Unsupported))
        finally:
            reasons, utils.graph_break_reasons[seen:] = utils.graph_break_reasons[seen:], []
        for found in reasons:
            self.client.note_graph_break(_cause_of(found.reason, found.user_stack, here))
        if result.guarded_code is None and result.apply_to_code:
            cause = Cause(f"Dynamo skipped {code.co_name}", here) if convert_frame.has_tensor_in_frame(frame) else None
            return self._run_eagerly(code, cause, is_fallback=False)
        return result

    def _convert_around_refusals(self, frame: Any, cache_entry: Any, hooks: Hooks, frame_state: Any, skip: int) -> Any:
        """Where the graph has no form for a call, trace again with a break there."""
        while True:
            try:
                with corrected_dynamo(self._refused):
                    return self._convert(frame, cache_entry, hooks, frame_state, skip=skip + 1)
            except exc.BackendCompilerFailed as error:
                if not isinstance(refusal := error.inner_exception, Uncapturable):
                    raise
                self._refused[refusal.call_site] = refusal.reason

    def _compile_graph(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return self.client.compile(module, inputs, lambda site: site is not None and site not in self._refused)

    def _run_eagerly(self, code: types.CodeType, cause: Cause | None, is_fallback: bool) -> ConvertFrameReturn:
        self._eager[code] = cause, is_fallback
        if cause:
            self.call.unsettled.append(code)
        return _RUN_EAGERLY

    def forget_failures(self) -> None:
        self.call.audit.stop()
        while self.call.unsettled:
            self._eager.pop(self.call.unsettled.pop(), None)

    def settle(self, retry: bool) -> None:
        """The call has succeeded. An uncompiled frame that only called others is a graph break, not a fallback."""
        computing = self.call.audit.stop()
        while self.call.unsettled:
            code = self.call.unsettled.pop(0)
            cause, is_fallback = self._eager.get(code, (None, False))
            if cause is None:  # another thread has forgotten it
                continue
            if not is_fallback and not code.co_flags & inspect.CO_GENERATOR:
                self.client.note_graph_break(cause)
            if is_fallback or code in computing:
                self.client.note_fallback(cause)
                self._eager[code] = cause, True
                if retry:
                    del self._eager[code]

    @contextlib.contextmanager
    def _private_state(self) -> Iterator[None]:
        shared, pgo._CODE_STATE = pgo._CODE_STATE, self._dynamic_sizes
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


@contextlib.contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """A compilation makes enough objects to set off full collections, each of which would walk the whole process."""
    if gc.get_freeze_count():  # the program manages this itself
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _callers_line() -> str:
    return users_line(traceback.extract_stack())


def _cause_of(message: str, stack: Sequence[traceback.FrameSummary] | None, default_place: str) -> Cause:
    return Cause(message.strip().partition("\n")[0], users_line(stack or ()) or default_place)
