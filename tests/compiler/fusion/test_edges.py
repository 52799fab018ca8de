"""Gathers and scatters along the edges of a graph run in one kernel, and give what eager gives."""

import functools

import pytest
import torch
from torch import nn

from ortmodule import ORTModule, explain
from ortmodule_kernels import edges
from parity import assert_parity, probe_loss, randint, randn, train_step


def per_element(index, like):
    return index.view(-1, *[1] * (like.dim() - 1)).expand_as(like)


TAKES = {"index": lambda x, i: x[i], "index_select": lambda x, i: x.index_select(0, i)}
PUTS = {
    "index_add": lambda x, i, m: torch.zeros_like(x).index_add(0, i, m),
    "index_add_ to a base": lambda x, i, m: x.sin().index_add_(-x.dim(), i, m),
    "index_put": lambda x, i, m: torch.zeros_like(x).index_put((i,), m, accumulate=True),
    "scatter_add_": lambda x, i, m: x.new_zeros(x.shape).scatter_add_(0, per_element(i, m), m),
    "scatter_reduce": lambda x, i, m: x.new_zeros(x.shape).scatter_reduce(
        0, per_element(i, m), m, "sum", include_self=False
    ),
}
NEAR_MISSES = {
    "alpha": lambda x, i, m: x.index_add(0, i, m, alpha=2),
    "mean": lambda x, i, m: x.scatter_reduce(0, per_element(i, m), m, "mean"),
    "base left out": lambda x, i, m: x.scatter_reduce(0, per_element(i, m), m, "sum", include_self=False),
    "an index for each element": lambda x, i, m: x.scatter_add(0, (per_element(i, m) + (m > 0)) % len(x), m),
    "fewer columns": lambda x, i, m: x.scatter_add(0, i[:, None], m[:, :1]),
    "broadcast": lambda x, i, m: x.index_put((i,), m[:, :1], accumulate=True),
}


class Layer(nn.Module):
    def __init__(self, take, put, row=(3,)):
        super().__init__()
        self.take, self.put, self.scale = take, put, nn.Parameter(torch.randn(row))

    def forward(self, x, pairs, weight=None):
        x = x * self.scale
        messages = self.take(x, pairs[0])
        return self.put(x, pairs[1], messages if weight is None else weight * messages)


@pytest.fixture
def native(monkeypatch):
    """For each call of a C++ kernel, whether it did the work."""
    calls = []

    def watched(function, *arguments):
        calls.append((out := function(*arguments)) is not None)
        return out

    for name in ("propagate", "edge_dots"):
        monkeypatch.setattr(edges, name, functools.partial(watched, getattr(edges, name)))
    return calls


def check(model, row=(3,), weight=None, sizes=((5, 12),), low=0):
    """Gives the rewrites."""
    rewrites = []

    def run(net):
        for nodes, count in sizes:
            x, pairs = randn(nodes, *row).requires_grad_(), (randint(nodes - low, count, 2) + low).t()
            weights = [] if weight is None else [randn(count, *weight).requires_grad_()]
            yield train_step(net, x, pairs, *weights), x.grad, [w.grad for w in weights]
        rewrites.extend(explain(net).rewrites if isinstance(net, ORTModule) else ())

    assert_parity(ORTModule, model, run, atol=1e-4)
    return set(rewrites)


@pytest.mark.parametrize("take", TAKES)
@pytest.mark.parametrize("put", PUTS)
def test_each_spelling_is_one_kernel(take, put, native):
    assert check(Layer(TAKES[take], PUTS[put]), weight=(1,)) == {"message_passing"}
    assert native == [True] * 3


@pytest.mark.parametrize(
    ("row", "weight"), [((), ()), ((4,), None), ((3, 8), (3, 1)), ((2, 16), (1, 1)), ((37,), (1,)), ((2, 5), (2, 5))]
)
def test_rows_and_weights_at_changing_sizes(row, weight, native):
    model = Layer(TAKES["index"], PUTS["index_add"], row)
    assert check(model, row, weight, sizes=[(5, 12), (7, 3), (901, 6000)]) == {"message_passing"}
    assert native and all(native)


def test_a_weight_that_is_not_by_head_stays_outside():
    model = Layer(TAKES["index"], PUTS["index_add"], (2, 5))
    assert check(model, (2, 5), (1, 5)) == {"gather_rows", "scatter_rows"}


@pytest.mark.parametrize("put", NEAR_MISSES)
def test_near_misses(put):
    assert check(Layer(TAKES["index"], NEAR_MISSES[put])) == {"gather_rows"}


def test_negative_indices_and_no_edges_are_left_to_torch(native):
    assert check(Layer(TAKES["index"], PUTS["index_put"]), weight=(1,), sizes=[(5, 12), (5, 0)], low=-5)
    assert native and not any(native)


@pytest.mark.parametrize(("take", "put"), [("index", "index_add"), ("index_select", "scatter_add_")])
@pytest.mark.parametrize("pairs", [[[0, 5], [0, 1]], [[0, 1], [0, 5]], [[0, 1], [0, -1]], [[0, -6], [0, 1]]])
def test_a_bad_index_raises_eagers_error(take, put, pairs):
    model, arguments = Layer(TAKES[take], PUTS[put]), (randn(5, 3), torch.tensor(pairs))
    with pytest.raises((IndexError, RuntimeError)) as expected:
        model(*arguments)
    with pytest.raises(expected.type) as found:
        ORTModule(model)(*arguments)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("take", TAKES)
def test_forces(take):
    def run(net):
        x, weight = randn(5, 3).requires_grad_(), randn(12, 1).requires_grad_()
        energy = net(x, randint(5, 2, 12), weight).square().sum()
        forces = torch.autograd.grad(energy, (x, weight), create_graph=True)
        probe_loss(forces).backward()
        yield forces, x.grad, weight.grad

    assert_parity(ORTModule, Layer(TAKES[take], PUTS["scatter_add_"]), run)
