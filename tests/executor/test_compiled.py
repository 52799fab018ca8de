"""A `Compiled` is a plain value: written and read again, it runs to the same bits."""

import functools
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graph_transformers.facts import Role, facts
from ortmodule import ORTModule
from ortmodule.compiler import pipeline
from ortmodule.executor.boundary import run_inside
from ortmodule.executor.steps import step_for
from ortmodule.graph import serialization
from ortmodule.operators.table import aten, gradient, kernel, translation
from parity import probe_loss, randn
from small_models import Program


@pytest.fixture
def calls(monkeypatch):
    """Each call of a graph: what was compiled, and copies of its arguments."""
    compiled, found = [], []
    compile_graph = pipeline.compile_graph

    def run(boundary, step, trains, arguments):
        (own,) = (each for each in compiled if each.boundary is boundary)
        found.append((own, copies_of(arguments)))
        return run_inside(boundary, step, trains, arguments)

    monkeypatch.setattr(
        pipeline, "compile_graph", lambda *given: compiled.append(compile_graph(*given)) or compiled[-1]
    )
    monkeypatch.setattr("ortmodule.session.session.run_inside", run)
    return found


def copies_of(arguments):
    return [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in arguments]


def run(compiled, arguments):
    """Nothing may be left to lower."""
    arguments = copies_of(arguments)
    torch.manual_seed(1)
    results = run_inside(compiled.boundary, step_for(compiled, lower=pytest.fail), True, arguments)
    probe_loss(results).backward()
    return results, arguments, [getattr(x, "grad", None) for x in arguments]


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, dy):
        return dy.clamp(-0.1, 0.1)


def awkward(m, x):
    """Views of a result, an ATen node with a string and a dtype, a custom gradient and a rate that float32 lacks."""
    y = F.layer_norm(F.dropout(m.features(x), 0.3), (8,), eps=0.1)
    z = Clipped.apply(y).div(0.7, rounding_mode=None).cumprod(1, dtype=torch.float64).lgamma()
    return y, y[1:].t(), z, x.div(2, rounding_mode="floor")


MODELS = {
    "awkward": lambda: (Program(awkward).double(), lambda rows: randn(rows, 6).double()),
    "convolutions": lambda: (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        lambda rows: randn(rows, 3, 8, 8),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_read_back_to_the_same_bits(calls, name):
    model, batch = MODELS[name]()
    net = ORTModule(model)
    for rows in (4, 5):
        probe_loss(net(batch(rows))).backward()
    for compiled, arguments in calls:
        again = serialization.loads(serialization.dumps(compiled))
        assert len(again.ranges) == len(compiled.ranges) > 1 and again.rewrites == compiled.rewrites
        assert Role.PARAMETER in {facts(value).role for value in again.graph.inputs}
        torch.testing.assert_close(run(again, arguments), run(compiled, arguments), rtol=0, atol=0, equal_nan=True)


def test_another_process_runs_it_with_no_model_and_no_dynamo(calls, tmp_path):
    net = ORTModule(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))
    probe_loss(net(randn(2, 9, 16))).backward()
    ((compiled, arguments),) = calls
    (tmp_path / "compiled").write_bytes(serialization.dumps(compiled))
    torch.save(arguments, tmp_path / "arguments")
    script = """if True:
        import sys, torch
        from ortmodule.executor.boundary import run_inside
        from ortmodule.executor.steps import step_for
        from ortmodule.graph.serialization import loads
        from parity import probe_loss
        torch._dynamo.convert_frame._compile = None
        compiled, arguments = loads(open("compiled", "rb").read()), torch.load("arguments")
        torch.manual_seed(1)
        results = run_inside(compiled.boundary, step_for(compiled, lower=sys.exit), True, arguments)
        probe_loss(results).backward()
        torch.save((results, arguments, [getattr(x, "grad", None) for x in arguments]), "found")
    """
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    expected = run(compiled, arguments)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "found"), expected, rtol=0, atol=0)


def test_a_second_definition_is_refused():
    for register in (translation(aten.hardtanh.default), kernel("Tanh"), gradient("Tanh")):
        with pytest.raises(ValueError, match="already"):
            register(functools.partial(print))


def test_the_backend_saves_what_the_wrapper_saves_under_autocast():
    def saved_bytes(net):
        storages = {}
        keep = lambda x: storages.setdefault(x.data_ptr(), x)  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), torch.autocast("cpu", torch.bfloat16):
            net(randn(4, 256))
        return sum(x.untyped_storage().nbytes() for x in storages.values())

    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU())))
    assert (
        0
        < saved_bytes(torch.compile(model, backend="ortmodule"))
        == saved_bytes(ORTModule(model))
        <= saved_bytes(model)
    )
