"""The GRU gives torch's results, gradients and dropout masks."""

from unittest import mock

import pytest
import torch
from torch import nn

from ortmodule_kernels import recurrent
from parity import assert_parity, probe_loss, randn, train_step


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False, "batch_first": True},
        {"num_layers": 3, "bidirectional": True, "dropout": 0.4, "batch_first": True},
        {"num_layers": 2, "dropout": 0.4},
    ],
)
def test_like_torch(wrap, options):
    model = nn.GRU(4, 3, **options)

    def run(net):
        for steps, rows in [(5, 2), (1, 3)]:
            x = randn(*((rows, steps) if model.batch_first else (steps, rows)), 4).requires_grad_()
            start = randn(model.num_layers * (1 + model.bidirectional), rows, 3).requires_grad_()
            yield train_step(net, x, start), x.grad, start.grad
        y, last = net(x, start)
        y.mul_(2)
        probe_loss(last).backward(retain_graph=True)
        probe_loss(y).backward()
        yield x.grad, start.grad

    with mock.patch.object(recurrent._Direction, "apply", wraps=recurrent._Direction.apply) as ours:
        assert_parity(wrap, model, run)
    assert ours.called


def test_a_second_derivative(wrap):
    def run(net):
        x = randn(5, 2, 4).requires_grad_()
        (slope,) = torch.autograd.grad(probe_loss(net(x)), x, create_graph=True)
        slope.square().sum().backward()
        yield slope, x.grad

    assert_parity(wrap, nn.GRU(4, 3), run)
