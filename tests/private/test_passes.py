"""An autograd.Function that ends the graph has a graph for each of its passes."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from ortmodule import ORTModule, explain
from ortmodule.private.dynamo import passes
from parity import assert_parity, probe_loss, randint, randn, train_step
from small_models import Program


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(passes, "LEAST_ELEMENTS", 0)


def graphs_of(forward, run, **tolerances):
    """How many graphs without gradients there are, after a run that matches eager's."""
    wrappers = []
    assert_parity(lambda net: wrappers.append(ORTModule(net)) or wrappers[0], Program(forward), run, **tolerances)
    return sum(all(node.op_type != "YieldOp" for node in each.graph.node) for each in explain(wrappers[0]).graphs)


def two_steps(net):
    for _ in range(2):
        yield train_step(net, randn(4, 6))


class ChunkedLogSumExp(torch.autograd.Function):
    """Of `x @ weight.T`, in tiles of sixteen rows and five columns; with the mean logit."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.set_materialize_grads(False)
        total, mean, buffer = x.new_zeros(len(x)), x.new_zeros(len(x)), x.new_empty(min(len(x), 16), 5)
        for top in range(0, len(x), 16):
            rows = x[top : min(top + 16, len(x))]
            for left in range(0, len(weight), 5):
                tile = buffer[: len(rows), : len(weight[left : left + 5])]
                torch.mm(rows, weight[left : left + 5].t(), out=tile)
                total[top : top + len(rows)].add_(tile.exp().sum(1))
                mean[top : top + len(rows)] += tile.sum(1) / len(weight)
        ctx.save_for_backward(x, weight, total)
        best = mean > 0
        ctx.mark_non_differentiable(best)
        return total.log(), mean, best, None

    @staticmethod
    def backward(ctx, d_total, d_mean, *_):
        x, weight, total = ctx.saved_tensors
        dx, dweight = torch.zeros_like(x), torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for left in range(0, len(weight), 5):
            part = weight[left : left + 5]
            dz = torch.zeros(len(x), len(part))
            if d_total is not None:
                dz += (x @ part.t()).exp() * (d_total / total)[:, None]
            if d_mean is not None:
                dz += d_mean[:, None] / len(weight)
            dx.addmm_(dz, part)
            if dweight is not None:
                dweight[left : left + 5].addmm_(dz.t(), x)
        return dx, dweight


def chunked(m, x):
    return ChunkedLogSumExp.apply(x, m.body.weight)[:3]


def test_each_set_of_gradients_has_its_backward():
    def run(net):
        for used in ([0], [1], [0, 1], [0]):
            outputs = net(x := randn(20, 6).requires_grad_())
            probe_loss([outputs[index] for index in used]).backward()
            yield outputs, x.grad

    assert graphs_of(chunked, run) == 1 + 3


def test_lengths_with_as_many_chunks_share_their_graphs():
    def run(net):
        for rows in range(19, 30):
            yield train_step(net, randn(rows, 6))

    assert graphs_of(chunked, run) == 1 + 2


def test_compilations_are_bounded(monkeypatch):
    monkeypatch.setattr(passes, "MAX_COMPILATIONS", 1)

    def run(net):
        for rows in (4, 20, 40, 4):
            yield train_step(net, randn(rows, 6))

    assert graphs_of(chunked, run) == 2


def test_small_calls_stay_in_eager(monkeypatch):
    monkeypatch.setattr(passes, "LEAST_ELEMENTS", 1000)
    assert graphs_of(chunked, two_steps) == 0


def scaled_by(owner):
    class Scaled(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x, owner_of_call, power=2):
            ctx.owner, ctx.scratch = owner_of_call, x.cos()
            ctx.save_for_backward(y := x.sin() ** power)
            return y * owner["gain"]

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        @torch.autograd.function.once_differentiable
        def backward(ctx, dy):
            ctx.owner["calls"] += 1
            dx = dy * ctx.owner["gain"] * ctx.scratch * ctx.saved_tensors[0]
            del ctx.scratch
            return dx, None

    return Scaled


def test_backward_sees_and_changes_python_as_it_then_is():
    owner = {}
    function = scaled_by(owner)

    def run(net):
        owner["calls"] = 0
        for gain in (3, -1, 5):
            owner["gain"] = 1
            output = net(randn(4, 6))
            node, owner["gain"] = output.grad_fn, gain
            assert node.owner is owner
            output.mul_(2).sum().backward()
            yield output, owner["calls"], hasattr(node, "scratch")

    assert graphs_of(lambda m, x: function.apply(m.body(x), owner), run) >= 2


class Recomputed(torch.autograd.Function):
    """Backward draws forward's random numbers again, in eager."""

    @staticmethod
    def forward(ctx, x, state):
        ctx.set_materialize_grads(False)
        ctx.state = state
        return F.dropout(x, 0.5)

    @staticmethod
    def backward(ctx, dy):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(ctx.state)
            return F.dropout(dy, 0.5), None


