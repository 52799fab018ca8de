"""A caller's own spelling of the labels' log-probabilities becomes the projected loss, and its mask skips rows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortmodule import ORTModule, explain
from parity import assert_parity, randint, randn

CLASSES, WIDTH = 1100, 8


def pick(scores, labels):
    return scores.gather(-1, labels[..., None]).squeeze(-1)


def gathered(z, labels):
    return pick(z.float().log_softmax(-1), labels)


SPELLINGS = {
    "shifted, with a temperature": lambda z, labels: gathered(z[:, :-1] / 0.7, labels[:, 1:]),
    "shifted after the softmax": lambda z, labels: pick(z.log_softmax(-1)[:, :-1], labels[:, 1:]),
    "fewer labels than rows": lambda z, labels: gathered(z, labels[:, 1:]),
    "classes first": lambda z, labels: z.mT.log_softmax(1).gather(1, labels[:, None])[:, 0],
    "gather minus logsumexp": lambda z, labels: pick(z, labels) - z.logsumexp(-1),
    "logsumexp minus gather": lambda z, labels: (z.logsumexp(2, True) - z.gather(2, labels[..., None])).squeeze(2),
    "nll_loss": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten(), reduction="none").view_as(y),
    "cross_entropy": lambda z, labels: -F.cross_entropy(z.mT, labels, reduction="none"),
}
NEAR_MISSES = {
    "softmax over another axis": lambda z, labels: pick(z.log_softmax(1), labels),
    "no softmax": pick,
    "scaled after the softmax": lambda z, labels: pick(2 * z.log_softmax(-1), labels),
    "two labels a row": lambda z, labels: z.log_softmax(-1).gather(-1, torch.stack([labels] * 2, -1)).sum(-1),
    "entropy too": lambda z, labels: pick(p := z.log_softmax(-1), labels) + (p.exp() * p).sum(-1),
    "other scores": lambda z, labels: pick(z, labels) - (2 * z).logsumexp(-1),
    "logsumexp is read twice": lambda z, labels: pick(z, labels) - (total := z.logsumexp(-1)) + total.square(),
    "the sides broadcast": lambda z, labels: (z.gather(-1, labels[..., None]) - z.logsumexp(-1)[:, None]).mean(-1),
}
MASKS = {
    "product": lambda each, mask: each * mask,
    "weights": lambda each, mask: (mask * torch.arange(mask.shape[1]).cos()) * (-0.5 * each),
    "whole sequences": lambda each, mask: each * mask[:, :1],
    "where": lambda each, mask: torch.where(mask, each, 3.0),
    "masked_fill": lambda each, mask: each.masked_fill(~mask, 0),
}


class Scorer(nn.Module):
    def __init__(self, spelling=gathered, masking=MASKS["product"]):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.spelling, self.masking = spelling, masking

    def forward(self, x, labels, mask):
        each = self.spelling(self.head(self.body(x) * 4), labels)
        return self.masking(each, mask[:, -each.shape[1] :])


def batch(share=0.5, length=7):
    return randn(5, length, WIDTH), randint(CLASSES, 5, length), randint(100, 5, length) < 100 * share


def steps(net):
    for share, length in [(0.5, 7), (1, 7), (0, 7), (0.2, 9)]:
        net.zero_grad()
        result = net(*batch(share, length))
        result.backward(randn(*result.shape) / 10)
        yield result


def report_of(model, run=steps, **tolerances):
    wrappers = []
    assert_parity(lambda net: wrappers.append(ORTModule(net)) or wrappers[0], model, run, **tolerances)
    return explain(wrappers[0])


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_fused(name):
    assert report_of(Scorer(SPELLINGS[name])).rewrites.count("projected_cross_entropy") == 1


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay(name):
    def run(net):
        yield net(*batch()).mean().backward()

    assert "projected_cross_entropy" not in report_of(Scorer(NEAR_MISSES[name]), run).rewrites


@pytest.mark.parametrize("name", MASKS)
def test_masked_rows_are_not_projected(name):
    def run(net):
        with torch.no_grad():
            yield net(*batch(0.3))

    model = Scorer(SPELLINGS["shifted, with a temperature"], MASKS[name])
    skipped = report_of(model, run).skipped
    assert skipped.skipped > skipped.asked / 4
    report_of(model)


def test_rows_that_the_caller_masks_are_skipped_in_backward():
    def run(net):
        x, labels, mask = batch(0.3)
        yield (net(x, labels, mask) * mask).mean().backward()

    assert report_of(Scorer(masking=lambda each, _: each), run).skipped.skipped > 0


def test_mask_that_is_trained_gets_its_gradient_where_it_is_zero():
    def run(net):
        x, labels, mask = batch()
        mask = mask.float().requires_grad_()
        net(x, labels, mask).mean().backward()
        yield mask.grad

    assert "projected_cross_entropy" in report_of(Scorer(), run).rewrites


def test_mask_hides_no_fault():
    net, (x, labels, mask) = ORTModule(Scorer()), batch()
    x[0, 0], labels[1, 1], mask[:2] = torch.nan, 3, False
    net.head.bias.data[3] = -torch.inf
    torch.testing.assert_close(net(x, labels, mask), net.module(x, labels, mask), equal_nan=True)
    labels[0, 1] = -100
    with pytest.raises(IndexError, match="out of bounds"):
        net(x, labels, mask)


@pytest.mark.parametrize("name", ["shifted, with a temperature", "gather minus logsumexp"])
def test_autocast_loses_no_more_than_eager(name):
    net, (x, labels, mask) = ORTModule(Scorer(SPELLINGS[name])), batch()
    exact = net.module(x, labels, mask)
    with torch.autocast("cpu", torch.bfloat16):
        ours, eagers = net(x, labels, mask), net.module(x, labels, mask)
    assert "projected_cross_entropy" in explain(net).rewrites
    assert ours.dtype == eagers.dtype
    assert (ours - exact).norm() <= 1.2 * (eagers - exact).norm()


def test_second_derivative():
    def run(net):
        x, labels, mask = batch()
        (slope,) = torch.autograd.grad(net(x.requires_grad_(), labels, mask).mean(), x, create_graph=True)
        yield slope.square().sum().backward()

    report_of(Scorer(), run)
