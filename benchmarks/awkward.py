"""Time eager against ortmodule on models that a compiler has little to offer. Wrapping must not slow them down.

    awkward.py [WORKLOAD ...]

The two take turns on the same batches in one process, under the default fallback policy, so the wrapper is free to
step aside during the warm-up. Each figure is the median over the steps of eager time / wrapper time, for forward and
backward.
"""

import copy
import os
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

from ortmodule import ORTModule

WARM_UP, STEPS = 30, 60


def pinn():
    """Burgers' equation: the loss holds first and second derivatives of the network, taken with create_graph."""
    hidden = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh())]
    model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), *hidden, nn.Linear(64, 1))

    def loss_of(net, inside, start):
        inside = inside.detach().requires_grad_()
        u = net(inside)[:, 0]
        u_x, u_t = torch.autograd.grad(u.sum(), inside, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), inside, create_graph=True)[0][:, 0]
        residual = u_t + u * u_x - 0.01 / torch.pi * u_xx
        return residual.square().mean() + F.mse_loss(net(start)[:, 0], -torch.sin(torch.pi * start[:, 0]))

    return model, lambda: (torch.rand(1024, 2), F.pad(torch.rand(128, 1), (0, 1))), loss_of


class Tagger(nn.Module):
    def __init__(self, layer, packs):
        super().__init__()
        self.packs = packs
        self.words = nn.Embedding(2000, 64)
        self.recurrent = layer(64, 96, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(192, 12)

    def forward(self, words, lengths):
        if not self.packs:
            return self.head(self.recurrent(self.words(words))[0])
        packed = rnn.pack_padded_sequence(self.words(words), lengths, batch_first=True, enforce_sorted=False)
        return self.head(rnn.pad_packed_sequence(self.recurrent(packed)[0], batch_first=True)[0])


def tagger(layer, packs):
    """The sentences' lengths change with each batch."""

    def batch():
        lengths = torch.randint(5, 40, (16,))
        words, tags = (torch.randint(high, (16, int(lengths.max()))) for high in (2000, 12))
        return words, lengths, tags.masked_fill(torch.arange(words.shape[1]) >= lengths[:, None], -100)

    def loss_of(net, words, lengths, tags):
        return F.cross_entropy(net(words, lengths).flatten(0, 1), tags.flatten())

    return Tagger(layer, packs), batch, loss_of


class GraphAttention(nn.Module):
    def __init__(self, inputs, heads, width):
        super().__init__()
        self.project = nn.Linear(inputs, heads * width, bias=False)
        self.of_source, self.of_target = (nn.Parameter(0.1 * torch.randn(heads, width)) for _ in range(2))

    def forward(self, x, edges):
        source, target = edges
        x = self.project(x).unflatten(1, self.of_source.shape)
        scores = F.leaky_relu((x * self.of_source).sum(-1)[source] + (x * self.of_target).sum(-1)[target], 0.2)
        zeros = scores.new_zeros(x.shape[:2])
        top = zeros.scatter_reduce(0, target[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
        weights = (scores - top[target]).exp()
        weights = weights / zeros.index_add(0, target, weights)[target]
        return torch.zeros_like(x).index_add(0, target, weights[..., None] * x[source]).flatten(1)


class NodeClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GraphAttention(64, 8, 8), GraphAttention(64, 1, 7)

    def forward(self, x, edges):
        return self.second(F.elu(self.first(x, edges)), edges)


def graph_attention():
    """Gathers and scatters along the edges of a sampled graph, whose size changes with each batch."""

    def batch():
        nodes, edges = int(torch.randint(1500, 2500, ())), int(torch.randint(8000, 12000, ()))
        return torch.randn(nodes, 64), torch.randint(nodes, (2, edges)), torch.randint(7, (nodes,))

    return NodeClassifier(), batch, lambda net, x, edges, labels: F.cross_entropy(net(x, edges), labels)


WORKLOADS = {
    "pinn": pinn,
    "graph_attention": graph_attention,
    "gru": lambda: tagger(nn.GRU, packs=False),
    "packed_gru": lambda: tagger(nn.GRU, packs=True),
    "packed_lstm": lambda: tagger(nn.LSTM, packs=True),
}


def timed_step(net, loss_of, inputs):
    net.zero_grad()
    start = time.perf_counter()
    loss = loss_of(net, *inputs)
    loss.backward()
    return time.perf_counter() - start, loss.detach()


def speedup(workload):
    torch.manual_seed(0)
    model, batch, loss_of = workload()
    nets, ratios = {"eager": model, "ortmodule": ORTModule(copy.deepcopy(model))}, []
    for step in range(WARM_UP + STEPS):
        inputs, seconds, losses = batch(), {}, {}
        for name in sorted(nets, reverse=step % 2 == 1):  # whichever runs second finds the batch in the cache
            seconds[name], losses[name] = timed_step(nets[name], loss_of, inputs)
        torch.testing.assert_close(losses["ortmodule"], losses["eager"], rtol=1e-3, atol=1e-5)
        ratios.append(seconds["eager"] / seconds["ortmodule"])
    return statistics.median(ratios[WARM_UP:])


def main():
    os.environ.pop("ORTMODULE_FALLBACK_POLICY", None)
    names = sys.argv[1:] or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        sys.exit(f"unknown workload {', '.join(sorted(unknown))}: expected {', '.join(WORKLOADS)}")
    for name in names:
        print(f"{name:<18}{speedup(WORKLOADS[name]):.2f}", flush=True)


if __name__ == "__main__":
    main()
