"""Seeds and dropout."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ortmodule import ORTModule
from parity import assert_parity, probe_loss, randn, train_step
from small_models import Program, three_steps


def test_dropout_follows_manual_seed(wrap):
    """The user expects a new dropout mask each step, and the same masks again after reseeding."""
    net = wrap(nn.Sequential(nn.Linear(6, 64), nn.Dropout(0.5)))
    x = torch.randn(4, 6)

    def two_masks(seed):
        torch.manual_seed(seed)
        return torch.stack([net(x) != 0, net(x) != 0])

    first, other, again = two_masks(5), two_masks(6), two_masks(5)
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first, other)
    assert torch.equal(first, again)


def test_dropout_draws_the_eager_masks(wrap, monkeypatch):
    """The user asks for eager's random numbers, repeats a seeded run and expects the same curve."""
    monkeypatch.setenv("ORTMODULE_EAGER_RNG", "1")
    model = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.3), nn.Linear(16, 3))
    assert_parity(wrap, model, three_steps(4, 6))


def test_checkpointed_dropout_reuses_its_mask(wrap):
    """The user checkpoints a block with dropout: backward must use the mask forward used."""

    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(6, 32), nn.Sigmoid(), nn.Dropout(0.5))

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=False)

    model = Checkpointed()
    reference = copy.deepcopy(model).eval()
    net = wrap(model)
    for _ in range(2):
        x = torch.randn(4, 6)
        output = net(x)
        kept = output != 0
        assert kept.any() and not kept.all()
        expected = reference(x) * kept * 2
        probe_loss(output).backward()
        probe_loss(expected).backward()
        torch.testing.assert_close(output, expected)
        torch.testing.assert_close(model.block[0].weight.grad, reference.block[0].weight.grad)


@pytest.mark.may_fall_back
def test_layers_skipped_with_python_random(wrap):
    """The model skips layers at random using the standard library's generator."""

    class LayerDrop(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(6, 6)
            self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))

        def forward(self, x):
            x = self.stem(x)
            for layer in self.layers:
                if random.random() < 0.5:
                    x = x + layer(x).tanh()
            return x

    def run(net):
        for _ in range(5):
            yield train_step(net, randn(4, 6))

    assert_parity(wrap, LayerDrop(), run)


def noisy(m, x):
    hidden = F.dropout(m.body(x).t(), 0.3)
    torch.rand(3)
    hidden = hidden + torch.randn_like(hidden) + torch.empty(4).uniform_()
    heads = hidden.reshape(1, 2, 4, 4)
    return F.rrelu(F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2), training=True)


def test_eager_rng_covers_every_kind_of_draw():
    assert_parity(lambda model: ORTModule(model, eager_rng=True), Program(noisy), three_steps(4, 6))


def test_restored_generator_resumes_the_run():
    net, x = ORTModule(Program(noisy)), torch.randn(4, 6)
    state = torch.get_rng_state()
    first = [net(x), net(x)]
    torch.set_rng_state(state)
    assert torch.equal(net(x), first[0]) and torch.equal(net(x), first[1]) and not torch.equal(*first)


def test_equal_dropouts_draw_their_own_masks_at_the_right_rate():
    a, b = ORTModule(Program(lambda m, x: (F.dropout(x, 0.25), F.dropout(x, 0.25))))(torch.ones(200, 200))
    assert abs((a == 0).float().mean() - 0.25) < 0.01 and abs(((a == 0) & (b == 0)).float().mean() - 0.0625) < 0.01
    torch.testing.assert_close(a.max(), torch.tensor(4 / 3))


def shuffled(m, x):
    order = [0, 1, 2, 3]
    random.shuffle(order)
    return m.body(x)[order]


DRAWS = {
    "shuffle": shuffled,
    "sample": lambda m, x: m.body(x)[:, random.sample(range(8), 3)],
    "numbers": lambda m, x: m.body(x) * random.uniform(0, 1) + random.randint(0, 9),
    "own generator": lambda m, x: m.body(x) * m.generator.random(),
    "numpy": lambda m, x: m.body(x) * torch.from_numpy(np.random.rand(8)).float(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_other_generators_draw_anew_on_each_call(wrap, name):
    def run(net):
        np.random.seed(0)
        yield from three_steps(4, 6)(net)

    model = Program(DRAWS[name])
    model.generator = random.Random(1)
    assert_parity(wrap, model, run)