def test_pass_draws_eagers_random_numbers():
    def run(net):
        x = randn(40, 6)
        torch.manual_seed(3)
        yield train_step(net, x)

    assert graphs_of(lambda m, x: Recomputed.apply(m.body(x), torch.get_rng_state()), run) == 1


def remember(ctx, x):
    ctx.save_for_backward(x)


class Uncapturable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.largest = x.max().item()
        return x / ctx.largest

    @staticmethod
    def backward(ctx, dy):
        return dy * 2 if dy.sum() > ctx.largest else dy * 3


class HandsOnItsContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        remember(ctx, x)
        return x * isinstance(ctx, torch.autograd.function.FunctionCtx)

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0]


@pytest.mark.parametrize("function", [Uncapturable, HandsOnItsContext])
def test_pass_that_is_no_single_graph_runs_in_eager(function):
    assert graphs_of(lambda m, x: function.apply(m.body(x)), two_steps) == 0


def test_second_and_batched_derivatives_and_checkpoints():
    def run(net):
        x = randn(4, 6).requires_grad_()
        (slope,) = torch.autograd.grad(net(x)[0].sum(), x, create_graph=True)
        yield slope.square().sum().backward(), x.grad
        yield torch.autograd.functional.jacobian(lambda x: net(x).exp(), x, vectorize=True)
        yield checkpoint(net, x, use_reentrant=False).sum().backward(), x.grad

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, dy):
            return 3 * dy * ctx.saved_tensors[0] ** 2

    assert graphs_of(lambda m, x: Cube.apply(m.body(x)), run) >= 2


def test_errors_are_eagers():
    net, x = ORTModule(Program(chunked)), randn(4, 6)
    loss = net(x)[0].sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        net(randn(4, 7))


def test_call_holds_nothing_after_its_result_is_dropped_and_outlives_the_wrapper():
    model, x = Program(chunked), randn(4, 6)
    net, seen = ORTModule(model), weakref.ref(x)
    net(x)
    gc.collect()
    gc.disable()
    try:
        net(x)
        del x
        assert seen() is None
    finally:
        gc.enable()
    ours, eagers = (each(torch.ones(4, 6))[0].sum() for each in (net, model))
    del net
    gc.collect()
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.body.weight) for loss in (ours, eagers)))


def test_trls_chunked_loss_under_autocast():
    function = pytest.importorskip("trl.kernels.chunked_logprob").ChunkedLogProbFunction
    options = 0.7, 5, None, 1.0, ("log_probs", "entropy", "is_top1"), None, None

    def run(net):
        for rows in (9, 10, 11):
            with torch.autocast("cpu", torch.bfloat16):
                outputs = net(randn(rows, 6), randint(8, rows))
            yield outputs, outputs[0].mean().backward()

    def forward(m, x, labels):
        return function.apply(x, m.body.weight, None, labels, *options)

    assert graphs_of(forward, run) == 1 + 2
