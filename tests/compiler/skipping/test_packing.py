"""Packed rows give eager's results for any mask, and are used just where the graph proves that they may be."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ortmodule import ORTModule, explain
from ortmodule.compiler.packing import plan
from parity import assert_parity, train_step

pytestmark = pytest.mark.usefixtures("pack_at_any_size")

WIDTH, HEADS, LOWEST = 16, 2, torch.finfo(torch.float32).min


def scores_of(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def band(q, window=1 << 20):
    behind = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    return (behind >= 0) & (behind < window)


def causal_then_keys(q, k, v, keep):
    scores = scores_of(q, k).masked_fill(~torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril(), -1e9)
    return scores.masked_fill(~keep, -1e9).softmax(-1) @ v


# Each weighs a query that sees nothing in its own way.
ATTENTIONS = {
    "boolean": F.scaled_dot_product_attention,
    "causal": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep & band(q)),
    "causal alone": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "window": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep & band(q, 3)),
    "added": lambda q, k, v, keep: (scores_of(q, k) + ~keep * LOWEST).softmax(-1) @ v,
    "added causal": lambda q, k, v, keep: (scores_of(q, k) + ~(keep & band(q)) * LOWEST).softmax(-1) @ v,
    "filled causal": causal_then_keys,
    "weak": lambda q, k, v, keep: (scores_of(q, k) - 3.0 * ~keep).softmax(-1) @ v,
    "weak fill": lambda q, k, v, keep: scores_of(q, k).masked_fill(~keep, -3.0).softmax(-1) @ v,
}


class Block(nn.Module):
    def __init__(self, attention, dropout):
        super().__init__()
        self.attention, self.norm, self.drop = ATTENTIONS[attention], nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.q, self.kv, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask, memory=None):
        parts = self.q(self.norm(x)), *self.kv(x if memory is None else memory).chunk(2, -1)
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
        turned = q * torch.arange(x.shape[1]).cos()[:, None]
        attended = self.attention(turned, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
        return x + self.drop(F.gelu(self.out(attended)))


def mean_pool(m, hidden, mask, labels):
    return (m.small(hidden) * mask[..., None].float()).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def last_token(m, hidden, mask, labels):
    return m.small(hidden)[torch.arange(len(mask)), mask.sum(1) - 1]


def gathered(m, hidden, mask, labels):
    return hidden.gather(1, labels.argmax(1)[:, None, None].expand(-1, 1, WIDTH))


def shifted_loss(m, hidden, mask, labels):
    return F.cross_entropy(m.small(hidden)[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


def projected_loss(m, hidden, mask, labels):
    return F.cross_entropy(m.large(hidden).flatten(0, 1), labels.flatten(), reduction="sum") / labels.numel()


def log_probabilities(m, hidden, mask, labels):
    each = m.large(hidden).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)
    return (each * (labels >= 0)).sum(1)


READERS = {
    "first token": lambda m, hidden, mask, labels: m.small(hidden[:, 0]),
    "mean pool": mean_pool,
    "max pool": lambda m, hidden, mask, labels: hidden.masked_fill(~mask[..., None], -9.0).amax(1),
    "last token": last_token,
    "gathered": gathered,
    "shifted loss": shifted_loss,
    "projected loss": projected_loss,
    "each loss": lambda m, h, _, labels: F.cross_entropy(m.large(h).flatten(0, 1), labels.flatten(), reduction="none"),
    "log probabilities": log_probabilities,
    "two readers": lambda *given: (last_token(*given), projected_loss(*given)),
}
READERS_OF_PADDING = {
    "every row": lambda m, hidden, mask, labels: hidden,
    "convolution": lambda m, hidden, mask, labels: F.conv1d(hidden.mT, m.taps, padding=1).mT * mask[..., None],
    "statistics": lambda m, hidden, mask, labels: (hidden - hidden.mean(1, keepdim=True)) * mask[..., None],
    "softmax over positions": lambda m, hidden, mask, labels: hidden.softmax(1) * mask[..., None],
    "running sum": lambda m, hidden, mask, labels: hidden.cumsum(1) * mask[..., None],
    "pairs of rows": lambda m, hidden, mask, labels: hidden.flatten(1)[:, 8:].tanh(),
    "trained mask": lambda m, hidden, mask, labels: hidden * (mask[..., None] + m.offset),
    "shift": lambda m, hidden, mask, labels: hidden[:, 1:] * mask[:, :-1, None] + hidden[:, :-1],
}


class Net(nn.Module):
    def __init__(self, attention="boolean", reader="mean pool", dropout=0.0, checkpoints=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(attention, dropout) for _ in range(2))
        self.small, self.large = nn.Linear(WIDTH, 5), nn.Linear(WIDTH, 1024)
        self.taps, self.offset = nn.Parameter(torch.randn(WIDTH, WIDTH, 3)), nn.Parameter(torch.zeros(()))
        self.read, self.checkpoints = (READERS | READERS_OF_PADDING)[reader], checkpoints

    def forward(self, x, mask, labels):
        for block in self.blocks:
            x = checkpoint(block, x, mask, use_reentrant=False) if self.checkpoints else block(x, mask)
        return self.read(self, x, mask, labels)


def random_mask(rng, batch, length):
    """Each row is padded on the right, on the left or on both sides, or has holes, or is full or empty."""
    first, end = torch.randint(length + 1, (2, batch, 1), generator=rng).sort(0).values
    column, holes = torch.arange(length), torch.rand(batch, length, generator=rng) < 0.6
    kinds = [column < end, column >= first, (column >= first) & (column < end), holes, holes | True, holes & False]
    return torch.stack(kinds)[torch.randint(6, (batch,), generator=rng), torch.arange(batch)]


def batches(count=20, rows=(3, 5)):
    rng = torch.Generator().manual_seed(0)
    for step in range(count):
        batch, length = rows[step % len(rows)], 7 + 2 * (step % 4)
        mask = random_mask(rng, batch, length) | (step == 1)
        is_labelled = (torch.rand(batch, length, generator=rng) < torch.where(mask, 0.5, 0.05)) & (step != 2)
        labels = torch.randint(5, mask.shape, generator=rng).masked_fill(~is_labelled, -100)
        yield torch.randn(batch, length, WIDTH, generator=rng), mask, labels


def report_of(model, examples=batches, step=train_step, tolerances=(), **settings):
    nets = []

    def run(net):
        for x, *others in examples():
            yield step(net, x.requires_grad_(), *others), x.grad

    wrap = lambda module: nets.append(ORTModule(module, **settings)) or nets[0]  # noqa: E731
    assert_parity(wrap, model, run, *(tolerances or (2e-4, 5e-5)))
    return explain(nets[0])


def assert_packed(report, grids=1):
    assert report.rewrites.count("packed_rows") >= grids
    assert "find_rows" in report.programs[0]
    assert report.skipped.skipped > 0.05 * report.skipped.asked


def sweeping(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.sweep) for name in names]


@pytest.mark.parametrize("attention", sweeping(list(ATTENTIONS)[:-2], ["window", "added causal", "filled causal"]))
def test_any_mask_in_each_spelling(attention):
    assert_packed(report_of(Net(attention, "shifted loss")))


@pytest.mark.parametrize("reader", sweeping(READERS, ["first token", "max pool", "log probabilities", "two readers"]))
def test_each_reader(reader):
    assert_packed(report_of(Net("causal", reader)))


@pytest.mark.parametrize("reader", sweeping(READERS_OF_PADDING, ["convolution", "statistics", "trained mask"]))
def test_what_reads_padding_gets_it(reader):
    assert "packed_rows" not in report_of(Net("boolean", reader), lambda: batches(3)).rewrites


@pytest.mark.parametrize("attention", sweeping(["weak", "weak fill"], ["weak"]))
def test_a_weak_mask_hides_nothing(attention):
    report_of(Net(attention), lambda: batches(4))


def test_keys_alone(monkeypatch):
    monkeypatch.setattr(plan, "LEAST_SHARE", 0)
    assert_packed(report_of(Net("added", "convolution"), lambda: batches(8)))


def test_a_batch_of_one():
    assert_packed(report_of(Net("causal", "projected loss"), lambda: batches(8, rows=[1])))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(name, 0.0) for name in ("boolean", "causal", "added"))

    def forward(self, x, mask, target, target_mask):
        encode, decode, cross = self.blocks
        return cross(decode(target, target_mask), mask, encode(x, mask)) * target_mask[..., None]


def test_cross_attention():
    def pairs():
        for (x, mask, _), (target, target_mask, _) in zip(batches(rows=[4]), list(batches(21, rows=[4]))[1:]):
            yield x, mask, target, target_mask

    assert_packed(report_of(Translator(), pairs), grids=2)


class TorchEncoder(nn.Module):
    """Torch's attention puts the positions first, and merges the batch with the heads."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, HEADS, 32, 0.0) for _ in range(2))

    def forward(self, x, mask, labels):
        x = x.transpose(0, 1)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=~mask)
        return (x * mask.T[..., None]).sum(0)


