import collections
import math
import types

import pytest
import torch

from kernel_trials import SWITCHES, switched
from ortmodule_kernels import choice, toolchain
from ortmodule_kernels.choice import Choice

pytestmark = pytest.mark.usefixtures("own_cache")


class Bench:
    """Operators that double their argument, on a clock that only they advance."""

    def __init__(self):
        self.now = self.waited = 0.0
        self.runs = collections.Counter()

    def costing(self, name, seconds, function=lambda x: x * 2):
        def run(x):
            self.now += seconds
            self.runs[name] += 1
            return function(x)

        return run

    def operator(self, reference=1e-3, sample=None, **candidates):
        operator = Choice("double", self.costing("aten", reference), lambda x: x.dtype, sample)
        for name, cost in candidates.items():
            operator.candidate(name)(self.costing(name, *cost) if isinstance(cost, tuple) else self.costing(name, cost))
        return operator


@pytest.fixture
def bench(monkeypatch):
    bench = Bench()
    monkeypatch.setattr(choice, "time", types.SimpleNamespace(perf_counter=lambda: bench.now))
    monkeypatch.setattr(choice.scheduling, "read", lambda: choice.scheduling.Reading(0.0, bench.waited))
    return bench


X = torch.arange(1.0, 9.0)


def raising(error):
    def run(x):
        raise error

    return run


@pytest.mark.parametrize(
    ("costs", "winner"),
    [({"a": 8e-4, "b": 5e-4}, "b"), ({"a": 5e-4, "b": 4.9e-4}, "a"), ({"a": 2e-3}, "aten")],
)
def test_the_fastest_wins_and_a_tie_goes_to_the_first(bench, costs, winner):
    with choice.recording() as used:
        assert torch.equal(bench.operator(**costs)(X), X * 2)
    assert used == [("double", winner)]


def test_a_hiccup_does_not_cost_the_first_candidate_its_place(bench):
    delays = [1.0, 1.0]
    operator = bench.operator(a=(1e-4, lambda x: bench.costing("hiccup", delays.pop() if delays else 0)(x)), b=5e-4)
    assert operator.select(X).name == "a"


def test_waiting_for_a_core_does_not_count(bench):
    def stopped(x):
        bench.now, bench.waited = bench.now + 3e-3, bench.waited + 3e-3
        return x * 2

    assert bench.operator(a=(1e-4, stopped), b=5e-4).select(X).name == "a"


def test_only_an_upset_waits_for_the_compiler_that_may_have_caused_it(bench, monkeypatch):
    compiling = [True]
    monkeypatch.setattr(toolchain, "finish_builds", compiling.clear)
    assert bench.operator(a=1e-4).select(X).name == "a" and compiling
    operator = bench.operator(b=(1e-4, lambda x: bench.costing("disturbed", len(compiling))(x)))
    assert operator.select(X).name == "b"


@pytest.mark.parametrize(
    "broken",
    [
        lambda x: x * 2.01,
        lambda x: (x * 2).index_fill(0, torch.tensor(3), math.nan),
        lambda x: (x * 2).double(),
        lambda x: (x * 2)[None],
        lambda x: (x * 2, x),
        lambda x: None,
        raising(ValueError()),
    ],
)
def test_a_wrong_candidate_is_never_chosen(bench, broken):
    assert bench.operator(broken=(1e-9, broken), right=5e-4).select(X).name == "right"


@pytest.mark.parametrize("fill", [0.0, math.nan])
def test_zeros_and_nans_decide_nothing(bench, fill):
    operator = bench.operator(lazy=(1e-9, torch.clone), right=5e-4)
    assert operator.select(torch.full((8,), fill)).name == "aten"
    assert operator.select(X).name == "right"


def test_arguments_that_never_tell_are_tried_ever_more_rarely(bench):
    operator = bench.operator(right=5e-4)
    for _ in range(100):
        operator.select(torch.zeros(8))
    assert bench.runs == {"aten": 7}


def test_some_infinities_do_not_hide_an_error(bench):
    operator = bench.operator(wrong=(1e-9, lambda x: x * 3), right=5e-4)
    assert operator.select(torch.tensor([1.0, -math.inf, math.nan])).name == "right"


def test_the_winner_is_remembered_until_torch_or_the_machine_changes(bench, monkeypatch):
    assert bench.operator(a=8e-4, b=1e-4).select(X).name == "b"
    bench.runs.clear()
    assert bench.operator(a=1e-4, b=8e-4).select(X).name == "b" and not bench.runs
    monkeypatch.setattr(torch, "__version__", "next")
    assert bench.operator(a=1e-4, b=8e-4).select(X).name == "a"
    monkeypatch.setattr(toolchain, "cpu_description", lambda: "another")
    assert bench.operator(a=8e-4, b=1e-4).select(X).name == "b"


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_verdict_holds_only_under_the_switches_that_it_was_made_with(bench, switch):
    operator = bench.operator(a=8e-4, b=1e-4)
    with SWITCHES[switch]():
        assert operator.select(X).name == "b"
    assert bench.operator(a=1e-4, b=8e-4).select(X).name == "a"  # not the verdict on disk
    assert operator.select(X).name == "a"  # nor the one in memory


