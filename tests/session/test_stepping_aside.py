"""Where eager is faster, the wrapper steps aside, says so once, and changes no result and no random number."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ortmodule import FallbackWarning, ORTModule, explain
from ortmodule.session import session
from ortmodule.session.aside import contest, referee
from parity import assert_parity, randn, train_step

pytestmark = pytest.mark.may_fall_back

STEPS = referee.CALLS_BEFORE_CONTEST + contest.ROUNDS + 3


class Clock:
    """Each reading takes one tick, and each call of a plan takes `plan_ticks` more."""

    def __init__(self):
        self.now, self.plan_ticks = 1.0, 0

    def __call__(self):
        self.now += 1e-4
        return self.now


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock, run = Clock(), session.run_inside

    def slow_run(*arguments):
        clock.now += 1e-4 * clock.plan_ticks
        return run(*arguments)

    monkeypatch.setattr(contest, "clock", clock)
    monkeypatch.setattr(session, "run_inside", slow_run)
    return clock


def mlp(*extra):
    return nn.Sequential(nn.Linear(4, 8), *extra, nn.Tanh(), nn.Linear(8, 2))


def is_ours(y):
    return type(y.grad_fn).__name__ == "BackwardBackward"


def penalty_step(net):
    x = randn(5, 4).requires_grad_()
    y = net(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    slope.square().sum().backward()
    return y


def stepping_aside(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(warning.message) for warning in caught if warning.category is FallbackWarning]


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.gru = nn.Linear(4, 8), nn.Dropout(0.3), nn.GRU(8, 3, 2, dropout=0.5)

    def forward(self, x):
        h = self.drop(self.first(x).t()).t()
        h = functional.dropout(h + torch.randn_like(h), 0.1, inplace=True)
        h = functional.dropout(h, 0.2, training=False) * self.drop(h.sum())
        return self.drop(self.gru(h)[0].double())


def test_a_slower_graph_steps_aside_once_and_leaves_no_trace(clock):
    clock.plan_ticks, routes, hooked = 1, [], []

    def run(net):
        net[0].weight.register_hook(lambda _: hooked.append(net))
        for _ in range(STEPS):
            y = train_step(net, randn(5, 4))
            routes.append(is_ours(y))
            yield y

    (message,) = stepping_aside(lambda: assert_parity(ORTModule, mlp(nn.BatchNorm1d(8)), run))
    assert "is faster" in message
    assert routes[STEPS:] == [True] * (STEPS - 3) + [False] * 3
    assert len(hooked) == 2 * STEPS


def test_explain_names_the_users_line(clock):
    clock.plan_ticks, net = 1, ORTModule(Noisy())
    (message,) = stepping_aside(lambda: [train_step(net, randn(rows, 4)) for rows in [5] * STEPS + [6] * STEPS])
    (line,) = explain(net).fallbacks
    assert __file__ in line and line in message


@pytest.mark.parametrize(
    "why", ["as fast", "fallback off", "deterministic", "no tuning", "long", "large", "negligible"]
)
def test_timing_decides_nothing(why, clock, monkeypatch, request):
    clock.plan_ticks = {"as fast": 0, "long": 10_000}.get(why, 1)
    if why == "fallback off":
        monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", "FALLBACK_DISABLE")
    if why == "deterministic":
        torch.use_deterministic_algorithms(True)
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    if why == "no tuning":
        monkeypatch.setattr("ortmodule_kernels.choice._tuning", True)
        monkeypatch.setenv("ORTMODULE_ENABLE_TUNING", "0")
    if why == "large":
        monkeypatch.setattr(referee, "MOST_BYTES", 100)
    net = ORTModule(mlp())
    for _ in range(STEPS):
        clock.now += why == "negligible"
        assert is_ours(train_step(net, randn(5, 4)))
    assert not explain(net).fallbacks


@pytest.mark.filterwarnings("ignore::ortmodule.FallbackWarning")
def test_the_same_seed_gives_the_same_run_whoever_wins(clock):
    model, x, runs = Noisy(), randn(5, 4), []
    for clock.plan_ticks in (0, 1):
        net = ORTModule(copy.deepcopy(model))
        torch.manual_seed(1)
        outputs = [train_step(net, x) for _ in range(STEPS)]
        assert is_ours(outputs[-1]) == (clock.plan_ticks == 0)
        runs.append([outputs, list(net.parameters()), torch.get_rng_state()])
    torch.testing.assert_close(*runs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5) * 2,
        lambda x: torch.dropout(x, 0.5, True),
        lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    ],
)
def test_a_graph_without_an_eager_twin_stays(function, clock):
    class Model(nn.Linear):
        def forward(self, x):
            return function(super().forward(x))

    clock.plan_ticks, net = 1, ORTModule(Model(4, 8))
    assert all(is_ours(train_step(net, randn(5, 4))) for _ in range(STEPS))


@pytest.mark.filterwarnings("ignore::ortmodule.FallbackWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_decision_between_the_two_runs_of_a_checkpoint(reentrant, clock):
    model, x, runs = mlp(nn.Dropout(0.5)), randn(5, 4).requires_grad_(), []
    for clock.plan_ticks in (0, 1):
        net = ORTModule(copy.deepcopy(model))
        torch.manual_seed(1)
        ys = [checkpoint(net, x, use_reentrant=reentrant) for _ in range(2)]
        last = [net(x) for _ in range(STEPS)][-1]
        assert is_ours(last) == (clock.plan_ticks == 0)
        (sum(ys) + checkpoint(net, x, use_reentrant=reentrant)).square().sum().backward()
        runs.append([p.grad for p in net.parameters()])
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore::ortmodule.FallbackWarning")
@pytest.mark.parametrize("static_graph", [False, True])
def test_under_ddp(static_graph, clock, tmp_path, request):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    clock.plan_ticks = 1

    def run(net):
        ddp = nn.parallel.DistributedDataParallel(net, static_graph=static_graph)
        for _ in range(STEPS):
            yield train_step(ddp, randn(5, 4))
        assert not isinstance(net, ORTModule) or explain(net).fallbacks

    assert_parity(ORTModule, mlp(), run)


def test_second_derivatives_step_aside_by_count():
    routes = []

    def run(net):
        for _ in range(6):
            y = penalty_step(net)
            routes.append(is_ours(y))
            yield y

    (message,) = stepping_aside(lambda: assert_parity(ORTModule, mlp(), run))
    assert "create_graph" in message and __file__ in message
    assert routes[6:] == [True] * 3 + [False] * 3


def test_second_derivatives_stay_with_fallback_off(monkeypatch):
    monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", "FALLBACK_DISABLE")
    net = ORTModule(mlp())
    assert all(is_ours(penalty_step(net)) for _ in range(STEPS))


def test_a_rare_second_derivative_changes_nothing():
    net = ORTModule(mlp())
    for _ in range(5):
        assert is_ours(penalty_step(net))
        assert all(is_ours(train_step(net, randn(5, 4).requires_grad_())) for _ in range(3))


@pytest.mark.filterwarnings("ignore::ortmodule.FallbackWarning")
def test_the_plan_comes_back_when_second_derivatives_end(monkeypatch):
    monkeypatch.setattr(referee, "FIRST_REST", 2)
    net = ORTModule(mlp())
    for _ in range(3):
        penalty_step(net)
    assert [is_ours(train_step(net, randn(5, 4).requires_grad_())) for _ in range(4)] == [False, False, True, True]
