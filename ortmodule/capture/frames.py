"""TorchDynamo as one wrapper's front end.

The wrapper installs a frame callback of its own instead of calling `torch.compile`. So it has its own cache entries,
limits and record of dynamic sizes; it learns of each frame that stays uncompiled; and Dynamo's settings are changed
only while a frame compiles.
"""

import collections
import contextlib
import inspect
import logging
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import config, convert_frame, exc, pgo, trace_rules, utils
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.nn.modules import module as nn_module

from ortmodule.capture.audit import Audit, under_a_mode
from ortmodule.fallback import Cause, users_line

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
    "optimize_ddp": False,  # backward is split for DDP already
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "suppress_errors": False,
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,
    "log_compilation_metrics": False,
}
_SUPPORTED_SETTINGS = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
_GLOBAL_HOOKS = [
    getattr(nn_module, f"_global_{kind}_hooks") for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_OURS = str(Path(__file__).parents[1])
_TORCH_MODULES = str(Path(nn_module.__file__).parent)
_RUN_EAGERLY = ConvertFrameReturn(apply_to_code=False)
_NEVER_TRACE = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


class Client(Protocol):
    def compile(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]: ...
    def capturing(self) -> contextlib.AbstractContextManager[Any]: ...
    def note_graph_break(self, cause: Cause) -> None: ...
    def note_fallback(self, cause: Cause) -> None: ...


def _call(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class FrontEnd:
    def __init__(self, client: Client, retry: bool) -> None:
        self._retry = retry
        # Dynamo tells cache entries apart by their callback, and does not guard on global module hooks.
        self._callbacks: dict[Any, _Callback] = collections.defaultdict(lambda: _Callback(client))

    def run(self, forward: Any, args: Any, kwargs: Any) -> Any:
        callback = self._callbacks[any(_GLOBAL_HOOKS) and tuple(key for hooks in _GLOBAL_HOOKS for key in hooks)]
        direct = callback.can_start_at(forward)
        previous = set_eval_frame(callback)  # type: ignore[arg-type]
        try:
            result = forward(*args, **kwargs) if direct else _call(forward, args, kwargs)
        except BaseException:
            set_eval_frame(None)
            callback.forget_failures()  # eager raised too, so the input was at fault
            raise
        else:
            set_eval_frame(None)
            if callback.unsettled:
                callback.settle(self._retry)
            return result
        finally:
            set_eval_frame(previous)


class _Callback:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.unsettled: list[types.CodeType] = []  # the frames that first ran uncompiled in this call
        self._eager: dict[types.CodeType, tuple[Cause | None, bool]] = {}  # why, and whether that is a fallback
        self._audit = Audit(self._eager)
        self._compilations: collections.Counter[types.CodeType] = collections.Counter()
        self._dynamic_sizes: Any = collections.defaultdict(pgo.CodeState)
        self._starts: dict[Any, bool] = {}
        self._convert = convert_frame.convert_frame_assert(client.compile, one_graph=False)
        self._filter = convert_frame.CatchErrorsWrapper(self._compile, Hooks())  # type: ignore[arg-type]

    def can_start_at(self, forward: Any) -> bool:
        """Dynamo inlines torch's own modules, but does not start in them."""
        code = getattr(forward, "__code__", None)
        if code not in self._starts:
            self._starts[code] = code is not None and not trace_rules.check(code)
        return self._starts[code]

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> ConvertFrameReturn:
        code = frame.f_code
        if code in self._eager:
            cause, is_fallback = self._eager[code]
            if cause and is_fallback:
                self.client.note_fallback(cause)
            return _RUN_EAGERLY
        if code.co_filename.startswith(_OURS) and code is not _call.__code__:
            return _NEVER_TRACE
        with convert_frame.compile_lock, config.patch(_SUPPORTED_SETTINGS), self._audit.paused():
            if code.co_name == "forward" and code.co_filename.startswith(_TORCH_MODULES) and not under_a_mode():
                result = self._compile(frame, cache_entry, Hooks(), frame_state)
            else:
                result = self._filter(frame, cache_entry, frame_state)
        if self.unsettled:
            self._audit.start()
        return result

    def _compile(self, frame: Any, cache_entry: Any, hooks: Hooks, frame_state: Any, skip: int = 0) -> Any:
        code, here = frame.f_code, f"{frame.f_code.co_filename}:{frame.f_code.co_firstlineno}"
        self._compilations[code] += 1
        if self._compilations[code] > MAX_COMPILATIONS:
            reason = f"{code.co_name} has been compiled {MAX_COMPILATIONS} times, as what it reads keeps changing"
            return self._run_eagerly(code, Cause(reason, here), is_fallback=True)
        seen = len(utils.graph_break_reasons)
        try:
            with self.client.capturing(), self._private_state():
                result = self._convert(frame, cache_entry, hooks, frame_state, skip=skip + 1)
        except exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        except Exception as error:
            cause: Cause | None = _cause_of(str(error), getattr(error, "real_stack", None), here)
            return self._run_eagerly(code, cause, is_fallback=not isinstance(error, exc.Unsupported))
        finally:
            reasons, utils.graph_break_reasons[seen:] = utils.graph_break_reasons[seen:], []
        for found in reasons:
            self.client.note_graph_break(_cause_of(found.reason, found.user_stack, here))
        if result.guarded_code is None and result.apply_to_code:
            cause = Cause(f"Dynamo skipped {code.co_name}", here) if convert_frame.has_tensor_in_frame(frame) else None
            return self._run_eagerly(code, cause, is_fallback=False)
        return result

    def _run_eagerly(self, code: types.CodeType, cause: Cause | None, is_fallback: bool) -> ConvertFrameReturn:
        self._eager[code] = cause, is_fallback
        if cause:
            self.unsettled.append(code)
        return _RUN_EAGERLY

    def forget_failures(self) -> None:
        self._audit.stop()
        while self.unsettled:
            self._eager.pop(self.unsettled.pop(), None)

    def settle(self, retry: bool) -> None:
        """The call has succeeded. An uncompiled frame that only called others is a graph break, not a fallback."""
        computing = self._audit.stop()
        while self.unsettled:
            code = self.unsettled.pop(0)
            cause, is_fallback = self._eager[code]
            assert cause is not None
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


def _cause_of(message: str, stack: Sequence[traceback.FrameSummary] | None, default_place: str) -> Cause:
    return Cause(message.strip().partition("\n")[0], users_line(stack or ()) or default_place)
