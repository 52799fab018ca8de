"""Sizes that change between calls, and that come out as 1 or 0."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortmodule import ORTModule, explain
from parity import assert_parity, randn, train_step
from small_models import Program


def steps_on(*shapes):
    return lambda net: (train_step(net, randn(*shape)) for shape in shapes)


def test_size_computed_from_a_changing_one_is_one_and_broadcasts(wrap):
    def forward(m, x):
        return F.avg_pool1d(m.body(x).t(), 2, 3) * m.features(x).t()

    assert_parity(wrap, Program(forward), steps_on((2, 6), (3, 6), (4, 6)))


@pytest.mark.parametrize("weight", [None, torch.tensor([0.5, 1, 2])])
def test_loss_for_each_of_a_changing_number_of_rows(wrap, weight):
    def forward(m, x):
        losses = F.cross_entropy(m.head(m.features(x)), torch.arange(len(x)) % 3, weight, reduction="none")
        return losses[None], losses.mean(), losses.softmax(0)

    assert_parity(wrap, Program(forward), steps_on((4, 6), (5, 6), (7, 6)))


@pytest.mark.parametrize("shape", [(0, 5, 6), (2, 0, 5, 6), (2, 3, 0, 6)])
def test_attention_over_nothing(wrap, shape):
    def forward(m, x):
        hidden = m.body(x)
        return (hidden @ hidden.mT).softmax(-1) @ hidden

    assert_parity(wrap, Program(forward), steps_on(shape))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(4, 3, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(4, 3, proj_size=2),
        lambda: nn.LSTM(4, 3, batch_first=True),
        lambda: nn.RNN(4, 3, bias=False),
    ],
)
def test_a_recurrent_layer_is_not_compiled_for_each_length(wrap, make):
    def run(net):
        for length in (5, 6, 7, 8):
            y, last = train_step(net, randn(*((2, length) if net.batch_first else (length, 2)), 4))
            yield y, last, y.stride()
        assert not isinstance(net, ORTModule) or len(explain(net).graphs) == 1

    assert_parity(wrap, make(), run)


def test_last_states_of_an_lstm_inside_a_model(wrap):
    def forward(m, x):
        _, (hidden, cell) = m.lstm(m.body(x))
        return hidden[-1] * cell.size(1)

    model = Program(forward)
    model.lstm = nn.LSTM(8, 3)
    assert_parity(wrap, model, steps_on((5, 2, 6)))
