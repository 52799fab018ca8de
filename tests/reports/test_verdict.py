"""Whether the wrapper worked is said plainly."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F

import ortmodule
from ortmodule import ORTFunction, ORTModule, explain, verify
from ortmodule.compiler import pipeline
from parity import assert_parity, randn
from small_models import Mlp, Program, three_steps


def warnings_of(loss_of, steps=5):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(steps):
            loss_of(randn(4, 6)).sum().backward()
    return [str(each.message) for each in caught if each.category is ortmodule.FallbackWarning]


def test_a_model_that_runs_in_graphs_is_told_so():
    net = ORTModule(Mlp())
    assert not warnings_of(net)
    report = explain(net)
    assert re.match(r"Mlp: 100% of the matrix work ran in 1 graph; compiling took \d", str(report))
    assert report.compile_seconds > 0 and not report.advice and not net.body.weight._post_accumulate_grad_hooks


def test_weights_used_outside_the_wrapper_are_counted_and_told_once():
    net = ORTModule(Mlp())
    (told,) = warnings_of(lambda x: net.head(F.linear(x, net.body.weight)))
    assert explain(net).share == pytest.approx(8 * 3 / (8 * 3 + 6 * 8))
    assert "33%" in told and "body.weight" in told and f"{__file__}:" in told and "ORTFunction" in told


def test_training_through_the_module_itself_is_told():
    net = ORTModule(Mlp())
    (told,) = warnings_of(net.module)
    assert "only 0%" in told and "model.module" in str(explain(net))


def test_a_model_inside_a_captured_function_is_not_taken_for_eager():
    net = ORTModule(Mlp())
    assert not warnings_of(ORTFunction(lambda x: net(x) * 2)) and "outer" in str(explain(net))


@torch.compiler.disable
def opted_out(m, x):
    return m.body.forward(x)


def test_work_between_graphs_is_counted_at_its_line():
    net = ORTModule(Program(lambda m, x: m.head(opted_out(m, x))))
    (told,) = warnings_of(net)
    assert explain(net).share == pytest.approx(1 / 3)
    assert f"{__file__}:{opted_out.__wrapped__.__code__.co_firstlineno + 2}" in told and "opts out" in told


BREAKS = {
    "branches on a tensor's value": lambda m, x: m.body(x) if x.sum() > 0 else m.body(-x),
    "reads a tensor's value": lambda m, x: m.body(x) * x.max().item(),
    "size depends on a tensor's values": lambda m, x: m.body(x[x[:, 0] > -9]),
    "a number is formatted|reads a tensor's value": lambda m, x: (m.body(x), f"{x.max().item():.3f}"),
    "print is called": lambda m, x: print(end="") or m.body(x),
    "cannot be traced is called: `.*getpid": lambda m, x: m.body(x) * bool(__import__("os").getpid()),
}


@pytest.mark.parametrize("words", BREAKS)
def test_a_graph_break_is_told_with_the_line_and_a_cure(words):
    net = ORTModule(Program(BREAKS[words]))
    net(randn(4, 6))
    told = explain(net).graph_breaks
    assert re.search(rf"({words}).* \(at {re.escape(__file__)}:{BREAKS[words].__code__.co_firstlineno}\); \w", told[0])
    assert not re.search("Variable|generic_jump|[Dd]ynamo", "".join(told))


def fail(*_, **__):
    raise KeyError("a fault of ours")


@pytest.mark.may_fall_back
@pytest.mark.parametrize(
    "stage", ["session.session.export", "compiler.pipeline.split_backward", "compiler.fusion.fuse.find_clusters"]
)
def test_a_failure_of_our_own_is_a_fallback(monkeypatch, stage):
    monkeypatch.setattr(f"ortmodule.{stage}", fail)
    with pytest.warns(ortmodule.FallbackWarning, match="a fault of ours"):
        assert_parity(ORTModule, Mlp(), three_steps(4, 6))


@pytest.mark.may_fall_back
def test_a_failure_of_our_own_in_backward_costs_only_speed(monkeypatch):
    monkeypatch.setattr(
        pipeline, "RANGE", [*pipeline.RANGE, lambda graph, _: None if graph.name == "forward" else fail()]
    )
    net, x = ORTModule(Mlp(), cache_graphs=False), randn(4, 6)
    y = net(x).square().sum()
    assert not explain(net).fallbacks
    with pytest.warns(ortmodule.FallbackWarning, match="a fault of ours"):
        found = torch.autograd.grad(y, net.body.weight)
    torch.testing.assert_close(found, torch.autograd.grad(net.module(x).square().sum(), net.body.weight))


@pytest.mark.may_fall_back
@pytest.mark.filterwarnings("ignore::ortmodule.FallbackWarning")
def test_verify_fails_when_nothing_was_captured(monkeypatch):
    monkeypatch.setattr("ortmodule.session.session.export", fail)
    result = verify(ORTModule(Mlp()), randn(4, 6))
    assert not result and result.name == "capture" and "a fault of ours" in str(result)


def test_verify_takes_a_method_and_times_both_sides(monkeypatch):
    net, ticks = ORTModule(Mlp()), iter(range(1000))
    result = verify(net.features, randn(4, 6))
    monkeypatch.setattr("ortmodule.verification.now", lambda: next(ticks))
    assert result and result.time(steps=2) == (2, 2) and "1.00 times" in str(result.time(steps=1))
