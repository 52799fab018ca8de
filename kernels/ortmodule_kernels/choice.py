"""Chooses among the implementations of an operator by checking and timing them on the user's own hardware.

    softmax = Choice("softmax", reference=aten_softmax, size_class=lambda x: (x.device, x.dtype, bucket(x.numel())))

    @softmax.candidate("cpp", accepts=lambda x: None if x.is_cpu else "not on the CPU")
    def cpp_softmax(x): ...

Implementations return a tensor or a tuple of tensors and `None`s, leave their arguments unchanged, and give the same
result each time. Register the likely winner first: it wins ties, and deterministic mode takes it untimed.
"""

import contextlib
import functools
import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from . import buffers, cache, scheduling, toolchain

_Function = TypeVar("_Function", bound=Callable[..., Any])
_log = logging.getLogger("ortmodule.kernels")

TIMING_SECONDS = 0.004  # for one size class, unless the first few rounds take longer
_SETUP_SECONDS = 0.02  # what a library may spend on preparing its first call
_MAX_ROUNDS = 7
_ROUNDS_FOR_AN_UPSET = 4
_CLEAR_WIN = 0.85  # the first candidate must be beaten by more than timing noise
_HOPELESS = 2.0
_PERIOD = 65521  # of a sample's numbers: a prime, so that no wrong stride finds the same ones
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_LIBRARY_VARIABLES = ("ATEN_", "ONEDNN_", "DNNL_", "MKL_", "CUBLAS", "NVIDIA_TF32", "TORCH_ALLOW_TF32")
_OUT_OF_MEMORY = torch.OutOfMemoryError, MemoryError
_CPU: Any = torch.backends.mkldnn
_CPU_PRODUCTS, _CPU_CONVOLUTIONS = _CPU.matmul, _CPU.conv

_recordings: list[list[tuple[str, str]]] = []
_tuning = True


@dataclass(frozen=True)
class Candidate:
    name: str
    run: Callable[..., Any]
    accepts: Callable[..., str | None] = lambda *args, **kwargs: None


