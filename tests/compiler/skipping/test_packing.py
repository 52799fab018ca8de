"""Packed rows give eager's results for any mask, and are used just where the graph proves that they may be."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortmodule import ORTModule, explain
from ortmodule.compiler.packing import plan
from padded_models import ATTENTIONS, HEADS, READERS, READERS_OF_PADDING, WIDTH, Block, Net, batches
from parity import assert_parity, train_step

pytestmark = pytest.mark.usefixtures("pack_at_any_size")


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


def test_dropout_repeats_with_a_trained_mask():
    net, batch = ORTModule(Net(reader="trained mask", dropout=0.5)), next(batches())
    torch.manual_seed(0)
    with torch.no_grad():
        first = net(*batch)
    torch.manual_seed(0)
    torch.testing.assert_close(net(*batch), first)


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
