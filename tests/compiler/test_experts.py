"""A mixture of experts is one graph, however its tokens are routed."""

import pytest
import torch
from torch import nn

from mixtures import mixture
from ortmodule import explain
from parity import assert_parity, probe_loss, randn, train_step


class Mixture(nn.Module):
    def __init__(self, experts=6, width=8, hidden=16):
        super().__init__()
        shapes = (experts, width), (experts, hidden, width), (experts, width, hidden)
        self.router, self.up, self.down = (nn.Parameter(torch.randn(shape) / 3) for shape in shapes)

    def forward(self, x, keep=None):
        y = mixture(x, self.router, self.up, self.down)
        return y if keep is None else y * keep[:, None]


def test_routing_compiles_nothing(wrap):
    def run(net):
        for x in (randn(11, 8), randn(40, 8), randn(1, 8).repeat(5, 1)):  # the last leaves four experts idle
            yield train_step(net, x.requires_grad_()), x.grad

    report = explain(assert_parity(wrap, Mixture(), run))
    assert len(report.graphs) == 1
    assert report.rewrites.count("grouped_product") == 2 and report.rewrites.count("weighted_experts") == 1
    assert "Copy" not in {node.op_type for node in report.graphs[0].graph.node}  # eager saves the weights too


def test_backward_skips_the_rows_of_masked_tokens(wrap):
    def run(net):
        for kept in (7, 0, 20):
            x = randn(20, 8).requires_grad_()
            yield train_step(net, x, torch.arange(20) < kept), x.grad

    assert explain(assert_parity(wrap, Mixture(), run)).skipped.skipped


def test_frozen_experts_and_a_second_derivative(wrap):
    model = Mixture()
    model.up.requires_grad_(False)

    def run(net):
        x = randn(9, 8).requires_grad_()
        (slope,) = torch.autograd.grad(probe_loss(net(x)), x, create_graph=True)
        slope.square().sum().backward()
        yield slope, x.grad

    with pytest.MonkeyPatch.context() as patch:  # Transformers' operator has no second derivative
        patch.setattr("mixtures.grouped_mm", differentiable_in_eager)
        assert_parity(wrap, model, run)


def differentiable_in_eager(x, weights, ends):
    if torch.compiler.is_compiling():
        return torch.ops.transformers.grouped_mm_fallback(x, weights, ends)
    return torch.cat([rows @ weight for rows, weight in zip(x.tensor_split(ends.tolist()), weights)])


@pytest.mark.sweep
def test_torchs_own_operator(wrap):
    def run(net):
        yield train_step(net, randn(11, 8).bfloat16())

    net = assert_parity(wrap, Mixture().bfloat16(), run, rtol=0.03, atol=0.02)
    assert explain(net).rewrites.count("grouped_product") == 2
