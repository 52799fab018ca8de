"""TorchDynamo as one wrapper's front end.

The wrapper installs a frame callback of its own instead of calling `torch.compile`. So it has its own cache entries,
limits and record of dynamic sizes; it learns of each frame that stays uncompiled; and Dynamo's settings are changed
only while a frame compiles.
"""

import atexit
import collections
import contextlib
import functools
import inspect
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch.autograd.function import FunctionCtx
from torch.nn.modules import module as nn_module

from ortmodule.fallback import Cause, is_ours
from ortmodule.private.audit import Audit, under_a_mode
from ortmodule.private.dtensor import is_masked
from ortmodule.private.dynamo import interrupts, packed, rewinding
from ortmodule.private.dynamo.conversion import GLOBAL_HOOKS, Converter, Outcome, WholeConverter, compiling
from ortmodule.private.dynamo.corrections import QUANTIZATION
from ortmodule.private.dynamo.passes import Passes
from ortmodule.private.dynamo.questions import Answer
from ortmodule.private.names import optional, private
from ortmodule.settings.outputs import check_names, keep_only, mark_results

MAX_COMPILATIONS = 64  # of one function, for one wrapper
MAX_BLOCKS = 512  # modules, each of which may have one more

set_eval_frame = private("torch._C._dynamo.eval_frame.set_eval_frame")
is_skipped = private("torch._dynamo.trace_rules.check")
CatchErrorsWrapper = private("torch._dynamo.convert_frame.CatchErrorsWrapper")
Hooks = private("torch._dynamo.hooks.Hooks")
Verdict = private("torch._dynamo.types.ConvertFrameReturn")
Strategy = private("torch._dynamo.types.FrameExecStrategy")
SKIP = private("torch._dynamo.types.FrameAction.SKIP")

# Newer versions of torch count each region's cache entries apart, so that ours do not use up torch.compile's limit.
_REGIONS = optional("torch._dynamo.eval_frame._next_isolate_recompiles_id", itertools.count())
_set_region = optional("torch._dynamo.eval_frame.set_eval_frame_isolate_recompiles_id", int)
_TORCH_MODULES = str(Path(nn_module.__file__).parent)
_FORWARDS = ("forward", "torch_dynamo_resume_in_forward")
# What a training step does besides computing a loss.
_AFTER_FORWARD = (str(Path(torch.optim.__file__).parent), torch.autograd.graph.__file__)


# What Dynamo does when compiled code dies fails, noisily, once Python has begun to shut down.
atexit.register(optional("torch._dynamo.utils.CleanupManager.instance.refs.clear", list))


class Client(Protocol):
    def compile(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        can_break_at: Callable[[Any], bool],
        is_pass: bool = False,
    ) -> Callable[..., Any]: ...
    def capturing(self, why: str) -> contextlib.AbstractContextManager[Any]: ...
    def shelf(self, key: Any) -> contextlib.AbstractContextManager[Any]: ...  # as in `store/frames.py`
    def wants_fixed_sizes(self) -> bool: ...
    def may_fall_back(self) -> bool: ...
    def note_call(self, target: Any, arguments: Any) -> None: ...
    def note_graph_break(self, cause: Cause) -> None: ...
    def note_fallback(self, cause: Cause) -> None: ...
    def note_eager_work(self, work: Mapping[str, int]) -> None: ...
    def has_gaps(self) -> bool: ...