def test_a_stored_verdict_holds_only_for_the_libraries_variables(bench, monkeypatch):
    assert bench.operator(a=8e-4, b=1e-4).select(X).name == "b"
    monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "BF16")
    assert bench.operator(a=1e-4, b=8e-4).select(X).name == "a"


@pytest.mark.parametrize("flaw", [lambda y: y.nan_to_num(posinf=math.nan), lambda y: y * 1.1])
def test_a_flaw_in_the_reference_rejects_no_right_candidate(flaw):
    operator = Choice("flawed", lambda x: x * 2 if x.dtype == torch.float64 else flaw(x * 2), len, timed=False)
    operator.candidate("wrong")(lambda x: x * 3)
    operator.candidate("right")(lambda x: x * 2)
    assert operator.select(torch.tensor([1.0, math.inf], dtype=torch.bfloat16)).name == "right"


def test_interrupted_trials_do_not_put_off_the_next(bench):
    interrupts = [KeyboardInterrupt] * 2
    operator = bench.operator(a=(1e-4, lambda x: raising(interrupts.pop())(x) if interrupts else x * 2))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            operator(X)
    assert operator.select(X).name == "a"


def test_an_error_is_not_remembered(bench):
    assert bench.operator(a=(1e-4, raising(MemoryError()))).select(X).name == "aten"
    assert bench.operator(a=1e-4).select(X).name == "a"


def test_a_remembered_winner_that_no_longer_builds_steps_aside(bench):
    bench.operator(a=1e-4, b=5e-4).select(X)
    with choice.recording() as used:
        assert torch.equal(bench.operator(a=(1e-4, raising(toolchain.Unavailable())), b=5e-4)(X), X * 2)
    assert used == [("double", "b")]


def test_a_winner_runs_only_what_it_accepts(bench):
    operator = bench.operator()
    operator.candidate("flat", lambda x: None if x.dim() == 1 else "not flat")(bench.costing("flat", 1e-4))
    assert [operator.select(x).name for x in (X[None], X, X[None])] == ["aten", "flat", "aten"]


def test_deterministic_mode_takes_the_first_right_candidate_untimed(bench):
    operator = bench.operator(wrong=(1e-9, torch.clone), slow=1.0, fast=1e-4)
    assert operator.select(X).name == "fast"
    torch.use_deterministic_algorithms(True)
    try:
        assert operator.select(X).name == "slow"
    finally:
        torch.use_deterministic_algorithms(False)


def test_timing_is_bounded_and_uses_the_sample(bench):
    seen = []
    operator = bench.operator(1.0, lambda x: ((x[:2],), {}), a=(0.3, lambda x: seen.append(len(x)) or x * 2), b=0.4)
    operator.select(X)
    assert bench.runs == {"aten": 1, "a": 1, "b": 2} and seen == [2]


def test_timing_leaves_the_random_numbers_alone(bench):
    state = torch.get_rng_state()
    assert bench.operator(a=(1e-4, lambda x: x * 2 + 0 * torch.rand(1))).select(X).name == "a"
    assert torch.equal(torch.get_rng_state(), state)


def test_a_trial_that_draws_nothing_takes_back_no_other_threads_numbers():
    drawn = []
    operator = Choice("quiet", lambda x: x * 2, len, timed=False, may_draw=False)
    operator.candidate("a")(lambda x: drawn.append(torch.rand(1)) or x * 2)  # as another thread would meanwhile
    operator.select(X)
    assert drawn and torch.rand(1) not in drawn


def test_an_error_of_the_reference_reaches_the_caller(bench):
    operator = Choice("failing", raising(IndexError("as in eager")), lambda x: ())
    operator.candidate("a")(torch.clone)
    with pytest.raises(IndexError, match="as in eager"):
        operator(X)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["reference", "second opinion"])
def test_a_trial_that_runs_out_of_memory_is_put_off(dtype):
    def reference(x):
        if x.dtype == dtype and is_short:
            raise torch.OutOfMemoryError
        return x * (2 if x.dtype == torch.float64 else 2.001)  # as with TF32

    operator = Choice("double", reference, len, timed=False)
    operator.candidate("right")(lambda x: x * 2)
    is_short = True
    assert operator.select(X).name == "aten"
    is_short = False
    assert operator.select(X).name == "right"


def test_no_trial_starts_while_a_cuda_graph_is_recorded(bench, monkeypatch):
    on_gpu, tensors = types.SimpleNamespace(is_cuda=True, device=torch.device("cuda:0")), choice._tensors
    monkeypatch.setattr(choice, "_tensors", lambda _: [on_gpu])
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    operator = bench.operator(a=1e-4)
    assert operator.select(X).name == "aten" and not bench.runs
    monkeypatch.setattr(choice, "_tensors", tensors)
    assert operator.select(X).name == "a"


def test_a_verdict_holds_only_for_the_precision_of_cudas_products(bench, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert bench.operator(a=8e-4, b=1e-4).select(X).name == "b"
    with switched(torch.backends.cuda.matmul, "fp32_precision", "tf32"):
        assert bench.operator(a=1e-4, b=8e-4).select(X).name == "a"
