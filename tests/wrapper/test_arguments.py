"""Arguments and results of every kind, and sizes that change."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortmodule import ORTModule, explain
from parity import assert_parity, probe_loss, randn, train_step
from small_models import Mlp, Program, three_steps


def test_input_starts_requiring_grad(wrap):
    """The user turns on adversarial training and starts asking for the input's gradient."""

    def run(net):
        for adversarial in (False, True, False):
            x = randn(4, 6).requires_grad_(adversarial)
            yield train_step(net, x), x.grad

    assert_parity(wrap, Mlp(), run)


def test_non_contiguous_inputs(wrap):
    """The user passes transposed, strided and broadcast views of the same shape."""

    def run(net):
        for x in (randn(4, 6), randn(6, 4).t(), randn(5, 12)[1:, ::2], randn(6).expand(4, 6)):
            yield train_step(net, x)

    assert_parity(wrap, Mlp(), run)


def test_batch_size_changes(wrap):
    """The user's batches shrink to one sample and grow again, and forward reads their size."""

    class Centred(Mlp):
        def forward(self, x):
            hidden = self.features(x)
            return self.head(hidden - 0.5 * hidden.sum(0) / len(x))

    def run(net):
        for size in (4, 3, 1, 6):
            yield train_step(net, randn(size, 6))

    assert_parity(wrap, Centred(), run)


def test_python_scalar_arguments_change(wrap):
    """The user passes a float, an int and a bool to forward and varies them between steps."""

    class Configurable(Mlp):
        def forward(self, x, gain, repeats=1, squash=False):
            hidden = self.features(x)
            for _ in range(repeats):
                hidden = torch.sin(hidden * gain)
            logits = self.head(hidden)
            return logits.sigmoid() if squash else logits

    def run(net):
        settings = [(1.5, 1, False), (0.5, 1, False), (0.5, 2, False), (0.5, 2, True)]
        for gain, repeats, squash in settings:
            yield train_step(net, randn(4, 6), gain, repeats=repeats, squash=squash)

    assert_parity(wrap, Configurable(), run)


def test_nested_dict_in_dataclass_out(wrap):
    """The user passes a nested batch by keyword, in any key order, and gets a dataclass back."""

    @dataclasses.dataclass
    class Prediction:
        logits: torch.Tensor
        classes: torch.Tensor
        attentions: object = None

    class Fusion(Mlp):
        def forward(self, *, batch):
            logits = super().forward(batch["image"] - 2 * batch["text"] + batch["extra"][0])
            return Prediction(logits, logits.argmax(-1))

    def run(net):
        for first, second in [("image", "text"), ("text", "image")]:
            batch = {first: randn(4, 6), second: randn(4, 6), "extra": [randn(6)]}
            yield train_step(net, batch=batch)

    assert_parity(wrap, Fusion(), run)


def test_input_modified_in_place(wrap):
    """The model normalises its input in place and the user reads that input afterwards."""

    class Normalising(Mlp):
        def forward(self, x):
            x.sub_(0.25)
            x.mul_(3)
            return super().forward(x)

    def run(net):
        for _ in range(2):
            x = randn(4, 6)
            yield train_step(net, x), x

    assert_parity(wrap, Normalising(), run)


def test_output_modified_in_place(wrap):
    """The user edits outputs in place: harmless for logits, an error if backward needs them."""

    class Scorer(Mlp):
        def forward(self, x):
            logits = super().forward(x)
            return logits, logits.sigmoid()

    def run(net):
        logits, probabilities = net(randn(4, 6))
        logits /= 4
        probe_loss((logits, probabilities)).backward()
        yield logits, probabilities
        _, probabilities = net(randn(4, 6))
        probabilities += 1
        with pytest.raises(RuntimeError, match=r"in-?place"):
            probe_loss(probabilities).backward()

    assert_parity(wrap, Scorer(), run)


def test_hundred_lengths_make_one_graph():
    def forward(m, x):
        hidden = m.features(x)
        shifted = F.pad(hidden[:, 1:], (0, 0, 1, 0)) + torch.arange(x.shape[1])[:, None] / x.shape[1] ** 0.5
        return shifted[:, ::2].mean((0, 1)), hidden.shape[1] * 2

    model = Program(forward)
    net = ORTModule(model)
    for length in range(5, 105):
        x = torch.randn(3, length, 6)
        found, expected = net(x), model(x)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), model.body.weight) for y in (found, expected)))
    assert len(explain(net).graphs) == 1


def test_empty_batch(wrap):
    def run(net):
        for rows in (4, 0, 3, 0):
            yield train_step(net, randn(rows, 5, 6))

    assert_parity(
        wrap, nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Softmax(-1), nn.Linear(8, 2)), run
    )


Pair = collections.namedtuple("Pair", "left right")


def test_none_strings_and_named_tuples(wrap):
    def forward(m, pair, mask=None, mode="sum"):
        hidden = m.features(pair.left + pair.right if mode == "sum" else pair.left)
        return {"pair": Pair(hidden if mask is None else hidden * mask, None), "mode": mode, "rest": [1, ()]}

    def run(net):
        for options in ({}, {"mask": randn(8)}, {"mode": "left", "mask": None}):
            yield train_step(net, Pair(randn(4, 6), randn(4, 6)), **options)

    assert_parity(wrap, Program(forward), run)


def test_negated_view_reaches_a_product(wrap):
    assert_parity(wrap, Program(lambda m, x: m.body(torch.complex(x, x * 2).conj().imag)), three_steps(4, 6))


def test_complex_values(wrap):
    assert_parity(wrap, Program(lambda m, x: (torch.fft.rfft(m.body(x)).conj() * 1j).abs()), three_steps(4, 6))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(wrap, kind):
    def run(net):
        for length in (4, 5):
            yield train_step(net, randn(length, 2, 6))

    assert_parity(wrap, kind(6, 5, num_layers=2), run)
