"""Batch norm as a GPU runs it, with real values: eager's operator, and all layers' buffers updated together."""

import torch
from torch import nn

from ortmodule import ORTModule, explain
from parity import assert_parity, randn, train_step


def test_statistics_counters_and_gradients(cpu_as_gpu):
    twice, nets = nn.BatchNorm2d(4), []
    layers = nn.Conv2d(2, 4, 3, bias=False), twice, nn.ReLU(), nn.MaxPool2d(2), nn.BatchNorm2d(4), nn.Tanh(), twice

    def run(net):
        for _ in range(2):
            yield train_step(net, randn(3, 2, 8, 8)), [x.clone() for x in net.buffers()]
        (slope,) = torch.autograd.grad(net(randn(3, 2, 8, 8)).sin().sum(), net[0].weight, create_graph=True)
        yield torch.autograd.grad(slope.square().sum(), net[1].weight), [x.clone() for x in net.buffers()]

    assert_parity(lambda model: nets.append(ORTModule(model)) or nets[-1], nn.Sequential(*layers), run)
    assert all(name in explain(nets[0]).programs[0] for name in ("copy_all", "add_to_all", "aten_batch_norm"))