def test_positions_first():
    assert_packed(report_of(TorchEncoder(), lambda: batches(8)))


@pytest.mark.parametrize("how", sweeping(["checkpoints", "memory level"], ["memory level"]))
def test_with_recomputation(how):
    model = Net(checkpoints=how == "checkpoints")
    assert_packed(report_of(model, lambda: batches(4), memory_opt_level=int(how == "memory level")))


def test_second_derivatives():
    def step(net, x, *others):
        net.zero_grad()
        (slope,) = torch.autograd.grad(net(x, *others).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope

    assert_packed(report_of(Net("added"), lambda: batches(3), step, (1e-3, 1e-3)))


def test_dropout_repeats_without_gradients(monkeypatch):
    """Losses that cache gradients run each batch twice from one seed."""
    monkeypatch.setitem(ATTENTIONS, "dropping", functools.partial(F.scaled_dot_product_attention, dropout_p=0.5))
    net, batch = ORTModule(Net("dropping", dropout=0.5)), next(batches())
    torch.manual_seed(0)
    with torch.no_grad():
        first = net(*batch)
    torch.manual_seed(0)
    torch.testing.assert_close(net(*batch), first)
    assert explain(net).rewrites.count("packed_rows") == 2
    assert all(node.input[5] for node in explain(net).graphs[0].graph.node if node.op_type == "Attention")
    assert not torch.allclose(net(*batch), first)


@pytest.mark.parametrize("name", sweeping(["compute", "embedding_sparse", "label_sparse"], ["embedding_sparse"]))
def test_the_optimizers_can_be_turned_off(name):
    reader = "projected loss" if name == "label_sparse" else "mean pool"
    off = {f"enable_{name}_optimizer": False}
    assert "packed_rows" not in report_of(Net(reader=reader), lambda: batches(1), **off).rewrites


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
def test_zero_padding(breaks):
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


def test_explain_names_zero_padding():
    net = ORTModule(Net(reader="every row"))
    x, _, labels = next(batches())
    mask = (torch.arange(x.shape[1]) < 3).expand(len(x), -1).clone()
    (net(x, mask, labels) * mask[..., None]).sum().backward()
    assert "zero_padding=True" in explain(net).advice and "57%" in explain(net).advice