def _call(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _call_for(outputs: Sequence[str], zero_padding: bool, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The other outputs are dropped inside the captured frame, so that its graph does not have them."""
    result, known = keep_only(forward(*args, **kwargs), outputs)
    if zero_padding and torch.compiler.is_dynamo_compiling():
        mark_results(result)
    return result, known


class FrontEnd:
    """`corrections` names those that are to be made. Dynamo's caches hold nothing that keeps `client` alive."""

    def __init__(self, client: Client, retry: bool, corrections: Collection[str]) -> None:
        self._retry, self._under = retry, (under := functools.partial(_under, next(_REGIONS)))
        weak, cleanups = weakref.proxy(client), list[Callable[[], None]]()
        self.release = weakref.finalize(self, _release, cleanups)
        self.release.atexit = False
        # Dynamo tells cache entries apart by their callback, and does not guard on global module hooks.
        self._callbacks: dict[Any, _Callback] = collections.defaultdict(
            lambda: _Callback(
                weak, Converter(weak, corrections, cleanups), Passes(WholeConverter(weak, corrections, cleanups), under)
            )
        )
        self._codes: dict[tuple[int, Any], tuple[types.CodeType, types.CodeType | None]] = {}

    def run(self, forward: Any, args: Any, kwargs: Any, outputs: Sequence[str] = (), zero_padding: bool = False) -> Any:
        callback = self._callbacks[any(GLOBAL_HOOKS) and tuple(key for hooks in GLOBAL_HOOKS for key in hooks)]
        if outputs or zero_padding:
            entry, args, kwargs = self._own(_call_for), (outputs, zero_padding, forward, args, kwargs), {}
        else:
            entry, args, kwargs = self._entry(forward, args, kwargs)
        try:
            result = interrupts.keeping_interrupts(self._under, callback, entry, args, kwargs)
        except BaseException:
            callback.forget_failures()  # eager raised too, so the input was at fault
            raise
        finally:
            rewinding.hand_back()
        if callback.call.compiled or callback.call.unsettled:
            callback.settle(self._retry)
        if outputs or zero_padding:
            result, known = result
            check_names(result, outputs, known)
        return result

    def reads_parameters(self, function: Any, args: Any, kwargs: Any) -> bool:
        """Whether `function` computes with a parameter before its first graph break. It does not run."""

        def callback(frame: Any, cache_entry: Any, frame_state: Any) -> None:
            with compiling(), Audit.paused():
                answer = self._callbacks[False].converter.reads_parameters(frame, cache_entry, Hooks(), frame_state)
            rewinding.ignore_next_rewind(frame.f_code, sys._getframe(1))
            raise Answer(answer)

        try:
            return self._under(callback, self._own(_call, Answer), (function, args, kwargs), {})
        except Answer as answer:
            return answer.args[0]
        finally:
            rewinding.hand_back()

    def guards(self) -> list[Any]:
        return [found for callback in self._callbacks.values() for _, found in callback.converter.compiled]

    def _entry(self, forward: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """Dynamo starts in the function itself where it can. Others, such as torch's own modules, it only inlines."""
        function, bound = (
            (forward.__func__, (forward.__self__,)) if type(forward) is types.MethodType else (forward, ())
        )
        if type(function) is types.FunctionType and (entry := self._own(function)):
            return entry, (*bound, *args), kwargs
        return self._own(_call, type(bound[0] if bound else forward)), (forward, args, kwargs), {}

    def _own(self, function: Any, kind: type | None = None) -> Any:
        """Dynamo keeps its cache, counts and verdicts on the code object. A copy makes them this wrapper's."""
        if "is_driver" in function.__dict__:  # see opaque.py
            return function
        code = function.__code__
        if (known := self._codes.get((id(code), kind))) is None:
            can_start = function in (_call, _call_for) or not (is_skipped(code) or is_ours(code.co_filename))
            known = self._codes[id(code), kind] = code, code.replace() if can_start else None
        if known[1] is None:
            return None
        copy = types.FunctionType(known[1], function.__globals__, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy


def _under(own_region: int, callback: Any, entry: Any, args: Any, kwargs: Any) -> Any:
    """Ctrl-C can come after any call, so each switch is inside the `try` that undoes it."""
    region, previous = -1, None
    try:
        region = _set_region(own_region)
        previous = set_eval_frame(callback)
        return entry(*args, **kwargs)
    finally:
        try:
            set_eval_frame(previous)
        finally:
            _set_region(region)


def _is_a_layer_of_torch(code: types.CodeType) -> bool:
    """Dynamo would not start in one."""
    file = code.co_filename
    return file.startswith(QUANTIZATION) or (code.co_name.startswith(_FORWARDS) and file.startswith(_TORCH_MODULES))


def _release(cleanups: list[Callable[[], None]]) -> None:
    """Cache entries hang on code objects, where the garbage collector cannot see them."""
    while cleanups:
        cleanups.pop()()


class _Uncompiled(NamedTuple):
    code: types.CodeType
    cause: Cause | None
    is_fallback: bool
    with_callees: bool = False

    @property
    def verdict(self) -> Any:
        return Verdict(*[Strategy(SKIP, SKIP)] * self.with_callees, apply_to_code=False)


class _Call(threading.local):
    def __init__(self, uncompiled: Container[int]) -> None:
        self.unsettled: list[types.CodeType] = []  # the functions that first ran uncompiled in this call
        self.compiled: list[types.CodeType] = []
        self.audit = Audit(uncompiled)


class _Callback:
    def __init__(self, client: Client, converter: Converter, passes: Passes) -> None:
        self.client, self.converter, self._passes = client, converter, passes
        self._eager: dict[int, _Uncompiled] = {}  # by the id of the code
        self.call = _Call(self._eager)
        self._compilations: collections.Counter[int] = collections.Counter()  # by the id of the code
        self._blocks: dict[int, set[int]] = collections.defaultdict(set)  # the modules that they were for
        self._filter = CatchErrorsWrapper(self._compile, Hooks())

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        interrupts.raise_if_lost()
        verdict = self._decide(frame, cache_entry, frame_state)
        rewinding.ignore_next_rewind(frame.f_code, sys._getframe(1))
        return verdict

    def _decide(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        code = frame.f_code
        if known := self._eager.get(id(code)):
            if known.cause and known.is_fallback:
                self.client.note_fallback(known.cause)
            return known.verdict
        if is_ours(code.co_filename) and code not in (_call.__code__, _call_for.__code__):
            return Verdict(Strategy(SKIP, SKIP))
        if verdict := self._passes.take_over(frame) or packed.take_over(frame):
            return verdict
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        # An autograd.Function that ended the graph is part of that break.
        if issubclass(type(first), FunctionCtx | torch.optim.Optimizer) or code.co_filename.startswith(_AFTER_FORWARD):
            return Verdict(Strategy(SKIP, SKIP), apply_to_code=False)
        if any(map(is_masked, frame.f_locals.values())):  # Dynamo would apply the real mask to a fake tensor
            return Verdict(apply_to_code=False)
        with compiling(), self.call.audit.paused():
            if not _is_a_layer_of_torch(code):
                verdict = self._filter(frame, cache_entry, frame_state)
            elif under_a_mode():
                verdict = Verdict(apply_to_code=False)
            else:
                verdict = self._compile(frame, cache_entry, Hooks(), frame_state)
        if code in self.call.unsettled or (self.call.compiled and self.client.has_gaps()):
            self.call.audit.start()
        return verdict

    def _compile(self, frame: Any, cache_entry: Any, hooks: Any, frame_state: Any, skip: int = 0) -> Any:
        code = frame.f_code
        if self._compilations[id(code)] >= MAX_COMPILATIONS:
            outcome = Outcome.too_often(code, MAX_COMPILATIONS)
        else:
            outcome = self.converter.convert(frame, cache_entry, hooks, frame_state, skip + 1)
        for cause in outcome.breaks:
            self.client.note_graph_break(cause)
        if outcome.verdict is not None:
            self._compilations[id(code)] += not self._is_for_another_block(frame)
            self.call.compiled.append(code)
            return outcome.verdict
        known = self._eager[id(code)] = _Uncompiled(code, outcome.failure, outcome.is_fallback, outcome.with_callees)
        if outcome.failure:
            self.call.unsettled.append(code)
        return known.verdict

    def _is_for_another_block(self, frame: Any) -> bool:
        """Each of a deep model's layers may read its own number, which is no sign of a function that keeps changing."""
        code = frame.f_code
        first, seen = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None, self._blocks[id(code)]
        if not issubclass(type(first), nn_module.Module) or id(first) in seen or len(seen) > MAX_BLOCKS:
            return False
        seen.add(id(first))
        return len(seen) > 1

    def forget_failures(self) -> None:
        self.converter.trail.stack = ()
        self.call.audit.stop()
        while self.call.unsettled:
            self._eager.pop(id(self.call.unsettled.pop()), None)
        while self.call.compiled:
            self._compilations[id(self.call.compiled.pop())] -= 1

    def settle(self, retry: bool) -> None:
        """The call has succeeded. An uncompiled frame that only called others is a graph break, not a fallback."""
        self.call.compiled.clear()
        self.converter.trail.stack = ()
        computing, work = self.call.audit.stop()
        self.client.note_eager_work(work)
        while self.call.unsettled:
            code = self.call.unsettled.pop(0)
            _, cause, is_fallback, _ = known = self._eager.get(id(code), _Uncompiled(code, None, False))
            if cause is None:  # another thread has forgotten it
                continue
            if not is_fallback and not code.co_flags & inspect.CO_GENERATOR:
                self.client.note_graph_break(cause)
            if is_fallback or id(code) in computing:
                self.client.note_fallback(cause)
                self._eager[id(code)] = known._replace(is_fallback=True)
                if retry:
                    del self._eager[id(code)]
