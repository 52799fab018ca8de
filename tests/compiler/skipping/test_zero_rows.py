"""Backward's products skip the zero rows of each call's own gradient."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn

from language_models import LABELLINGS, PADDINGS, LanguageModel, batch
from ortmodule import ORTModule, explain
from parity import assert_parity, randn

SECOND_LOSSES = {
    "nothing": lambda out: 0,
    "all logits": lambda out: out["logits"].logsumexp(-1).square().mean(),
    "a row of logits": lambda out: out["logits"][1, -1].square().mean(),
    "hidden states": lambda out: out["hidden"][:, ::3].sin().mean(),
}


def kept(wrappers, **settings):
    """A `wrap` for `assert_parity` that leaves its wrapper in the list."""
    return lambda model: wrappers.append(ORTModule(model, **settings)) or wrappers[-1]


def skipped_share(wrapped, *inputs):
    before = explain(wrapped).skipped
    wrapped(*inputs)["loss"].backward()
    after = explain(wrapped).skipped
    return (after.skipped - before.skipped) / max(after.asked - before.asked, 1)


@pytest.mark.parametrize("vocabulary", [50, 1100])
def test_any_padding_labels_and_second_loss_give_eagers_gradients(vocabulary):
    def run(net):
        for seed, (padding, labelling, second) in enumerate(itertools.product(PADDINGS, LABELLINGS, SECOND_LOSSES)):
            net.zero_grad()
            out = net(*batch(seed, padding, labelling, vocabulary))
            (out["loss"] + SECOND_LOSSES[second](out)).backward()
            yield out

    wrappers = []
    assert_parity(kept(wrappers), LanguageModel(vocabulary), run)
    assert explain(wrappers[0]).skipped.skipped > 0


def test_the_rows_come_from_each_call():
    wrapped = ORTModule(LanguageModel())
    shares = [
        skipped_share(wrapped, *batch(0, *kind)) for kind in [("right", "one"), ("none", "all"), ("left", "none")]
    ]
    assert 0.5 < shares[0] < 1
    assert shares[1:] == [0, 1]


def test_autocast_changes_nothing_more_with_skipping_than_without():
    def gradients(**settings):
        torch.manual_seed(0)
        wrapped = ORTModule(LanguageModel(), **settings)
        with torch.autocast("cpu", torch.bfloat16):
            loss = wrapped(*batch(0))["loss"]
        loss.backward()
        assert bool(explain(wrapped).skipped.skipped) == (not settings)
        return torch.cat([parameter.grad.flatten() for parameter in wrapped.parameters()])

    dense = gradients(enable_compute_optimizer=False)
    assert (gradients() - dense).norm() < 0.01 * dense.norm()


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_an_overflow_in_one_element_of_an_otherwise_zero_row_is_seen(poison):
    model = LanguageModel()
    eager, wrapped = copy.deepcopy(model), ORTModule(model)
    for net in (eager, wrapped):
        hidden = net(*batch(0))["hidden"]
        gradient = torch.zeros_like(hidden)
        gradient[1, -1, -1] = poison
        hidden.backward(gradient)
    assert explain(wrapped).skipped.skipped > 0
    for ours, theirs in zip(model.parameters(), eager.parameters()):
        assert ours.grad is theirs.grad is None or ours.grad.isfinite().all() == theirs.grad.isfinite().all()
    assert not model.blocks[0].down.grad.isfinite().all()


def test_a_nan_in_a_skipped_row_of_an_input_does_not_reach_the_weight():
    wrapped, x = ORTModule(nn.Linear(4, 3)), torch.ones(5, 4)
    x[4] = math.nan
    wrapped(x)[:4].sum().backward()
    assert torch.equal(wrapped.weight.grad, torch.full((3, 4), 4.0))


def test_settings_turn_skipping_off(monkeypatch):
    def asked(**settings):
        wrapped = ORTModule(LanguageModel(depth=1), **settings)
        wrapped(*batch(0))["loss"].backward()
        return explain(wrapped).skipped.asked

    labels_only, padding_only = asked(enable_embedding_sparse_optimizer=0), asked(enable_label_sparse_optimizer=0)
    assert labels_only > 0 < padding_only == asked() - labels_only
    monkeypatch.setenv("ORTMODULE_ENABLE_COMPUTE_OPTIMIZER", "0")
    assert asked() == 0


class Regression(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.pick, self.body = pick, nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, x, mask):
        return self.pick(self.body(x), mask).square().mean()


@pytest.mark.parametrize(
    ("pick", "skips"),
    [
        (lambda y, mask: y, False),
        (lambda y, mask: y * mask[..., None], True),
        (lambda y, mask: y.masked_fill(~mask[..., None], 0), True),
        (lambda y, mask: y.sum(-1) * mask, True),
        (lambda y, mask: y.mean(1)[:1] + y[:1, 2], True),
        (lambda y, mask: y[mask.any(1).long().cumsum(0) % 2], True),
    ],
)
def test_rows_are_looked_at_only_where_an_operator_can_zero_them(pick, skips):
    def run(net):
        net(randn(3, 12, 8), batch(0)[1]).backward()
        yield

    wrappers = []
    assert_parity(kept(wrappers), Regression(pick), run)
    skipped = explain(wrappers[0]).skipped
    assert skipped.skipped > 0 if skips else skipped.asked == 0
