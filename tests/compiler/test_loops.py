"""Loops over time, and associative scans, are computed for all steps at once."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan

from ortmodule import FallbackWarning, ORTModule, explain
from ortmodule.private.affine_scan import affine_scan
from ortmodule.private.dynamo import loops
from parity import assert_parity, probe_loss, randn, train_step

STEPS, sweep = 10, pytest.mark.sweep


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gates, self.cell = function, nn.Linear(4, 8), nn.GRUCell(4, 4)
        self.decay, self.start = nn.Parameter(torch.rand(4, 3)), nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.function(self, x)


def state_space(m, x):
    state, ys = x.new_zeros(len(x), 4, 3), []
    for t in range(x.shape[1]):
        state = (-m.decay * x[:, t, :, None].square()).exp() * state + x[:, t, :, None] * x[:, t, None, :3]
        ys.append((state @ x[:, t, 1:, None])[:, :, 0])
    return torch.stack(ys, -1), state


def gated_backwards(m, x):
    state, ys = m.start, []
    for step in reversed(x.unbind(1)):
        gate, new = m.gates(step).chunk(2, 1)
        state = (1 - gate.sigmoid()) * state + gate.sigmoid() * new
        ys.append(state.softmax(1).sum(0, keepdim=True) * state)
    return torch.cat(ys[::-1]), torch.stack(ys)


def written_into_a_buffer(m, x):
    out, state = torch.zeros_like(x), x[:, 0]
    out[:, 0] = state
    for t in range(1, x.shape[1]):
        state = x[:, t] - x[:, t - 1] + state * m.start.sigmoid()
        out[:, t] = state
    return out, out[:, 3] * m.start


def not_linear(m, x):
    state, ys, words = x.new_zeros(len(x), 4), [], x.argmax(2)
    for t in range(x.shape[1]):
        ys.append(state := m.cell(F.embedding(words[:, t], m.gates.weight) + x[:, t], state))
    return torch.stack(ys, 1), state


def moving_average(m, x):
    state = 0
    for step in m.gates(x).transpose(0, 1):
        state = 0.9 * state + 0.1 * step
    return [state]


def steps_with_hooks(net):
    for rows in (3, 2):
        net.zero_grad()
        results = net(x := randn(rows, STEPS, 4).requires_grad_())
        for y in results:
            y.retain_grad()
        probe_loss(results).backward()
        yield results, x.grad, [(y.grad, y.stride()) for y in results]


@pytest.mark.parametrize(
    ("function", "scans"),
    [
        (state_space, 1),
        (gated_backwards, 1),
        (written_into_a_buffer, 1),
        pytest.param(moving_average, 1, marks=sweep),
        pytest.param(not_linear, 0, marks=sweep),
    ],
)
def test_a_loop_is_rolled_up(wrap, function, scans):
    report = explain(assert_parity(wrap, Model(function), steps_with_hooks))
    assert report.rewrites.count("linear_scan") == scans and "rolled_line" in report.rewrites
    operators = [node.op_type for node in report.graphs[0].graph.node]
    assert operators.count("SliceGrad") < STEPS and (not scans or operators.count("Mul") < 3 * STEPS)


def test_a_step_that_gets_no_gradient_stays_out(wrap):
    def function(m, x):
        first, *others, last = (step.sqrt() for step in x.unbind(1))
        return sum(others) * m.start * first.detach().exp(), last

    def run(net):
        x = randn(3, STEPS, 4).abs().index_fill(1, torch.tensor([0, STEPS - 1]), 0).requires_grad_()
        probe_loss(net(x)[0]).backward()
        yield x.grad

    assert "rolled_line" in explain(assert_parity(wrap, Model(function), run)).rewrites


def test_the_steps_own_losses_go_backward_one_by_one(wrap):
    def run(net):
        for loss in net(randn(3, STEPS, 4)):
            loss.backward()
            yield loss

    assert_parity(wrap, Model(lambda m, x: [(x[:, t] * m.start).sin().sum() for t in range(STEPS)]), run)


@sweep
def test_large_states_are_computed_again(wrap):
    def function(m, x):
        gates, terms = (-m.decay * x[..., None].square()).exp(), x[..., None] * x[..., None, :3]
        return (associative_scan(affine, (gates, terms), 1, combine_mode="generic")[1] * x[..., None, 1:]).sum(-1)

    (graph,) = explain(assert_parity(wrap, Model(function), lambda net: [train_step(net, randn(2000, 4, 4))])).graphs
    assert [node.op_type for node in graph.graph.node].count("LinearScan") == 2


@sweep
def test_a_second_derivative(wrap):
    def run(net):
        x = randn(2, STEPS, 4).requires_grad_()
        (slope,) = torch.autograd.grad(probe_loss(net(x)), x, create_graph=True)
        slope.square().sum().backward()
        yield slope, x.grad

    assert_parity(wrap, Model(gated_backwards), run, atol=1e-4)


def running(m, x):
    return summed(m.gates(x), m.cell).sin()


def summed(x, cell):
    state = x[:, 0, :4]
    for t in range(x.shape[1]):
        state = state.tanh() + x[:, t, 4:]
    return cell(state)


@pytest.mark.may_fall_back
@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"MOST_LENGTHS": 1}, "length keeps changing"),
        pytest.param({"MOST_TURNS": 8, "MOST_OPERATIONS": 0}, "too long", marks=sweep),
    ],
)
def test_unrolling_has_a_limit(wrap, limits, reason):
    counts = []

    def run(net):
        for length in (8, 9, 10, 11, 8):
            yield train_step(net, randn(2, length, 4))
            counts.extend([len(explain(net).compilations)] if isinstance(net, wrap) else [])

    with mock.patch.multiple(loops, **limits), pytest.warns(FallbackWarning, match=reason):
        net = assert_parity(wrap, Model(running), run)
    assert counts[0] == 1 and len(set(counts[1:])) == 1 and len(explain(net).fallbacks) == 1


@sweep
def test_without_fallback_every_loop_is_unrolled(wrap):
    with mock.patch.multiple(loops, MOST_TURNS=0, MOST_OPERATIONS=0):
        net = assert_parity(wrap, Model(running), lambda net: [train_step(net, randn(2, 9, 4))])
    assert len(explain(net).graphs) == 1


def affine(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


def affine_swapped(left, right):
    return torch.addcmul(right[0], left[0], right[1]), right[1] * left[1]


def with_the_earlier_gate(left, right):
    return left[0] * right[0], left[0] * right[1] + left[1]


@pytest.mark.parametrize(
    ("combine", "reverse", "is_ours"),
    [
        (affine, False, True),
        pytest.param(affine_swapped, True, True, marks=sweep),
        pytest.param(with_the_earlier_gate, False, False, marks=sweep),
    ],
)
def test_an_associative_scan(wrap, combine, reverse, is_ours):
    def function(m, x):
        return associative_scan(combine, m.gates(x).tanh().chunk(2, 2), 1, reverse=reverse, combine_mode="generic")

    def run(net):
        for length in (5, 8, 3) if is_ours else (3,):
            yield train_step(net, randn(2, length, 4))

    (graph,) = explain(assert_parity(wrap, Model(function), run)).graphs
    assert ("LinearScan" in [node.op_type for node in graph.graph.node]) == is_ours


@pytest.mark.parametrize("reverse", [False, True])
def test_the_scan_of_a_graph_that_steps_aside(reverse):
    pair = randn(3, 5, 1), randn(3, 5, 2)
    expected = [[x[:, -1 if reverse else 0] for x in pair]]
    for t in range(3, -1, -1) if reverse else range(1, 5):
        expected.append(affine(expected[-1], [x[:, t] for x in pair]))
    expected = [torch.stack(parts[:: -1 if reverse else 1], 1) for parts in zip(*expected)]
    torch.testing.assert_close([*affine_scan(*pair, 1, reverse)], expected)


def test_what_is_written_and_then_overwritten_gets_a_gradient_of_zeros():
    def overwritten(m, x):
        out = m.start.expand_as(x).clone()
        for t in range(x.shape[1]):
            out[:, t] = x[:, t] * m.decay[:, 0]
        return out

    assert_parity(ORTModule, Model(overwritten), lambda net: [train_step(net, randn(2, STEPS, 4))])
