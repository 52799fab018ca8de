"""No rewrite computes in fewer bits, or in a smaller range, than eager does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortmodule import ORTModule, explain
from parity import assert_parity, probe_loss, randint, randn
from small_models import Program


def check(model, run, rewrite, **tolerances):
    wrappers = []
    assert_parity(lambda model: wrappers.append(ORTModule(model)) or wrappers[0], model, run, **tolerances)
    assert rewrite is None or rewrite in explain(wrappers[0]).rewrites


@pytest.mark.parametrize("returns_logits", [False, True])
def test_float32_addend_of_16_bit_logits(returns_logits):
    def forward(m, x, labels):
        logits = m.classes(x) + m.prior
        return F.cross_entropy(logits, labels, reduction="none"), logits if returns_logits else None

    def run(net):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            losses, _ = net(randn(32, 8), randint(1024, 32))
        yield losses, probe_loss(losses).backward()

    model = Program(forward)
    model.classes, model.prior = nn.Linear(8, 1024, bias=False), nn.Parameter(torch.linspace(1e7, 3e7, 1024).log())
    check(model, run, "projected_cross_entropy", rtol=0, atol=0.01)


def attend(scores_from, temperature, dtype):
    model = Program(lambda m, q, k, v, *rest: scores_from(q @ k.mT, m.t, *rest).softmax(-1).to(v.dtype) @ v)
    model.t = nn.Parameter(torch.tensor(temperature, dtype=dtype))
    return model


@pytest.mark.parametrize(
    ("scores_from", "temperature", "sizes"),
    [(torch.div, 0.01, (800, 2**-17)), (torch.mul, 2**-14, (2**-12, 6e4))],
    ids=["overflow", "underflow"],
)
def test_learned_temperature_leaves_float16_queries_their_range(scores_from, temperature, sizes):
    q, k, v = ((randn(2, 2, 9, 8).sign() * size).half() for size in (*sizes, 1))
    check(attend(scores_from, temperature, torch.float16), lambda net: [net(q, k, v)], "attention", atol=2e-3)


def test_learned_temperature_does_not_round_the_queries_again():
    """Each score is a small difference of two large terms."""
    q = torch.tensor([129.0, 128.0]).expand(1, 1, 4, 2).bfloat16()
    k = (torch.arange(4.0)[:, None] * torch.tensor([1, -1])).expand(1, 1, 4, 2).bfloat16()
    v = randn(1, 1, 4, 2).bfloat16()
    check(attend(torch.mul, 0.77, torch.bfloat16), lambda net: [net(q, k, v)], "attention", atol=0.02)


def test_float64_temperature_keeps_the_softmax_in_float64():
    q, k = randn(2, 1, 2, 5, 4).mul(2).round().unbind()
    v = randn(1, 2, 5, 4).double()
    model = attend(lambda scores, t: scores.double() * t, 0.3, torch.float64)
    check(model, lambda net: [net(q, k, v)], "attention", rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    "scores_from",
    [lambda s, t, a, b: (s * 0.5 + a).float() * 0.7, lambda s, t, a, b: s + b + (a - 128) / 4],
    ids=["scaled", "summed"],
)
def test_16_bit_biases_are_scaled_and_summed_in_float32(scores_from):
    """The scores cancel a large part of the bias, and leave what a 16-bit result would have rounded away."""
    q, k, v = torch.full((1, 1, 4, 1), -16.0), torch.full((1, 1, 4, 1), 16.0), randn(1, 1, 4, 3)
    a, b = torch.tensor([128.0, 129, 130, 131]), torch.full((4,), 256.0)
    arguments = [x.bfloat16() for x in (q, k, v, a, b)]
    check(attend(scores_from, 1.0, torch.bfloat16), lambda net: [net(*arguments)], "attention", atol=0.02)


def test_gradients_of_two_autocast_copies_are_added_in_float32():
    model = Program(lambda m, x: (m.body(x), m.other(x)))
    nn.init.constant_(model.body.weight, 1 / 8)
    model.other = copy.deepcopy(model.body)

    def run(net):
        x = torch.zeros(1, 6, requires_grad=True) + 1  # no leaf, whose copy autocast would cache
        with torch.autocast("cpu", dtype=torch.float16):
            results = net(x)
        yield torch.autograd.grad(results, x, [torch.full_like(y, 4e4) for y in results])

    assert_parity(ORTModule, model, run)


@pytest.mark.parametrize("beta", [0, 1])
@pytest.mark.parametrize("attends", [False, True])
def test_float16_product_is_scaled_before_it_can_overflow(beta, attends):
    def forward(m, bias, q, k, v):
        scores = torch.baddbmm(bias, q, k.mT, beta=beta, alpha=2**-16)
        return scores.softmax(-1) @ v if attends else scores

    def run(net):
        bias, q, k, v = randn(9).half(), *((randn(2, 9, 8).sign() * size).half() for size in (256, 256, 1))
        yield net(bias, q, k, v.requires_grad_())

    check(Program(forward), run, "attention" if attends and beta else None, rtol=5e-3, atol=5e-3)


def test_a_tied_16_bit_embedding_rounds_its_gradient_once():
    """Each of the 512 repeats adds less than half a step of bfloat16 to what the other use has given."""
    model = Program(lambda m, ids: (m.table(ids).float().sum() / 1024) + (m.table.weight * m.table.weight).sum())
    model.table = nn.Embedding.from_pretrained(torch.ones(4, 8), freeze=False)
    net = ORTModule(model.bfloat16())
    net(torch.tensor([2, 1] * 512)).backward()
    assert net.table.weight.grad[:, 0].tolist() == [2, 2.5, 2.5, 2]
    assert any("add_rows_rounding_once" in program for program in explain(net).programs)
