"""Ranges of a plan, and the state that one call carries through them."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch
from torch import Tensor, nn

import ortmodule
from graph_transformers.facts import facts
from ortmodule import ORTModule, explain
from ortmodule.executor.plan import PartialGraphExecutionState, Plan
from ortmodule.graph.builder import Builder, new_graph
from ortmodule.graph.values import FLOAT, Type, new_value
from ortmodule.operators.table import OPERATORS, Operator, kernel
from parity import train_step
from small_models import Mlp, Program


@pytest.fixture
def traced(monkeypatch):
    """x → a → b → y and a → side. Each node logs its name and which earlier results are still alive."""
    log, made = [], {}
    monkeypatch.setitem(OPERATORS, "ortmodule::Probe", Operator())

    @kernel("ortmodule::Probe")
    def probe(x: Tensor, *, name: str) -> Tensor:
        log.append((name, [other for other, reference in made.items() if reference() is not None]))
        made[name] = weakref.ref(result := x + 1)
        return result

    g = Builder(new_graph("probes"))
    values = {"x": new_value(Type(FLOAT, (2,), "cpu"), "x")}
    g.graph.inputs.append(values["x"])
    for name, source in {"a": "x", "side": "a", "b": "a", "y": "b"}.items():
        values[name] = g.op("ortmodule::Probe", values[source], name=name)
        values[name].name = name
    g.graph.outputs.append(values["y"])
    return Plan(g.graph), log


def test_run_a_range_keep_the_live_values_and_resume(traced):
    plan, log = traced
    first, second = PartialGraphExecutionState(plan), PartialGraphExecutionState(plan)
    first.feed({"x": torch.zeros(2)})
    second.feed({"x": torch.ones(2)})
    first.run_to(["b"]), second.run_to(["a"])
    assert (first.position, set(first.values), second.position, set(second.values)) == (3, {"b"}, 1, {"a"})
    assert first.run_to(["y"])[0].tolist() == [3, 3] and second.run_to(["y"])[0].tolist() == [4, 4]
    assert [name for name, _ in log] == ["a", "b", "a", "y", "b", "y"]


def test_only_needed_nodes_run_and_values_die_after_their_last_use(traced):
    plan, log = traced
    plan.evaluate([torch.zeros(2)])
    assert log == [("a", []), ("b", ["a"]), ("y", ["b"])]


def test_feeds_and_fetches_are_moved_and_checked(traced):
    plan, _ = traced
    state = PartialGraphExecutionState(plan)
    with pytest.raises(KeyError, match="'x' is needed"):
        state.run_to(["y"])
    facts(plan.values["b"]).device = "meta"
    state.feed({"b": torch.zeros(2)})
    assert state.values["b"].is_meta
    state = PartialGraphExecutionState(plan, {"x": torch.zeros(2)})
    assert state.run_to(["a"], device="meta")[0].is_meta


def test_dropped_result_frees_what_forward_saved():
    saved = []
    net = ORTModule(Mlp())
    gc.disable()
    try:
        for _ in range(2):  # the first call's tensors may also be held by the compilation
            saved.clear()
            with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(weakref.ref(x)) or x, lambda x: x):
                result = net(torch.randn(4, 6))
        activations = [reference for reference in saved if reference().shape == (4, 8)]
        del result
        assert activations and all(reference() is None for reference in activations)
    finally:
        gc.enable()


@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize("error", [ortmodule.Terminated, KeyboardInterrupt])
def test_interrupted_run_leaves_the_wrapper_usable(during, error):
    class Interrupting(list):
        def __bool__(self):
            if self.armed:
                self.armed = False
                raise KeyboardInterrupt
            return len(self) > 0

    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    net, x = ORTModule(model), torch.randn(4, 6)
    stop = net._ortmodule_session.stop = Interrupting()
    stop.armed = False
    loss = net(x).sum()
    with pytest.raises(error):
        ortmodule.terminate(net) if error is ortmodule.Terminated else setattr(stop, "armed", True)
        net(x) if during == "forward" else loss.backward()
    assert model[1].num_batches_tracked == 1 and torch.is_grad_enabled()
    found, expected = (torch.autograd.grad(own(x).square().sum(), model[0].weight) for own in (net, model))
    torch.testing.assert_close(found, expected)


def test_large_model_hands_over_gradients_while_backward_goes_on():
    net = ORTModule(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3))))
    first_is_missing = []
    net[2].weight.register_post_accumulate_grad_hook(lambda _: first_is_missing.append(len(explain(net).programs)))
    net(torch.randn(2, 1024)).sum().backward()
    assert first_is_missing[0] < len(explain(net).programs)  # a stage is compiled when it first runs


def test_nothing_piles_up_over_many_steps():
    net, x = ORTModule(Program(lambda m, x: m.head(m.features(x)).lgamma())), torch.randn(4, 6)

    def objects_after(steps):
        for _ in range(steps):
            train_step(net, x)
        gc.collect()
        return len(gc.get_objects())

    assert -objects_after(10) + objects_after(1000) < 100


@pytest.mark.sweep
def test_programs_do_not_depend_on_the_hash_seed():
    script = """if True:
        import torch, ortmodule
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16)
        net = ortmodule.ORTModule(layer)
        for length in (4, 5):
            net(torch.randn(length, 2, 8)).sum().backward()
        report = ortmodule.explain(net)
        print(report.programs, [model.SerializeToString() for model in report.graphs])
    """
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env={**environment, "PYTHONHASHSEED": seed})
        for seed in ("1", "2")
    )
    assert first == second and b"backward" in first
