"""Forward computes only the rows that a slice keeps."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from language_models import Block, batch
from ortmodule import ORTModule, explain
from parity import assert_parity, randn, train_step


class Pooled(nn.Module):
    def __init__(self, finish, dropout=0.0):
        super().__init__()
        self.block, self.linear, self.finish = Block(8, dropout), nn.Linear(8, 8), finish

    def forward(self, x, mask):
        return self.finish(self, self.block(x, mask), mask)


def normalised(m, x, mask):
    y = m.linear(x) * mask[..., None] + x[0] + x[:, :1]
    return (y * y.square().mean(-1, keepdim=True).add(1).rsqrt())[:, -1]


@pytest.mark.parametrize(
    ("finish", "hoists"),
    [
        (lambda m, x, mask: x[:, 0], True),
        (normalised, True),
        (lambda m, x, mask: m.linear(x)[:1], True),
        (lambda m, x, mask: (x[:, 0], x), False),
        (lambda m, x, mask: x[:, 0] + x[:, 1], False),
        (lambda m, x, mask: (x / x.square().sum(1, keepdim=True))[:, 0], False),
        (lambda m, x, mask: nn.functional.layer_norm(x, x.shape[1:])[:, 0], False),
        (lambda m, x, mask: x[..., :2], False),
    ],
    ids=["first", "broadcasts", "one sample", "also a result", "two slices", "sum of rows", "norm of rows", "columns"],
)
def test_results_are_eagers(finish, hoists):
    def run(net):
        for length in (12, 9) if finish is normalised else (12,):
            yield train_step(net, randn(3, length, 8), batch(0, shape=(3, length))[1])

    wrappers = []
    assert_parity(lambda model: wrappers.append(ORTModule(model)) or wrappers[0], Pooled(finish), run)
    assert explain(wrappers[0]).rewrites.count("hoisted_slice") == hoists * len(explain(wrappers[0]).graphs)


class OneQuery(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.q, self.kv, self.out, self.attend = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), attend

    def forward(self, x):
        q, kv = (y.unflatten(2, (2, 4)).transpose(1, 2) for y in (self.q(x), self.kv(x)))
        return self.out(self.attend(q, kv, x).transpose(1, 2).flatten(2) + x)[:, -2]


@pytest.mark.parametrize(
    ("attend", "is_narrowed"),
    [
        (lambda q, kv, x: sdpa(q, kv, kv, x[:, None, None, :, 0] > -1), True),
        (lambda q, kv, x: sdpa(q, q, kv, kv[..., :1] * kv[..., :1].mT), True),
        (lambda q, kv, x: sdpa(q, kv, kv, is_causal=True), False),
    ],
    ids=["masked keys", "learned bias", "causal"],
)
def test_the_last_attention_has_one_query(attend, is_narrowed):
    def run(net):
        for length in 7, 5:
            yield train_step(net, randn(3, length, 8))

    graph = explain(assert_parity(ORTModule, OneQuery(attend), run)).graphs[-1].graph
    (out,) = (node.output[0] for node in graph.node if node.op_type == "Attention")
    (queries,) = (value.type.tensor_type.shape.dim[2] for value in graph.value_info if value.name == out)
    assert (queries.dim_value == 1) == is_narrowed


def test_a_narrowed_dropout_gives_backward_its_mask():
    wrapped = ORTModule(nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5), Pick()))
    (y := wrapped(torch.randn(1, 6, 64))).sum().backward()
    assert "hoisted_slice" in explain(wrapped).rewrites
    assert 0 < y.count_nonzero() < 64
    assert torch.equal(wrapped[0].bias.grad, 2.0 * (y[0] != 0))


class Pick(nn.Module):
    def forward(self, x):
        return x[:, 2]
