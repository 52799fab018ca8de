"""Each kind of layer is lowered once, and layers that only look alike stay right."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortmodule import ORTModule, explain
from ortmodule.compiler import pipeline
from ortmodule.compiler.ranges import repeats
from parity import assert_parity, randn, train_step


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.gain, self.act, self.is_causal, self.swaps = 2.0, F.gelu, False, False

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal).transpose(1, 2).flatten(2)
        y = self.act(self.out(mixed)) * self.gain
        return torch.sub(*((y, x) if self.swaps else (x, y)))


class Tower(nn.Module):
    def __init__(self, depth, shown=()):
        super().__init__()
        self.layers, self.shown = nn.ModuleList(Layer() for _ in range(depth)), shown

    def forward(self, x):
        states = [x := layer(x) for layer in self.layers]
        return x, *(states[index] for index in self.shown)


def one_step(net):
    yield train_step(net, randn(2, 5, 8))


@pytest.fixture
def fused(monkeypatch):
    """The number of nodes in each graph that the passes of a layer were given."""
    sizes = []
    monkeypatch.setattr(pipeline, "LAYER", [lambda graph, _: sizes.append(len(graph)), *pipeline.LAYER])
    return sizes


def test_a_deeper_model_lowers_no_more_nodes(fused):
    totals = []
    for depth in (5, 9):
        fused.clear()
        assert_parity(lambda model: ORTModule(model, cache_graphs=False), Tower(depth), one_step)
        totals.append(sum(fused))
    assert 0 < totals[0] == totals[1]


def test_the_kernels_are_those_of_an_uncut_range(monkeypatch, fused):
    def kernels():
        train_step(net := ORTModule(Tower(5), cache_graphs=False), randn(2, 5, 8))
        return sorted(re.findall(r"= (\w+?)_\d+\(", "".join(explain(net).programs))), len(fused)

    cut, pieces = kernels()
    monkeypatch.setattr(repeats, "LEAST_REPEATS", 6)
    whole, total = kernels()
    assert cut == whole and any("fused" in name for name in cut) and total - pieces == 2 < pieces


def test_each_layer_differs_in_one_thing(fused):
    tower = Tower(14, shown=[11])
    tower.layers[1].gain, tower.layers[3].act, tower.layers[5].is_causal = 3.0, F.silu, True
    tower.layers[7].swaps = True
    tower.layers[9].out.weight.requires_grad_(False)
    assert_parity(lambda model: ORTModule(model, cache_graphs=False), tower, one_step, atol=1e-3)
    assert 12 < len(fused) < 2 * 15


@pytest.mark.parametrize("back_from, is_foreseen", [(0, True), (1, False)])
def test_backward_from_the_loss_is_lowered_before_it_is_called(fused, back_from, is_foreseen):
    class WithLoss(Layer):
        def forward(self, x):
            return super().forward(x).square().mean(), self.out(x)

    outputs = ORTModule(WithLoss(), cache_graphs=False)(randn(2, 5, 8))
    fused.clear()
    outputs[back_from].sum().backward()
    assert bool(fused) != is_foreseen
