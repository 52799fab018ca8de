"""A torch that lacks a private name, or on which a correction has no effect."""

import functools
import json
import os
import subprocess
import sys
import warnings

import pytest
import torch

import ortmodule
from ortmodule import ORTModule, explain
from ortmodule.private import names as private
from ortmodule.private.dynamo import proofs
from ortmodule.private.dynamo.corrections import CORRECTIONS
from ortmodule.session import health
from ortmodule_kernels import cache
from parity import assert_parity, randn, train_step
from small_models import Mlp, Program, three_steps


@pytest.fixture
def new_torch(monkeypatch, tmp_path):
    """Nothing is known of it, and what is found out is forgotten afterwards."""
    monkeypatch.setattr(cache, "_chosen_dir", tmp_path)
    for name in ("health", "warn_once"):
        fresh = functools.cache(getattr(health, name).__wrapped__)
        monkeypatch.setattr(health, name, fresh)
        monkeypatch.setattr(f"ortmodule.session.session.{name}", fresh)


def disable(monkeypatch, name):
    monkeypatch.setattr(CORRECTIONS[name], "patches", {})


def test_every_correction_works_on_this_torch():
    assert not health.health().failures and not private.MISSING


# These are needed by some of the supported versions only, or patch nothing of Dynamo's.
NOT_ALWAYS_NEEDED = {"integer_arithmetic", "inner_gradients", "lstm_states", "parameter_lists", "shared_generators"}


@pytest.mark.parametrize("name", sorted(CORRECTIONS.keys() - NOT_ALWAYS_NEEDED))
def test_a_proof_fails_without_its_correction(monkeypatch, name):
    disable(monkeypatch, name)
    assert health._disproof(list(CORRECTIONS), name)


@pytest.mark.sweep
def test_a_proof_that_passed_is_not_run_again(new_torch, monkeypatch):
    assert not health.health().failures
    monkeypatch.setattr(proofs, "closures", lambda captured: False)
    health.health.cache_clear()
    assert not health.health().failures
    monkeypatch.setattr(torch, "__version__", "9.0")
    health.health.cache_clear()
    assert list(health.health().failures) == ["closures"]


def test_a_bare_assertion_in_dynamo_is_named(monkeypatch):
    def follow_call(*_):
        raise AssertionError

    net = ORTModule(Program(lambda m, x: m.body(x).sin()))
    monkeypatch.setattr(torch._dynamo.variables.TensorVariable, "call_method", follow_call)
    with pytest.raises(
        Exception, match=r"with AssertionError in follow_call: `raise AssertionError` \(at .*other_torches"
    ):
        net(randn(4, 6))


class Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x.sin(), x.cos()

    @staticmethod
    def backward(ctx, first, second):
        return first if second is None else (first + second) / 2


@pytest.mark.may_fall_back
def test_a_correction_without_effect_costs_its_feature_alone(new_torch, monkeypatch):
    disable(monkeypatch, "custom_functions")
    with pytest.warns(ortmodule.FallbackWarning, match="autograd.Function is not captured") as caught:
        assert_parity(ORTModule, Program(lambda m, x: Fork.apply(m.body(x))[0]), three_steps(4, 6))
    assert sum(each.category is ortmodule.FallbackWarning for each in caught) == 1
    net = ORTModule(Mlp())
    with warnings.catch_warnings(action="error", category=ortmodule.FallbackWarning):
        train_step(net, randn(4, 6))
    assert explain(net).graphs


WITHOUT = """
import copy, json, pkgutil, sys, warnings
import torch, torch._dynamo
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve(name + "_gone" * (sys.argv[1] in name))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import ortmodule, ortmodule.optim, ortmodule.amp, ortmodule.__main__
    eager = torch.nn.Linear(4, 3)
    model = ortmodule.ORTModule(copy.deepcopy(eager))
    for x in torch.randn(3, 2, 4):
        eager(x).square().sum().backward()
        model(x).square().sum().backward()
torch.testing.assert_close(model.weight.grad, eager.weight.grad)
told = [str(each.message) for each in caught if "ortmodule" in str(each.message)]
doctor = [f"{label} {text}" for label, text in ortmodule.__main__._corrections()]
print(json.dumps([bool(ortmodule.explain(model).graphs), told, doctor]))
"""


@pytest.mark.parametrize(("lacking", "captures"), [("DebuggingVariable", True), ("torch.", False)])
def test_a_torch_that_lacks_private_names_trains_and_says_so_once(lacking, captures):
    environment = os.environ | {"ORTMODULE_FALLBACK_POLICY": ""}
    output = subprocess.check_output([sys.executable, "-c", WITHOUT, lacking], env=environment)
    captured, (told,), doctor = json.loads(output)
    assert captured == captures and lacking in told and any(line.startswith("failed") for line in doctor)
