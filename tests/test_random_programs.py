"""Seeded random programs with views, in-place updates, mixed types and shared values must train as they do in eager."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortmodule import ORTModule, explain, recompute
from ortmodule.skipping import products
from ortmodule_kernels import buffers
from parity import assert_parity, probe_loss, randn

ROWS, WIDTH = 6, 12


def update_a_slice(x, y, w):
    x = x + y
    x[..., 1:5] *= 0.5
    x[:, 0] += w[0]
    return x


def update_the_base_of_a_view(x, y, w):
    x = x * 0.5
    view = x.transpose(1, 2)
    x.add_(y)
    return view.transpose(1, 2).tanh() + x


def update_through_a_view(x, y, w):
    x = x @ w
    x.view(-1, WIDTH)[::2].sub_(w[1])
    return x.masked_fill_(torch.arange(ROWS)[:, None] == 2, 0.25)


def share_a_product(x, y, w):
    product = x @ w
    return (product + y) * product.sigmoid()


# Each step takes two values of shape (batch, ROWS, WIDTH) and a square weight, and gives another such value.
STEPS = [
    update_a_slice,
    update_the_base_of_a_view,
    update_through_a_view,
    share_a_product,
    lambda x, y, w: x + y,
    lambda x, y, w: x * y.tanh(),
    lambda x, y, w: x @ w + y,
    lambda x, y, w: x @ w + y @ w.T,
    lambda x, y, w: F.linear(x, w, w[2]).relu_(),
    lambda x, y, w: x @ w + y[:, :1],
    lambda x, y, w: y[0] + x @ (w * 0.5),
    lambda x, y, w: torch.addmm(y.flatten(0, 1), x.flatten(0, 1), w, beta=0.5).view_as(x),
    lambda x, y, w: (x @ y.mT * 0.2).softmax(-1) @ x,
    lambda x, y, w: (x.transpose(0, 1) @ w).transpose(0, 1) + y,
    lambda x, y, w: (x @ w[3])[..., None] + y,
    lambda x, y, w: F.gelu(x @ w + y)[:, -1:] + y,
    lambda x, y, w: x[:, 1:2].expand_as(x),
    lambda x, y, w: x.reshape(-1, WIDTH, ROWS).mT * 0.5 + y,
    lambda x, y, w: torch.cat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], -1) * w[0] + x * w[1],
    lambda x, y, w: torch.cat([x[:, 2:], y[:, :2]], 1).roll(1, 0),
    lambda x, y, w: x - y.mean(1, keepdim=True) + x.sum((0, 1)) * 0.05,
    lambda x, y, w: x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * y.mean().cos(),
    lambda x, y, w: F.layer_norm(x + y, (WIDTH,), w[4], w[5], eps=0.1),
    lambda x, y, w: x.log_softmax(1) * 0.3 + y.var(-1, keepdim=True).tanh(),
    lambda x, y, w: (x.double() * y.sigmoid()).sum(-1, keepdim=True).float() * 0.2 + x,
    lambda x, y, w: x * (torch.arange(WIDTH) % 3 - 1) + (torch.arange(ROWS) > 2)[:, None] * y,
    lambda x, y, w: x + (torch.arange(WIDTH).bfloat16() / 4).half() * y.sigmoid(),
    lambda x, y, w: torch.where(torch.arange(ROWS)[:, None] % 2 == 0, x, y.detach()),
    lambda x, y, w: x[:, torch.tensor([0, 0, 3, 2, 5, 3])] + F.embedding(torch.arange(ROWS) // 2, w),
]


class RandomProgram(nn.Module):
    """Three blocks repeat one plan, so that there is something to recompute."""

    def __init__(self, seed, length=4):
        super().__init__()
        draw = random.Random(seed)
        self.plan = [(draw.choice(STEPS), draw.randrange(2 + index), draw.randrange(2)) for index in range(length)]
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / WIDTH for _ in range(4))
        self.shown = draw.randrange(2, 2 + length)

    def forward(self, x):
        for block in range(3):
            values = [x, x.tanh()]
            for step, other, weight in self.plan:
                values.append(step(values[-1], values[other], self.weights[block + weight]))
            x = values[-1].tanh()
        return x, values[self.shown]


def two_batch_sizes(net):
    """The last two calls are in flight together, and one of them goes through backward twice."""
    inputs = [randn(size, ROWS, WIDTH).requires_grad_() for size in (2, 3, 3)]
    results = net(inputs[0])
    probe_loss(results).backward()
    yield results, inputs[0].grad
    first, second = net(inputs[1]), net(inputs[2])
    probe_loss(first[0][:, ::3]).backward(retain_graph=True)
    probe_loss([first, second[1]]).backward()
    yield first, second, [x.grad for x in inputs]


@pytest.fixture(autouse=True)
def optimize_at_any_size(monkeypatch):
    for limit in ("COPY_COST", "LEAST_WEIGHT", "LEAST_WORK"):
        monkeypatch.setattr(products, limit, 0)
    monkeypatch.setattr(recompute, "_LEAST_BYTES", 0)
    monkeypatch.setattr(buffers, "MIN_BYTES", 1)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(4, 40))])
def test_random_program(monkeypatch, seed):
    monkeypatch.setenv("ORTMODULE_MEMORY_OPT_LEVEL", str(seed % 2))
    wrappers = []

    def wrap(model):
        wrappers.append(ORTModule(model))
        return wrappers[0]

    assert_parity(wrap, RandomProgram(seed), two_batch_sizes, rtol=1e-3, atol=1e-4)
    assert any("= fused_" in program for program in explain(wrappers[0]).programs)
