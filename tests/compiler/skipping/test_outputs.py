"""`outputs=[...]`: the others are None in training, and the graph does not compute them."""

import collections
import dataclasses
import itertools

import pytest
import torch
from torch import nn

from language_models import LABELLINGS, PADDINGS, LanguageModel, batch
from ortmodule import ORTModule, explain
from parity import assert_parity

Pair = collections.namedtuple("Pair", ["loss", "extra"])


@dataclasses.dataclass
class Result:
    loss: torch.Tensor
    extra: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Halving:
    loss: torch.Tensor
    extra: torch.Tensor

    def __post_init__(self):
        object.__setattr__(self, "loss", self.loss / 2)


class Named(dict):
    def __init__(self, loss=None, extra=None):
        super().__init__(loss=loss, extra=extra)


class TwoOutputs(nn.Module):
    def __init__(self, pack, breaks=False):
        super().__init__()
        self.pack, self.breaks, self.linear = pack, breaks, nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x)
        if self.breaks and y.sum().item() > 1e9:
            y = -y
        return self.pack(y.square().mean(), y.erf())


def computes_extra(wrapped):
    return any(node.op_type == "Erf" for node in explain(wrapped).graphs[0].graph.node)


@pytest.mark.parametrize(
    ("pack", "name", "unpack"),
    [
        (lambda loss, extra: {"loss": loss, "extra": extra}, "loss", dict.values),
        (lambda loss, extra: collections.OrderedDict(loss=loss, extra=extra), "loss", lambda out: out.values()),
        (lambda loss, extra: (loss, extra), 0, tuple),
        (lambda loss, extra: [loss, extra], 0, tuple),
        (Pair, "loss", tuple),
        (Named, "loss", dict.values),
        (Halving, "loss", lambda out: vars(out).values()),
        (Result, "loss", lambda out: vars(out).values()),
    ],
)
def test_the_other_outputs_are_none_in_training_only(pack, name, unpack):
    model, x = TwoOutputs(pack), torch.randn(3, 4)
    wrapped, expected = ORTModule(model, outputs=[name]), model(x)
    out = wrapped(x)
    assert type(out) is type(expected)
    torch.testing.assert_close(list(unpack(out)), [next(iter(unpack(expected))), None])
    assert not computes_extra(wrapped) or (pack in (Named, Halving) and torch.__version__ < "2.14")  # copy.copy breaks
    torch.testing.assert_close(list(unpack(wrapped.eval()(x))), list(unpack(expected)))


def test_the_variable_and_a_graph_break(monkeypatch):
    monkeypatch.setenv("ORTMODULE_OUTPUTS", "loss")
    wrapped, x = ORTModule(TwoOutputs(Pair, breaks=True)), torch.randn(3, 4)
    torch.testing.assert_close(wrapped(x), Pair(wrapped.module(x).loss, None))
    assert len(explain(wrapped).graphs) == 2


@pytest.mark.parametrize(
    ("pack", "message"), [(Pair, "a Pair: its outputs are loss, extra"), (torch.add, "a Tensor: it has no outputs")]
)
def test_an_unknown_name_is_an_error(pack, message):
    with pytest.raises(ValueError, match=f"outputs names 'los', but the module returned {message}"):
        ORTModule(TwoOutputs(pack), outputs=["los"])(torch.randn(3, 4))


@pytest.mark.parametrize("outputs", [[], 3, [None], "loss,"])
def test_a_list_of_names_is_expected(outputs):
    with pytest.raises(ValueError, match="a list of the outputs' names"):
        ORTModule(nn.Linear(1, 1), outputs=outputs)


def test_any_padding_and_labels_give_eagers_loss_and_gradients():
    def run(net):
        for seed, (padding, labelling) in enumerate(itertools.product(PADDINGS, LABELLINGS)):
            net.zero_grad()
            (loss := net(*batch(seed, padding, labelling, 1100))["loss"]).backward()
            yield loss

    assert_parity(lambda model: ORTModule(model, outputs=["loss"]), LanguageModel(1100), run)