class Choice:
    """An operator that runs the best of its candidates.

    `size_class(*args, **kwargs)` is a cheap key with a stable `repr`; calls with equal keys share a winner. The winner
    is still asked whether it `accepts` each call. `sample(*args, **kwargs)` may return `(args, kwargs)` of a cheaper
    problem of the same kind, on which the candidates are then checked and timed. If not `timed`, the first one that
    is right wins.

    A candidate that differs from the reference is still right if it agrees with `exact`, by default the reference on
    float64 arguments. Trials put torch's generators back if an implementation `may_draw` from them; that would also
    take back what other threads have drawn meanwhile.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        size_class: Callable[..., Hashable],
        sample: Callable[..., tuple[Sequence[Any], dict[str, Any]]] | None = None,
        timed: bool = True,
        exact: Callable[..., Any] | None = None,
        may_draw: bool = True,
    ) -> None:
        self.name, self.timed, self.may_draw = name, timed, may_draw
        self.exact = exact or (lambda *args, **kwargs: reference(*_in_float64(args), **kwargs))
        self.reference = Candidate("aten", reference)
        self.size_class = size_class
        self.sample = sample
        self.candidates: list[Candidate] = []
        self._rankings: dict[Hashable, list[Candidate]] = {}
        self._attempts: dict[Hashable, int] = {}

    def candidate(
        self, name: str, accepts: Callable[..., str | None] | None = None
    ) -> Callable[[_Function], _Function]:
        """Register an implementation. `accepts` takes the same arguments, and gives `None` or why it refuses them."""

        def register(run: _Function) -> _Function:
            self.candidates.append(Candidate(name, run, accepts) if accepts else Candidate(name, run))
            self._rankings.clear()
            self._attempts.clear()
            return run

        return register

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        winner = self.select(*args, **kwargs)
        try:
            result = winner.run(*args, **kwargs)
        except toolchain.Unavailable:  # it won in an earlier run, and cannot be built in this one
            if winner is self.reference:
                raise
            for ranking in self._rankings.values():
                ranking[:] = [candidate for candidate in ranking if candidate is not winner]
            return self(*args, **kwargs)
        for used in _recordings:
            used.append((self.name, winner.name))
        return result

    def select(self, *args: Any, **kwargs: Any) -> Candidate:
        threads, switches, may_time, _ = circumstances()
        key = self.size_class(*args, **kwargs), threads, switches, not (self.timed and may_time)
        ranking = self._rankings.get(key)
        if ranking is None:
            ranking = self._rank(key, args, kwargs)
        for candidate in ranking:
            if candidate.accepts(*args, **kwargs) is None:
                return candidate
        return self.reference

    def shortcut(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """What to call in place of this operator for arguments like these, as long as `circumstances()` stay."""
        return self if _recordings else self.select(*args, **kwargs).run

    def prepare(self) -> Callable[..., Any]:
        """This operator for one place in a program. A call like the last one goes straight to its kernel."""
        last: tuple[Any, Any] = None, None

        def run(*args: Any) -> Any:
            nonlocal last
            signature = [(x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x for x in args]
            signature.append(circumstances())
            known, kernel = last
            if signature == known:
                return kernel(*args)
            result = self(*args)
            if (kernel := self.shortcut(*args)) is not self.reference.run:  # which may only be standing in
                last = signature, kernel
            return result

        return run

    def _rank(self, key: tuple[Hashable, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Candidate]:
        """The right candidates, best first. Empty, and decided by a later call, if these arguments cannot tell."""
        willing = [candidate for candidate in self.candidates if candidate.accepts(*args, **kwargs) is None]
        attempts = self._attempts.get(key, 0) + bool(willing)
        if not willing or attempts & (attempts - 1):  # arguments that never tell must not pay for a trial each time
            self._attempts[key] = attempts
            return []
        by_name = {candidate.name: candidate for candidate in (*willing, self.reference)}
        gpus = sorted({tensor.device.index for tensor in _tensors((args, kwargs)) if tensor.is_cuda})
        steering = sorted(item for item in os.environ.items() if item[0].startswith(_LIBRARY_VARIABLES))
        hardware = toolchain.fingerprint(), [torch.cuda.get_device_name(gpu) for gpu in gpus], steering
        entry = f"{cache.key(self.name, key, list(by_name), hardware, torch.__version__, _package_digest())}.json"
        if stored := cache.read(entry):
            names = json.loads(stored)
        elif gpus and torch.cuda.is_current_stream_capturing():  # a trial waits for the GPU, and would be recorded
            return []
        else:
            try:
                names = self._try(willing, key, entry, args, kwargs, gpus)
            except _OUT_OF_MEMORY as error:
                _log.info("%s: the trial is put off: %r", self.name, error)
                names = []
        if not names:
            self._attempts[key] = attempts
            return []
        self._attempts.pop(key, None)
        ranking = self._rankings[key] = [by_name[name] for name in names]
        return ranking

    def _try(
        self, willing: list[Candidate], key: tuple[Hashable, ...], entry: str, args: Any, kwargs: Any, gpus: list[int]
    ) -> list[str]:
        """The names for `_rank`, by a trial whose verdict is stored as `entry`."""
        size_class, *_, untimed = key
        with torch.random.fork_rng(gpus, enabled=self.may_draw), torch.no_grad(), _unrecorded():
            if self.sample:
                args, kwargs = self.sample(*args, **kwargs)
            trial = _Trial(self.name, self.exact, args, kwargs, gpus)
            if not trial.expect(self.reference):
                return []
            right = [*filter(trial.passes, willing), self.reference]
            names = [candidate.name for candidate in (right if untimed else trial.fastest_first(right))]
        if not trial.had_errors:  # out of memory or a broken compiler may be gone in the next run
            cache.write(entry, json.dumps(names).encode())
        _log.debug("%s %s: %s", self.name, size_class, {name: trial.seconds[name] for name in names})
        return names


@contextlib.contextmanager
def recording() -> Iterator[list[tuple[str, str]]]:
    """Collect `(operator name, candidate name)` for each call made meanwhile, on any thread."""
    used: list[tuple[str, str]] = []
    try:
        _recordings.append(used)
        yield used
    finally:
        _recordings[:] = [other for other in _recordings if other is not used]


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    """A candidate on trial may call other operators."""
    lengths = [(used, len(used)) for used in _recordings]
    yield
    for used, length in lengths:
        del used[length:]


def set_tuning(enabled: bool) -> None:
    """Without tuning, every operator takes its first candidate that is right."""
    global _tuning
    _tuning = enabled


Circumstances = tuple[int, Hashable, bool, bool]  # threads, switches, whether trials may time, and a recording is on


class _Steady(threading.local):
    circumstances: Circumstances | None = None


_steady = _Steady()


def run_steadily(tuning: bool | None, program: Callable[..., None], *arguments: Any) -> None:
    """For a program that changes no switch. Its products do not each ask again, which is half of a small one.

    Unless it is None, `tuning` holds meanwhile in place of the process's.
    """
    outer = _steady.circumstances
    try:
        _steady.circumstances = circumstances() if tuning is None else _read_circumstances(tuning)
        program(*arguments)
    finally:
        _steady.circumstances = outer


def circumstances() -> Circumstances:
    """Whatever the choice of a kernel depends on besides its arguments."""
    return _steady.circumstances or _read_circumstances(_tuning)


def _read_circumstances(tuning: bool) -> Circumstances:
    may_time = tuning and not torch.are_deterministic_algorithms_enabled()
    return torch.get_num_threads(), _switches(), may_time, bool(_recordings)


def _switches() -> Hashable:
    """Torch's global switches that change what a reference computes, or how fast."""
    cpu = _CPU.enabled, _CPU_PRODUCTS.fp32_precision, _CPU_CONVOLUTIONS.fp32_precision, torch.is_autocast_enabled("cpu")
    if not torch.cuda.is_initialized():
        return cpu
    backends: Any = torch.backends
    products, cudnn = backends.cuda.matmul, backends.cudnn
    sums = products.allow_fp16_reduced_precision_reduction, products.allow_bf16_reduced_precision_reduction
    precisions = products.fp32_precision, products.allow_fp16_accumulation, cudnn.conv.fp32_precision
    return cpu, sums, precisions, cudnn.enabled, torch.is_autocast_enabled("cuda")


