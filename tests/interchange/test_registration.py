"""Operators and kernels that users register."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

import ortmodule
from onnx_files import write
from ortmodule.interchange.definitions.table import DEFINITIONS
from parity import assert_parity, randn, train_step


def rounded_and_scaled(x, scale, *, step):
    return torch.from_numpy(np.round(x.detach().numpy() / step) * step), x * scale


def straight_through(dy, dz, x, scale, *, step):
    return dy + dz * scale, (dz * x).sum(0)


quantize = ortmodule.register_operator(
    "local::Quantize", rounded_and_scaled, straight_through, like=lambda x, scale, step: (x, x)
)


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(3, 3), nn.Parameter(torch.rand(3))

    def forward(self, x):
        return torch.mul(*quantize(self.linear(x), self.scale, step=0.25))


def test_an_operator_is_one_node_of_a_captured_model(wrap, tmp_path):
    wrappers = []
    assert_parity(
        lambda model: wrappers.append(wrap(model)) or wrappers[0],
        Quantized(),
        lambda net: (train_step(net, randn(rows, 3)) for rows in (4, 5)),
    )
    nodes = {(node.domain, node.op_type) for node in ortmodule.explain(wrappers[0]).graphs[0].graph.node}
    assert {("local", "Quantize"), ("local", "QuantizeGrad")} <= nodes
    with pytest.raises(NotImplementedError, match=r"no standard form for .*local_Quantize"):
        ortmodule.export(wrappers[0], torch.randn(2, 3), tmp_path / "model.onnx")


def test_a_file_uses_the_operators_own_gradient(tmp_path):
    text = "g (float[N, 3] x) => (float[N, 3] y) { y, z = local.Quantize <step = 0.5> (x, scale) }"
    model = ortmodule.from_onnx(write(tmp_path / "model.onnx", text, scale=torch.ones(3)))
    x = torch.randn(4, 3, requires_grad=True)
    y = model(x)
    y.sum().backward()
    assert torch.equal(y, (x * 2).round() / 2) and torch.equal(x.grad, torch.ones(4, 3))
    with pytest.raises(NotImplementedError, match=r"local::Quantize \(.*'stride'"):
        ortmodule.from_onnx(write(tmp_path / "model.onnx", text.replace("step", "stride"), scale=torch.ones(3)))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_may_name_what_only_a_type_checker_imports():
    def doubled(x: Unimported) -> Unimported:  # noqa: F821
        return x * 2

    double = ortmodule.register_operator("local::Double", doubled, lambda dy, x: dy * 2)
    assert double(torch.ones(2)).tolist() == [2, 2]


def test_a_quantized_operator_of_onnxruntime_can_be_replaced(monkeypatch, tmp_path):
    name = "com.microsoft::QLinearMul"
    monkeypatch.setitem(DEFINITIONS, name, DEFINITIONS[name])  # to be put back
    ortmodule.register_operator(name, lambda x: x * 2, lambda dy, x: dy * 2)
    path = write(tmp_path / "model.onnx", "g (float[2] x) => (float[2] y) { y = com.microsoft.QLinearMul(x) }")
    assert ortmodule.from_onnx(path)(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("name", ["Relu", "com.microsoft::Gelu", "ortmodule::Mine", "a::b c"])
def test_bad_and_taken_names(name):
    with pytest.raises(ValueError, match=name):
        ortmodule.register_operator(name, rounded_and_scaled, straight_through)


def test_a_kernel_runs_only_if_it_is_right_and_willing(wrap, monkeypatch, request):
    monkeypatch.setattr("ortmodule.operators.contests.CANDIDATES", {})
    torch.use_deterministic_algorithms(True)  # the first right candidate wins untimed
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    ortmodule.register_kernel("LeakyRelu", "wrong")(lambda x, *, alpha: x.relu())
    ortmodule.register_kernel("LeakyRelu", "unwilling", lambda x, *, alpha: "no")(lambda x, *, alpha: 1 / 0)
    ortmodule.register_kernel("LeakyRelu", "right")(lambda x, *, alpha: torch.maximum(x, x * alpha))
    model, x = wrap(nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.3), nn.Tanh())), torch.randn(5, 8)
    torch.testing.assert_close(model(x), model.module(x))
    assert ortmodule.explain(model).kernels["LeakyRelu", "right"] == 1
    with pytest.raises(ValueError, match="no operator is named 'Leaky'"):
        ortmodule.register_kernel("Leaky", "mine")
