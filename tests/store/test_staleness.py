"""Whatever changes between two runs, the second gives eager's result. A module that is imported afresh is a run."""

import contextlib
import importlib.util
import os
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from ortmodule import ORTModule, explain
from parity import assert_parity, randn, train_step

SOURCE = """
import dataclasses, enum, functools, math, os, types
import torch
import torch.nn.functional as F
from torch import nn

GAIN, TABLE = 2.0, {"shift": 1.0}
Mode = enum.Enum("Mode", {"A": 1, "B": 2, "C": 3})
settings = types.ModuleType("settings")


def helper(x, power=2):
    return x**power + 0.25


def scaling(factor):
    return lambda x: x * factor


@dataclasses.dataclass
class Result:
    y: torch.Tensor
    weights: tuple = (1, 2)

    def shifted(self, options={"by": 1}):
        return self.y * self.weights[1] + options["by"]

    @property
    def loss(self):
        return self.shifted().sum() * 1.5


class Base(nn.Module):
    slope = 0.5

    def bend(self, x):
        return F.relu(x) * self.slope

    @staticmethod
    def tail(x):
        return x.cos()


class Model(Base):
    def __init__(self):
        super().__init__()
        self.layer, self.scale, self.mode = nn.Linear(4, 4), scaling(3.0), Mode.A
        self.finish, self.word = functools.partial(torch.add, other=0.125), chr(67)

    def forward(self, x):
        y = self.scale(helper(self.bend(self.layer(x)))) * GAIN + TABLE["shift"] + math.sqrt(2)
        y = y.sin() if self.mode is Mode.A else y.tanh()
        y = y * (2 if os.environ.get("STALENESS_FLAG") else 1)
        y = y + len(os.getenv("STALENESS_WORD", ""))
        y = y * getattr(settings, "boost", 1) + Mode[self.word].value
        result = Result(self.finish(self.tail(y)))
        return result.loss, result
"""

# Each is a change to the text, or something that a run does around its steps.
EDITS = {
    "global": ("GAIN, TABLE = 2.0", "GAIN, TABLE = 2.5"),
    "table": ('"shift": 1.0', '"shift": 1.5'),
    "helper": ("+ 0.25", "- 0.25"),
    "default": ("power=2", "power=3"),
    "default of a field": ("(1, 2)", "(1, 4)"),
    "mutable default": ('"by": 1', '"by": 2'),
    "enum's value": ('"C": 3', '"C": 4'),
    "closure": ("scaling(3.0)", "scaling(3.5)"),
    "lambda": ("x * factor", "x / factor"),
    "property": ("* 1.5", "* 2.5"),
    "class attribute": ("slope = 0.5", "slope = 0.75"),
    "inherited method": ("F.relu(x)", "F.silu(x)"),
    "static method": ("x.cos()", "x.exp()"),
    "enum": ("scaling(3.0), Mode.A", "scaling(3.0), Mode.B"),
    "partial": ("other=0.125", "other=0.625"),
    "forward": ("y.sin() if", "y.sigmoid() if"),
    "no bias": ("nn.Linear(4, 4)", "nn.Linear(4, 4, bias=False)"),
    "override": ("    def forward", "    def bend(self, x):\n        return x.abs()\n\n    def forward"),
}
PATCHES = {
    "functional": lambda module: mock.patch.object(F, "relu", lambda x: x.abs()),
    "inside a functional": lambda module: mock.patch.object(torch, "relu", torch.abs),
    "torch's class": lambda module: mock.patch.object(nn.Linear, "forward", lambda m, x: x @ m.weight),
    "own class": lambda module: mock.patch.object(module.Base, "slope", 0.9),
    "own property": lambda module: mock.patch.object(module.Result, "loss", property(lambda r: r.y.mean())),
    "own global": lambda module: mock.patch.object(module, "helper", torch.erf),
    "math": lambda module: mock.patch.object(module.math, "sqrt", lambda x: 7.0),
    "environment": lambda module: mock.patch.dict(os.environ, STALENESS_FLAG="1"),
    "new name": lambda module: mock.patch.object(module.settings, "boost", 3, create=True),
    "global hook": lambda module: nn.modules.module.register_module_forward_hook(negate_linear),
    "getenv": lambda module: mock.patch.dict(os.environ, STALENESS_WORD="word"),
    "autocast": lambda module: torch.autocast("cpu", torch.bfloat16),
}


def negate_linear(module, x, y):
    return -y if isinstance(module, nn.Linear) else None


def run_with(folder, changes):
    """Says how the graph came about."""
    text = SOURCE
    for name in changes & EDITS.keys():
        assert EDITS[name][0] in SOURCE
        text = text.replace(*EDITS[name])
    (file := folder / "edited_model.py").write_text(text)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("edited_model", file))
    wrappers = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setitem(sys.modules, "edited_model", module)
        exec(compile(text, str(file), "exec"), vars(module))
        for name in changes & PATCHES.keys():
            stack.enter_context(PATCHES[name](module))
        tolerance = {"rtol": 0.1, "atol": 0.3} if "autocast" in changes else {}
        wrap = lambda model: wrappers.append(ORTModule(model)) or wrappers[0]  # noqa: E731
        assert_parity(wrap, module.Model(), lambda net: [train_step(net, randn(1, 4))], **tolerance)
    (compilation,) = explain(wrappers[0]).compilations
    return compilation.origin


def test_each_change_is_noticed_and_no_change_is_not(tmp_path):
    assert [run_with(tmp_path, set()) for _ in range(2)] == ["compiled", "loaded"]
    for name in [*EDITS, *PATCHES]:
        with mock.patch("ortmodule.store.frames.Shelf.add"):
            assert run_with(tmp_path, {name}) != "loaded", name
    assert run_with(tmp_path, set()) == "loaded"


@pytest.mark.sweep
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sets(st.sampled_from([*EDITS, *PATCHES]), max_size=3), min_size=1, max_size=3))
def test_any_history_of_runs(tmp_path, history):
    for changes in [*history, *history]:
        run_with(tmp_path, changes)


@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sets(st.sampled_from([*EDITS, *PATCHES]), max_size=2), st.sets(st.sampled_from([*EDITS]), max_size=2))
def test_two_versions_take_turns(tmp_path, first, second):
    for changes in (first, second, first):
        run_with(tmp_path, changes)
