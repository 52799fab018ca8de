"""Which of the corrections work on this torch. A proof that has passed is remembered in the cache."""

import concurrent.futures
import contextlib
import functools
import json
import re
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ortmodule.capture.export import export
from ortmodule.fallback import Cause
from ortmodule.private.dynamo import proofs
from ortmodule.private.dynamo.corrections import CORRECTIONS, NOTHING
from ortmodule.private.dynamo.frames import FrontEnd
from ortmodule.private.fakes import FakeTensorMode
from ortmodule.private.names import CAPTURE, MISSING, NAMES
from ortmodule_kernels import cache

_PROVEN = [Path(__file__).parents[1] / folder for folder in ("private", "capture")]
_ONLY_IN_OWN_PROOF = "first_sizes", "memos"  # symbolic sizes are slow, and a broken memo would fail every proof


@dataclass(frozen=True)
class Health:
    failures: dict[str, str]  # why, for each correction that does not work

    @functools.cached_property
    def working(self) -> list[str]:
        return [name for name in CORRECTIONS if name not in self.failures]

    @functools.cached_property
    def can_capture(self) -> bool:
        return not self.loss_of_capture()

    def loss_of_capture(self) -> str:
        return next((self.describe(name) for name in self.failures if not CORRECTIONS[name].refuses), "")

    def refusal(self, module: torch.fx.GraphModule) -> str | None:
        """Why this graph cannot be trusted."""
        targets = _targets(module) if self.failures else []
        for name in self.failures:
            if any(re.fullmatch(CORRECTIONS[name].refuses or NOTHING, target) for target in targets):
                return self.describe(name)
        return None

    def describe(self, name: str) -> str:
        return f"on torch {torch.__version__}, {CORRECTIONS[name].cost}: {self.failures[name]}"


@functools.cache
def health() -> Health:
    failures = {NAMES[name]: f"it lacks {name}" for name in sorted(MISSING) if NAMES[name] in CORRECTIONS}
    if CAPTURE in failures:
        return Health({CAPTURE: failures[CAPTURE]})
    sources = [file.read_bytes() for folder in _PROVEN for file in sorted(folder.rglob("*.py"))]
    entry = f"{cache.key(torch.__version__, torch.version.git_version, sys.version, sources, sorted(MISSING))}.json"
    passed = json.loads(cache.read(entry) or "[]")
    present = [name for name in CORRECTIONS if name not in failures]
    if unproven := [name for name in present if name not in passed]:
        with FakeTensorMode():  # in torch 2.11, the first thread to do this owns a device guard that all others use
            pass
        # A new thread has none of the caller's modes: autocast, no_grad, a default device.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            found = dict(zip(unproven, thread.map(functools.partial(_disproof, present), unproven)))
        failures |= {name: why for name, why in found.items() if why}
        cache.write(entry, json.dumps([name for name in present if name not in failures]).encode())
    return Health(failures)


@functools.cache
def warn_once() -> None:
    """Of the losses that no fallback will tell of."""
    found = health()
    lost = [found.describe(name) for name in found.failures if CORRECTIONS[name].refuses == NOTHING]
    if lost and found.can_capture:
        warnings.warn(f"ortmodule: {'; '.join(lost)}. See `python -m ortmodule doctor`.", stacklevel=4)


def _disproof(corrections: Collection[str], name: str) -> str | None:
    corrections = [each for each in corrections if each not in _ONLY_IN_OWN_PROOF or each == name]
    try:
        works = getattr(proofs, name)(functools.partial(_Probe, corrections))
    except Exception as error:
        return f"the check of {name} raised {error!r}"
    return None if works else f"the correction of {name} has no effect"


def _targets(module: torch.fx.GraphModule) -> list[str]:
    nodes = [node for part in module.modules() if isinstance(part, torch.fx.GraphModule) for node in part.graph.nodes]
    return [str(getattr(node.target, "__name__", node.target)) for node in nodes if node.op.startswith("call")]


class _Stop(BaseException):
    pass


class _Probe:
    """A function under a front end whose graphs run in eager."""

    def __init__(
        self, corrections: Collection[str], function: Callable[..., Any], exports: bool = False, shelf: Any = None
    ) -> None:
        self._function, self._exports, self._front_end = function, exports, FrontEnd(self, False, corrections)
        self._shelf = shelf
        self._observe: Callable[[], Any] = list
        self._runs = True
        self.operators: list[str] = []
        self.causes: list[Cause] = []
        self.note_graph_break = self.note_fallback = self.causes.append

    def __call__(self, *arguments: Any) -> Any:
        return self._front_end.run(self._function, arguments, {})

    def trace_only(self, *arguments: Any) -> None:
        self._runs = False
        with contextlib.suppress(_Stop):
            self(*arguments)

    def while_compiling(self, observe: Callable[[], Any]) -> Any:
        self._observe = observe
        self(torch.ones(1))
        return self._observed

    @property
    def guards(self) -> str:
        return "".join(map(str, self._front_end.guards()))

    def has_gaps(self) -> bool:
        return False

    def note_eager_work(self, *_: Any) -> None:
        pass

    def may_fall_back(self) -> bool:
        return True

    note_call, read_note, wants_fixed_sizes, is_kept = note_eager_work, note_eager_work, has_gaps, False

    def shelf(self, key: Any) -> Any:
        """The probe is its own."""
        return contextlib.nullcontext(self)

    def entries(self) -> list[Any]:
        return self._shelf or []

    def wait_for_others(self) -> bool:
        return False

    def add(self, dump: Callable[[], bytes]) -> None:
        if self._shelf is not None:
            self._shelf.append((dump(), functools.partial(getattr, self.graph.owning_module, "forward")))

    def close(self) -> None:
        self._front_end.release()

    @contextlib.contextmanager
    def capturing(self, why: str) -> Any:
        try:
            yield
        finally:
            if not self._runs:
                raise _Stop

    def compile(
        self, module: torch.fx.GraphModule, inputs: Sequence[Any], can_break_at: Any, is_pass: bool = False
    ) -> Callable[..., Any]:
        self._observed = self._observe()
        self.graph = module.graph
        self.operators += _targets(module)
        if self._exports:
            self.operators += [node.op_type for node in export(module, inputs, {}, False)[0]]
        return module.forward
