"""Ranges that are recorded and replayed. Each test runs on a stand-in that reuses its buffers, and on a real GPU."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpu_stand_ins
from ortmodule import ORTModule
from ortmodule.executor import cuda_graphs

STEPS = cuda_graphs.WARM_UP + 4


class Blocks(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.layers, self.between = nn.ModuleList(nn.Linear(8, 8) for _ in range(6)), between

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = torch.tanh(layer(self.between(x) if index == 3 else x) * 1.5 + x)
        return x


@pytest.fixture
def stand_in(cpu_as_gpu, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "cuda", gpu := gpu_stand_ins.GpuWithGraphs())
    return gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("stand_in")
    return request.param


@pytest.fixture
def replays(monkeypatch):
    """The recordings that were replayed, once for each time."""
    found, replay = [], cuda_graphs.Recording.replay
    monkeypatch.setattr(cuda_graphs.Recording, "replay", lambda self, x: found.append(id(self)) or replay(self, x))
    return found


def compare(model, device, scenario, reference=lambda model: model):
    """All that the scenario yields is kept, and compared only at the end."""
    found = []
    for wrap in (reference, lambda model: ORTModule(model, cuda_graphs=True)):
        net = wrap(copy.deepcopy(model).to(device))
        torch.manual_seed(1)
        found.append(list(scenario(net, lambda *shape: torch.randn(shape or (4, 8), device=device))))
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=1e-5)


def gradients(net):
    return [parameter.grad for parameter in net.parameters()]


def train(net, batch):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.002)
    for _ in range(STEPS):
        optimizer.zero_grad()
        y = net(batch())
        y.square().sum().backward()
        optimizer.step()
        yield y, gradients(net)


def test_results_and_gradients_that_are_kept_stay_as_they_were(device, replays):
    compare(Blocks(), device, train)
    assert len(replays) == 2 * (STEPS - 1 - cuda_graphs.WARM_UP) and len(set(replays)) == 2


def test_several_forwards_before_their_backwards(device, replays):
    def scenario(net, batch):
        for _ in range(STEPS):
            net.zero_grad()
            for y in [net(batch()) for _ in range(3)]:  # and their gradients accumulate
                y.square().sum().backward()
            yield gradients(net)

    compare(Blocks(), device, scenario)
    assert len(set(replays)) >= 4


def test_a_retained_graph_outlives_later_steps(device, replays):
    def scenario(net, batch):
        yield from train(net, batch)
        loss = net(batch()).sum()
        yield torch.autograd.grad(loss, list(net.parameters()), retain_graph=True)
        for _ in range(STEPS):
            yield torch.autograd.grad(net(batch()).square().sum(), list(net.parameters()))
        yield torch.autograd.grad(loss, list(net.parameters()))

    compare(Blocks(), device, scenario)
    assert len(set(replays)) >= 3


def test_each_replay_draws_what_a_plain_run_draws(device, replays):
    compare(Blocks(nn.Dropout(0.5)), device, train, reference=ORTModule)
    assert replays


def test_an_operator_that_needs_the_host_runs_between_two_graphs(device, replays):
    compare(Blocks(lambda x: x.cummax(0).values), device, train)
    assert len(set(replays)) == 4


def test_sizes_strides_and_moved_parameters(device, replays):
    def scenario(net, batch):
        for make in (lambda: batch(3, 8), lambda: batch(5, 8), lambda: batch(1, 8).expand(6, 8), lambda: batch(5, 8)):
            for _ in range(STEPS):
                yield net(make()).sum().backward(), [x.clone() for x in gradients(net)]
            old = [parameter.data for parameter in net.parameters()]
            for parameter, data in zip(net.parameters(), old):
                parameter.data = data * 0.9

    compare(Blocks(), device, scenario)
    assert len(set(replays)) >= 6


def test_recordings_stop_at_their_share_of_memory(stand_in, replays):
    stand_in.total_memory = 100
    compare(Blocks(), "cpu", train)
    assert stand_in.recorded == 2 and not replays


def test_recordings_are_few_and_go_with_their_model(stand_in, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_RECORDINGS", 2)
    monkeypatch.setattr(cuda_graphs, "_recordings", weakref.WeakSet())
    net = ORTModule(Blocks(), cuda_graphs=True)
    kept = [net(torch.randn(4, 8)) for _ in range(4 * STEPS)]
    assert stand_in.recorded == 2 == len(cuda_graphs._recordings)
    del net, kept
    gc.collect()
    assert not cuda_graphs._recordings


def test_a_capture_that_fails_is_told_and_not_tried_again(stand_in, monkeypatch):
    monkeypatch.setattr(gpu_stand_ins.RecordedGraph, "__torch_dispatch__", lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        compare(Blocks(), "cpu", train)
    assert stand_in.recorded == 2


def test_the_setting_is_off_by_default(stand_in):
    list(train(ORTModule(Blocks()), lambda: torch.randn(4, 8)))
    assert not stand_in.recorded


@pytest.mark.gpu
@pytest.mark.parametrize("setting", [False, True])
def test_the_user_records_a_whole_step(setting):
    net = ORTModule(Blocks(lambda x: F.dropout(x, 0.5)).cuda(), cuda_graphs=setting)
    x, side, graph = torch.randn(4, 8, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step():
        net.zero_grad()
        (y := net(x)).square().sum().backward()
        return y.detach(), gradients(net)

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        recorded = step()
    for seed in (1, 2):
        x.normal_()
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(recorded, step())
