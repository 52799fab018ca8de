"""Seeded random programs of broadcasts, reductions, views and products: any grouping must agree with eager."""

import random

import pytest
import torch
import torch.nn.functional as F

from fusion_checks import Function, check

WIDTH = 18
STEPS = [
    lambda x, y: x + y,
    lambda x, y: x * y.tanh(),
    lambda x, y: x - y / (2 + x.abs()),
    lambda x, y: torch.where(x > 0.1, x, y),
    lambda x, y: torch.maximum(x, y + 0.37),
    lambda x, y: F.leaky_relu(x).clamp(max=1.3) + y.sigmoid().log(),
    lambda x, y: (x * x + 1).rsqrt() * y.relu(),
    lambda x, y: x.mean(-1, keepdim=True),
    lambda x, y: x.sum(-1).unsqueeze(-1) * 0.1 + y,
    lambda x, y: x - x.amax(-1, keepdim=True),
    lambda x, y: y + x.sum(0) * 0.2 if x.ndim > 1 else y,
    lambda x, y: x * y.mean(),
    lambda x, y: x.softmax(-1),
    lambda x, y: F.gelu(x.flip(-1)),
    lambda x, y: F.layer_norm(x + torch.arange(WIDTH), (WIDTH,)),
    lambda x, y: x.expand(*x.shape[:-1], WIDTH) @ torch.eye(WIDTH).roll(1, 0),
    lambda x, y: torch.cat([x.exp().clamp(max=2), -x], -1)[..., ::2],
    lambda x, y: (x.transpose(0, -1) * 1.5 + 1).tanh().transpose(0, -1),
]


def random_program(seed):
    draw = random.Random(seed)
    plan = [(draw.choice(STEPS), -draw.randint(1, 3), draw.randrange(5 + index)) for index in range(12)]

    def program(x, scale, bias, rows, table):
        values = [scale, bias, rows, table, x * table]
        for step, first, second in plan:
            values.append(step(values[first], values[second]))
        return values[-1] + values[4], values[-2] * values[-3], values[-5] + 1

    return Function(program, (), (WIDTH,), (5, 1), (5, WIDTH))


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(s, marks=pytest.mark.sweep) for s in range(5, 40))])
def test_random_program(seed):
    batches = [(torch.randn(size, 5, WIDTH),) for size in (2, 3, 4)[: 3 if seed % 2 else 1]]
    forward, backward = check(random_program(seed), *batches, rtol=1e-3, atol=1e-4)
    assert any(name.startswith("fused_") for name in forward) and any(name.startswith("fused_") for name in backward)