def bucket(size: int) -> int:
    """A size class that spans a factor of four."""
    return size.bit_length() // 2


def random_like(tensor: torch.Tensor, seed: int = 0) -> torch.Tensor:
    """For a `sample`. Real data may be all zeros, or cancel to rounding noise that no two kernels agree on."""
    flat = (result := _empty_like(tensor)).as_strided((tensor.numel(),), (1,))
    drawn = flat[:_PERIOD].uniform_(-1, 1, generator=torch.Generator(tensor.device).manual_seed(seed))
    whole, rest = divmod(len(flat), _PERIOD)  # drawing them all would take longer than the trial
    flat[: whole * _PERIOD].view(whole, _PERIOD)[1:] = drawn if whole else 0
    flat[whole * _PERIOD :] = drawn[:rest]
    return result


class _Trial:
    """Runs candidates on one set of arguments, and keeps the best time of each."""

    def __init__(
        self, operator: str, exact: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], gpus: list[int]
    ) -> None:
        self.operator, self.exact, self.args, self.kwargs, self.gpus = operator, exact, args, kwargs, gpus
        self.seconds: dict[str, float] = {}
        self.had_errors = False
        self._scale = functools.cache(_largest_finite)

    def expect(self, reference: Candidate) -> bool:
        """Take the reference's result as the truth. False if it is all zeros and NaNs, which broken code gives too."""
        self.expected = _tensors(self._run(reference))
        given = _tensors((self.args, self.kwargs))
        self.tolerance = max((_TOLERANCES.get(tensor.dtype, 0.0) for tensor in given + self.expected), default=0.0)
        return any(map(self._scale, self.expected))

    def passes(self, candidate: Candidate) -> bool:
        try:
            actual = _tensors(self._run(candidate))
        except Exception as error:
            self.had_errors = True
            _log.info("%s: candidate %s raised %r", self.operator, candidate.name, error)
            return False
        if self._agree(actual, self.expected) or self._agree(actual, self._second_opinion):
            return True
        _log.warning("%s: candidate %s disagrees with ATen and is not used", self.operator, candidate.name)
        return False

    def fastest_first(self, candidates: list[Candidate]) -> list[Candidate]:
        def score(candidate: Candidate) -> float:
            return self.seconds[candidate.name] * (1 if candidate is favourite else 1 / _CLEAR_WIN)

        deadline = time.perf_counter() + TIMING_SECONDS
        # A first run may include compiling, so each rival gets a second, unless it is the reference and far behind.
        *racing, reference = candidates
        favourite, best = candidates[0], min(self.seconds[candidate.name] for candidate in candidates)
        if self.seconds[reference.name] < max(_SETUP_SECONDS, best * _HOPELESS):
            racing.append(reference)
        for rounds in range(1, _MAX_ROUNDS + 1 if len(candidates) > 1 else 0):
            for candidate in racing:
                if candidate is not favourite:
                    self._run(candidate)
            if favourite in racing and min(candidates, key=score) is not favourite:  # else it could only lead by more
                self._run(favourite)
            leader = min(candidates, key=score)
            racing = [c for c in racing if score(c) < score(leader) * _HOPELESS]
            if leader is not favourite and rounds < _ROUNDS_FOR_AN_UPSET:  # a verdict lasts, and one hiccup is common
                racing = [favourite, *(c for c in racing if c is not favourite)]
                toolchain.finish_builds()
            elif len(racing) < 2 or time.perf_counter() > deadline:
                break
        return sorted(candidates, key=score)

    def _run(self, candidate: Candidate) -> Any:
        self._wait_for_gpus()
        before, start = scheduling.read(), time.perf_counter()
        result = candidate.run(*self.args, **self.kwargs)
        self._wait_for_gpus()
        seconds = time.perf_counter() - start
        seconds = seconds if self.gpus else scheduling.without_waits(seconds, before)  # a GPU works on meanwhile
        self.seconds[candidate.name] = min(seconds, self.seconds.get(candidate.name, math.inf))
        return result

    def _wait_for_gpus(self) -> None:
        for gpu in self.gpus:
            torch.cuda.current_stream(gpu).synchronize()

    @functools.cached_property
    def _second_opinion(self) -> list[torch.Tensor]:
        """TF32 moves the reference by more than float32's tolerance, and a bfloat16 product can make infinity NaN."""
        try:
            exact = _tensors(self.exact(*self.args, **self.kwargs))
            return [tensor.to(like.dtype) for tensor, like in zip(exact, self.expected, strict=True)]
        except _OUT_OF_MEMORY:  # which must not count against the candidate
            raise
        except Exception as error:
            _log.info("%s: no result in float64: %r", self.operator, error)
            return self.expected

    def _agree(self, actual: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
        return len(actual) == len(expected) and all(map(self._is_near, actual, expected))

    def _is_near(self, actual: torch.Tensor, expected: torch.Tensor) -> bool:
        if (actual.shape, actual.dtype, actual.device) != (expected.shape, expected.dtype, expected.device):
            return False
        if not expected.is_floating_point() or not expected.numel():
            return torch.equal(actual, expected)
        # Sums round relative to their terms, so the scale is the tensor's and not each element's.
        limit = self.tolerance * self._scale(expected)
        error = _largest(torch.sub(actual, expected, out=_empty_like(expected)))
        return error <= limit or torch.allclose(actual, expected, 0, limit, equal_nan=True)


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    """Memory that is new to the process costs more in page faults than a trial does with it."""
    like = torch.empty_like(tensor)
    return buffers.allocator(like.shape, like.dtype, like.stride())() if like.is_cpu else like


def _largest(tensor: torch.Tensor) -> float:
    return max(-float(tensor.amin()), float(tensor.amax()))  # `aminmax` would copy a channels-last image


def _largest_finite(tensor: torch.Tensor) -> float:
    if not tensor.numel() or not tensor.is_floating_point():
        return float(tensor.any())
    largest = _largest(tensor)
    return largest if math.isfinite(largest) else _largest(tensor.nan_to_num(0, 0, 0))


def _in_float64(nested: Any) -> Any:
    if isinstance(nested, tuple | list):
        return getattr(nested, "_make", type(nested))(map(_in_float64, nested))
    return nested.double() if isinstance(nested, torch.Tensor) and nested.is_floating_point() else nested


def _tensors(nested: Any) -> list[torch.Tensor]:
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, tuple | list):
        return [tensor for item in nested for tensor in _tensors(item)]
    return [nested] if isinstance(nested, torch.Tensor) else []


@functools.cache
def _package_digest() -> str:
    """A verdict holds only for the code that was tried."""
    files = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".cpp", ".h"))
    return cache.key(*(path.read_bytes() for path in files))
