"""Training goes on rightly after memory ran out, and beside forked data-loader workers."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ortmodule import ORTModule, explain
from ortmodule_kernels import buffers
from parity import assert_parity, probe_loss, randn, train_step

ROWS, WIDTH = 600, 128  # enough for activations to lie in the arena


def network():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))


@pytest.mark.parametrize("warm", [False, True], ids=["first step", "later step"])
def test_the_step_after_a_failed_allocation_is_right(monkeypatch, warm):
    model, x, allocate = network(), torch.randn(ROWS, WIDTH), buffers.Arena.allocate
    net, remaining = ORTModule(model), [-1]

    def run_out(arena, size):
        remaining[0] -= 1
        if remaining[0] == -1:
            raise torch.OutOfMemoryError("injected")
        return allocate(arena, size)

    def gradients(own):
        return torch.autograd.grad(probe_loss(own(x)), list(model.parameters()))

    monkeypatch.setattr(buffers.Arena, "allocate", run_out)
    expected = gradients(model)
    for failing in itertools.count():  # each allocation of forward and backward in turn
        net = net if warm else ORTModule(model)
        if warm:
            gradients(net)
        remaining[0] = failing
        try:
            found = gradients(net)
        except torch.OutOfMemoryError:
            found = gradients(net)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        if remaining[0] >= 0:
            break
    assert failing >= 4 and not explain(net).fallbacks


def test_a_batch_too_large_for_any_machine_raises_and_the_next_is_right():
    def run(net):
        for rows in (5, 7):
            yield train_step(net, randn(rows, WIDTH))
        with pytest.raises(RuntimeError, match="allocate"):
            net(randn(1, WIDTH).expand(1 << 40, WIDTH))
        yield train_step(net, randn(ROWS, WIDTH))

    assert_parity(ORTModule, network(), run)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_read_the_models_results_and_call_it():
    def run(net):
        yield train_step(net, randn(ROWS, WIDTH))
        with torch.no_grad():
            features = torch.cat([net(randn(ROWS, WIDTH)) for _ in range(3)])

        def collate(rows):
            with torch.no_grad():
                return net(torch.stack([x for (x,) in rows]))

        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
        loader = DataLoader(TensorDataset(features), ROWS, collate_fn=collate, **options)
        for batch in list(loader):
            yield train_step(net, batch)

    assert_parity(ORTModule, network(), run)
