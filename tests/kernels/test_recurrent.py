"""Recurrent layers give torch's results, gradients and dropout masks."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from kernel_trials import AVX2, built_for, threads, x86_only
from onnx_files import run_in_onnxruntime, write
from ortmodule import explain, from_onnx
from ortmodule.interchange.definitions import recurrent as onnx_layers
from ortmodule_kernels import choice, recurrent
from ortmodule_kernels.recurrent import Problem, layer
from parity import assert_parity, probe_loss, randn, train_step


@pytest.fixture(autouse=True)
def kernels():
    """Those that ran. Untimed, ours are chosen whenever they are right."""
    torch.use_deterministic_algorithms(True)
    with choice.recording() as used:
        yield used
    torch.use_deterministic_algorithms(False)


def problem_of(cell, running, width, layers=1, bidirectional=True, has_biases=True):
    def with_gaps(*shape):
        return torch.randn(*shape, 2)[..., 0]

    states = [with_gaps(layers * (1 + bidirectional), running[0], width) for _ in range(1 + (cell == "lstm"))]
    options = has_biases, layers, 0.0, True, bidirectional
    problem = Problem(cell, with_gaps(sum(running), 5), torch.tensor(running), states, [], *options)
    return problem._replace(parameters=[with_gaps(*shape) / width**0.5 for shape in problem.parameter_shapes(5, width)])


def outcome(function, problem, dtype):
    leaves = [x.to(dtype).detach().requires_grad_() for x in (problem.x, *problem.states, *problem.parameters)]
    count = 1 + len(problem.states)
    results = function(problem._replace(x=leaves[0], states=leaves[1:count], parameters=leaves[count:]))
    assert {y.dtype for y in results} == {dtype}
    return [x.detach().double() for x in (*results, *torch.autograd.grad(probe_loss(results), leaves))]


def assert_like_torch(problem, dtype=torch.float32, tolerance=2e-5):
    found, expected = outcome(recurrent.in_cpp, problem, dtype), outcome(recurrent.in_torch, problem, torch.float64)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh", pytest.param("rnn_relu", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    ("running", "width", "options"),
    [
        ([1], 1, {}),
        ([19, 19, 10, 3, 1, 1], 67, {"layers": 2}),
        ([7, 6, 5, 4, 2], 32, {"bidirectional": False, "has_biases": False}),
    ],
)
def test_odd_sizes_and_strides(cell, running, width, options):
    assert_like_torch(problem_of(cell, running, width, **options))


@pytest.mark.parametrize(("running", "width"), [([2, 2, 1], 301), ([45, 30, 4], 40), ([20, 9, 9], 210)])
@pytest.mark.parametrize("team", [2, 3, 11])
def test_threads_share_directions_sequences_and_units(running, width, team):
    with threads(team):
        assert_like_torch(problem_of("lstm", running, width))


@pytest.mark.sweep
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits(cell, dtype):
    assert_like_torch(problem_of(cell, [9, 9, 4], 51), dtype, tolerance=0.03)


@pytest.mark.sweep
@x86_only
def test_avx2():
    with built_for(AVX2, layer._kernel):
        assert_like_torch(problem_of("lstm", [11, 9, 4], 51))


@pytest.mark.parametrize("running", [[3, 4], [4, 4], [4, 2]])
def test_batch_sizes_that_do_not_fit_never_reach_the_kernel(running):
    assert recurrent._refusal(problem_of("gru", [4, 3], 2)._replace(running=torch.tensor(running)))


def test_an_empty_batch_is_left_to_torch():
    model, x, h = nn.GRU(4, 3), torch.randn(5, 0, 4), torch.randn(1, 0, 3)
    found = recurrent.run("gru", x, h, [*model.parameters()], True, 1, 0.0, True, False, False)
    torch.testing.assert_close(found, model(x, h))


@pytest.mark.parametrize(
    "model",
    [
        nn.RNN(4, 3, bias=False, batch_first=True),
        nn.GRU(4, 3, 3, bidirectional=True, dropout=0.4, batch_first=True),
        nn.LSTM(4, 3, 2, dropout=0.4),
    ],
    ids=lambda model: model.mode,
)
def test_in_a_graph(wrap, kernels, model):
    def run(net):
        for steps, rows in [(5, 2), (4, 3)]:
            x = randn(*((rows, steps) if model.batch_first else (steps, rows)), 4).requires_grad_()
            start = randn(model.num_layers * (1 + model.bidirectional), rows, 3).requires_grad_()
            states = (start, start * 2) if model.mode == "LSTM" else start
            yield train_step(net, x, states), x.grad, start.grad
        y, last = net(x, (start, start * 2) if model.mode == "LSTM" else start)
        if model.mode == "GRU":  # the one whose backward does not read it in eager
            y.mul_(2)
        probe_loss(last).backward(retain_graph=True)
        probe_loss(y).backward()
        yield x.grad, start.grad

    assert_parity(wrap, model, run)
    assert ("recurrent", "cpp") in kernels


class Packs(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x, lengths):
        states, last = self.layers(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(states)[0], last


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its Dynamo cannot trace pad_packed_sequence")
def test_packed_sequences_run_between_graphs(wrap, kernels):
    def run(net):
        for lengths in ([6, 4, 2], [1, 3, 5], [6, 6, 6]):
            yield train_step(net, randn(6, 3, 4), torch.tensor(lengths))
        yield with_second_derivative(net, randn(6, 3, 4), torch.tensor(lengths))

    assert_parity(wrap, Packs(nn.LSTM(4, 5, 2, bidirectional=True, dropout=0.3)), run)
    assert kernels.count(("recurrent", "cpp")) == 4


@pytest.mark.sweep
@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="eager's LSTM needs it")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("before", [nn.LayerNorm(4), nn.Linear(4, 4)], ids=["float32", "bfloat16"])
def test_under_autocast(wrap, kernels, kind, before):
    def run(net):
        with torch.autocast("cpu"):
            results = net(randn(5, 2, 4))
        probe_loss(results).backward()
        yield results

    net = assert_parity(wrap, nn.Sequential(copy.deepcopy(before), kind(4, 3)), run, rtol=0.03, atol=0.03)
    assert ("recurrent", "cpp") in kernels and not explain(net).graph_breaks


@pytest.mark.parametrize(
    ("operator", "gates", "lengths", "is_ours"),
    [
        ('LSTM<direction="bidirectional"', 4, "lengths", True),
        ('GRU<direction="bidirectional", linear_before_reset=1', 3, '""', True),
        ('GRU<direction="bidirectional"', 3, "lengths", False),
        ('RNN<direction="bidirectional"', 1, "lengths", True),
    ],
)
def test_in_an_onnx_file(tmp_path, kernels, operator, gates, lengths, is_ours):
    text = f"""main (float[T, N, 4] x, int32[N] lengths, float[2, N, 3] h) => (float[T, 2, N, 3] y, float[2, N, 3] last)
        {{ y, last = {operator}, hidden_size=3>(x, W, R, B, {lengths}, h) }}"""
    weights = {"W": torch.randn(2, 3 * gates, 4), "R": torch.randn(2, 3 * gates, 3), "B": torch.randn(2, 6 * gates)}
    path = write(tmp_path / "model.onnx", text, **weights)
    inputs = {"x": torch.randn(5, 3, 4), "lengths": torch.tensor([2, 4, 3]).int(), "h": torch.randn(2, 3, 3)}
    results = (model := from_onnx(path))(**inputs)
    torch.testing.assert_close([*results], [*run_in_onnxruntime(path, inputs).values()], rtol=1e-4, atol=1e-5)
    assert (("recurrent", "cpp") in kernels) == is_ours
    found = torch.autograd.grad(probe_loss(results), [*model.parameters()])
    with mock.patch.dict(onnx_layers._CELLS, clear=True):  # step by step
        expected = torch.autograd.grad(probe_loss(model(**inputs)), [*model.parameters()])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def with_second_derivative(net, x, *others):
    (slope,) = torch.autograd.grad(probe_loss(net(x.requires_grad_(), *others)), x, create_graph=True)
    slope.square().sum().backward()
    return slope, x.grad


def test_a_second_derivative(wrap):
    assert_parity(wrap, nn.GRU(4, 3), lambda net: [with_second_derivative(net, randn(5, 2, 4))])
