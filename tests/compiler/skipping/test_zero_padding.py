"""`zero_padding=True` changes the padded rows of per-token results, and nothing else."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortmodule import ORTModule, explain
from ortmodule.compiler.packing import plan
from padded_models import WIDTH, Block, Net, batches, projected_loss
from parity import assert_parity, train_step

pytestmark = pytest.mark.usefixtures("pack_at_any_size")


class Embedder(Net):
    def __init__(self, breaks):
        super().__init__("causal", "every row")
        self.breaks = breaks

    def forward(self, x, mask, labels):
        hidden = super().forward(x, mask, labels)
        if self.breaks:
            torch._dynamo.graph_break()
            hidden = hidden + hidden.mean(1, keepdim=True)
        return {"tokens": hidden, "loss": projected_loss(self, hidden, mask, labels), "mask": mask}


@pytest.mark.parametrize("breaks", [False, True])
def test_the_loss_and_the_gradients(breaks):
    """Only the module's own results get zeros, and no value that crosses a graph break."""
    net = ORTModule(copy.deepcopy(model := Embedder(breaks)), zero_padding=True)
    for x, mask, labels in batches(6):
        expected, found = model(x, mask, labels), net(x, mask, labels)
        expected["tokens"] = expected["tokens"] * (mask[..., None] | breaks)
        for each, result in (model, expected), (net, found):
            each.zero_grad()
            (result["loss"] + result["tokens"].cos().add(result["tokens"]).mean()).backward()
        torch.testing.assert_close(found, expected, rtol=2e-4, atol=5e-5)
        gradients = ([weight.grad for weight in each.parameters()] for each in (net, model))
        torch.testing.assert_close(*gradients, rtol=2e-4, atol=5e-5)
    assert ("packed_rows" in explain(net).rewrites) != breaks


def reading(read):
    model = Net()
    model.blocks, model.read = model.blocks[:1], read
    return model


@dataclasses.dataclass
class Counted:
    tokens: torch.Tensor
    builds: int = 0

    def __post_init__(self):
        self.builds += 1


class Tagged(dict):
    def __init__(self, tokens, tag):
        super().__init__(tokens=tokens)
        self.tag = tag


def test_containers_and_other_results_are_the_modules_own():
    def read(m, hidden, mask, labels):
        return Counted(hidden), Tagged(hidden, "tag"), collections.defaultdict(list, kind=Counted), m.taps

    x, mask, labels = next(batches())
    net = ORTModule(model := reading(read), zero_padding=True)
    counted, tagged, kinds, taps = net(x, mask, labels)
    torch.testing.assert_close(counted.tokens, model(x, mask, labels)[0].tokens * mask[..., None])
    assert (counted.builds, tagged.tag, kinds) == (1, "tag", {"kind": Counted})
    assert tagged["tokens"] is counted.tokens and taps is model.taps


@pytest.mark.parametrize("watches", [False, True])
def test_logits_with_a_loss_inside_and_one_outside(watches):
    """A result without zeros shows its whole gradient."""

    def read(m, hidden, mask, labels):
        logits, pooled = m.large(hidden).flatten(0, 1), m.small(hidden[:, 0])
        return F.cross_entropy(logits, labels.flatten()) + pooled.square().sum(), logits, pooled

    net = ORTModule(copy.deepcopy(model := reading(read)), zero_padding=True)
    for step, (x, mask, labels) in enumerate(batches(2)):
        found = []
        for each in model, net:
            each.zero_grad()
            loss, logits, pooled = each(x, mask, labels)
            logits = logits * mask.reshape(-1, 1) if each is model else logits
            for result in [logits] * watches + [pooled]:
                result.retain_grad()
            (loss + (0 if step else logits.sin().mean())).backward()
            found.append([loss, logits, pooled.grad, [weight.grad for weight in each.parameters()]])
        torch.testing.assert_close(*found, rtol=2e-4, atol=5e-5)
    assert {"packed_rows", "projected_cross_entropy"} <= {*explain(net).rewrites}


def test_a_result_with_a_view_keeps_its_values():
    def read(m, hidden, mask, labels):
        return hidden, (last := hidden[:, -1]), m.small(last)

    def run(net):
        yield train_step(net, *next(batches()))

    assert_parity(lambda model: ORTModule(model, zero_padding=True), reading(read), run)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block("boolean", 0.0) for _ in range(3))
        self.positions = nn.Parameter(torch.randn(7, WIDTH))

    def forward(self, x, mask, y, y_mask):
        (left, right, cross), positions = self.blocks, self.positions.expand_as(x)
        memory = left(x + positions, mask)
        return memory, right(y + positions, y_mask), cross(y + positions, mask, memory)


def test_sequences_of_one_length_keep_their_own_padding():
    x, mask, _ = next(batches())
    batch = x, mask, x.cos(), mask.roll(2, 1)
    for tensor in batch:
        torch._dynamo.mark_static(tensor)
    left, right, cross = (model := Towers())(*batch)
    expected = left * mask[..., None], right * batch[3][..., None], cross
    torch.testing.assert_close(ORTModule(model, zero_padding=True)(*batch), expected)


@pytest.mark.parametrize(
    ("reader", "least_weights", "helps"), [("every row", 1, True), ("every row", 1 << 20, False), ("pooled", 1, False)]
)
def test_explain_names_it_where_it_helps(monkeypatch, reader, least_weights, helps):
    def pooled(m, hidden, mask, labels):
        return (hidden * hidden.new_ones(hidden.shape[:2]).cumsum(1).le(3)[..., None]).sum(1)

    monkeypatch.setattr(plan, "LEAST_WEIGHTS", least_weights)
    net = ORTModule(reading(pooled) if reader == "pooled" else Net(reader=reader))
    x, _, labels = next(batches())
    mask = (torch.arange(x.shape[1]) < 3).expand(len(x), -1).clone()
    result = net(x, mask, labels)
    (result if reader == "pooled" else result * mask[..., None]).sum().backward()
    advice = explain(net).advice
    assert ("zero_padding=True" in advice and "57%" in advice) if helps else "zero_padding" not in advice
