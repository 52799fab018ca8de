"""What may happen between forward and the end of backward: checkpoints, optimizers and other writes."""

import contextlib
import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ortmodule import ORTModule, explain
from ortmodule.executor import steps
from parity import assert_parity, probe_loss, randint, randn
from small_models import Program

recomputed = functools.partial(checkpoint, use_reentrant=False)
autocast = functools.partial(torch.autocast, "cpu", dtype=torch.bfloat16)


class Wide(nn.Module):
    """At 1024 rows, backward computes the activation again; at fewer, or with a symbolic size, it is saved."""

    def __init__(self, middle=F.gelu):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)
        self.middle = middle

    def forward(self, x):
        return self.last(self.middle(self.norm(self.first(x))))


# Checkpoints around the wrapper


def with_a_break(x):
    x = F.gelu(x)
    torch._dynamo.graph_break()
    return x.sin()


def keeping_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.addmm.default])


AROUND = {
    "plain": recomputed,
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "selective": functools.partial(recomputed, context_fn=keeping_products),
    "nested": lambda net, x: recomputed(lambda x: recomputed(net, x.cos()).sin(), x),
    "twice": lambda net, x: recomputed(lambda x: net(net(x).tanh()), x),
}


@pytest.mark.parametrize(
    ("around", "middle"), [*((name, F.gelu) for name in AROUND), ("plain", with_a_break), ("twice", F.mish)]
)
def test_checkpoint_at_two_sizes_before_one_backward(wrap, around, middle):
    def run(net):
        for _ in range(2):
            inputs = [randn(rows, 64).requires_grad_() for rows in (1024, 100)]
            loss = probe_loss([AROUND[around](net, x) for x in inputs])
            if around != "selective":  # which allows one backward only
                loss.backward(retain_graph=True)
            loss.backward()
            yield [x.grad for x in inputs]

    assert_parity(wrap, Wide(middle), run)


def test_checkpoint_whose_second_run_finds_other_python_state(wrap):
    class Counting(Wide):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    def run(net):
        yield probe_loss([recomputed(net, randn(rows, 64)) for rows in (1024, 100)]).backward()

    assert_parity(wrap, Counting(), run)


@pytest.mark.parametrize("around", ["plain", "reentrant"])
def test_checkpoint_keeps_the_dropout_mask_when_the_graph_changes(around):
    net = ORTModule(nn.Sequential(nn.Dropout(), nn.PReLU()))
    inputs = [torch.rand(rows, 64).add(1).requires_grad_() for rows in (1024, 100)]
    outputs = [AROUND[around](net, x) for x in inputs]
    sum(y.sum() for y in outputs).backward()
    torch.testing.assert_close([x.grad * x for x in inputs], outputs)


def test_checkpoint_repeats_the_writes_that_eager_repeats(wrap):
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(6, 4), nn.Mish(), nn.BatchNorm1d(4))
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            y = self.layers(x)
            self.total.add_(y.detach().amax(0))
            return y

    assert_parity(wrap, Tracking(), lambda net: [probe_loss(recomputed(net, randn(5, 6))).backward()])


def test_checkpoint_frees_what_forward_saves_and_runs_it_once_more(monkeypatch):
    saved, run_forward = [], steps._run_forward

    def watched(step, inputs):
        values = run_forward(step, inputs)
        own = [x for x in values.values() if isinstance(x, torch.Tensor) and x.shape == (8, 64)]
        saved.append([weakref.ref(x) for x in own])
        return values

    monkeypatch.setattr(steps, "_run_forward", watched)
    loss = recomputed(ORTModule(Wide(F.mish)), randn(8, 64)).sum()
    assert sum(x() is not None for x in saved[0]) <= 1 < len(saved[0])  # the input
    loss.backward()
    assert len(saved) == 2


# Optimizers inside backward


@pytest.fixture
def many_stages(monkeypatch):
    """As under DistributedDataParallel."""
    monkeypatch.setattr("ortmodule.compiler.training.stages.SMALLEST_STAGE", 0)


def left_operands(m, x):
    return m.head.weight @ torch.tanh(m.body.weight @ x.T)


def two_results(m, x):
    hidden = m.body(x).sin()
    return hidden, m.head(hidden), m.head(hidden.cos() * m.body.bias)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("model", "shape", "level"),
    [
        (lambda: Program(left_operands), (4, 6), 0),
        (lambda: Program(two_results), (4, 6), 0),
        (Wide, (1024, 64), 0),
        (lambda: nn.Sequential(Wide(), Wide(), Wide()), (4, 64), 1),
    ],
    ids=["left_operands", "two_results", "norm", "blocks"],
)
def test_optimizer_steps_inside_backward(many_stages, model, shape, level, fused):
    def run(net):
        optimizers = {weight: torch.optim.SGD([weight], lr=1.0, fused=fused) for weight in net.parameters()}
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
        x = randn(*shape).requires_grad_()
        yield probe_loss(net(x)).backward(), x.grad

    assert_parity(functools.partial(ORTModule, memory_opt_level=level), model(), run)


# Writes before backward


def overwrite(*tensors):
    with torch.no_grad():
        for x in tensors:
            x.copy_(x.flip(-1) if x.dtype in (torch.bool, torch.int64) else x * 2 + 1)


@pytest.mark.parametrize("context", [contextlib.nullcontext, save_on_cpu])
@pytest.mark.parametrize("level", [0, 1])
def test_biases_changed_before_backward(context, level):
    def run(net):
        with context():
            output = net(randn(1024, 64))
        overwrite(*(layer.bias for block in net for layer in (block.first, block.last)))
        yield probe_loss(output).backward()

    assert_parity(functools.partial(ORTModule, memory_opt_level=level), nn.Sequential(Wide(), Wide()), run)


def test_norm_changed_unseen_before_backward(wrap):
    """Eager reads the new weight for the norm's own gradient, and the old result for the next layer's."""

    def run(net):
        output = net(randn(1024, 64))
        overwrite(net.norm.weight.data, net.norm.bias.data)
        yield probe_loss(output).backward()

    assert_parity(wrap, Wide(), run)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.body, self.head = nn.Conv2d(2, 4, 3), nn.Linear(16, 16), nn.Linear(16, 1024)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.body(self.image(x).flatten(1)).tanh()), labels)


@pytest.mark.parametrize("context", [contextlib.nullcontext, save_on_cpu])
def test_weights_and_input_changed_after_autocast_has_copied_them(wrap, context):
    def run(net):
        x = randn(8, 2, 4, 4).requires_grad_()
        with context(), autocast():
            loss = net(x, randint(1024, 8))
        overwrite(x, *net.parameters())
        yield loss.backward(), x.grad

    assert_parity(wrap, Classifier(), run, rtol=0.05, atol=0.004)


def test_bias_of_a_fused_loss_changed_before_backward(wrap):
    def run(net):
        loss = net(randn(8, 2, 4, 4), randint(1024, 8))
        overwrite(net.head.bias)
        yield loss.backward()

    assert_parity(wrap, Classifier(), run)


@pytest.mark.parametrize("context", [contextlib.nullcontext, save_on_cpu])
def test_masks_and_result_of_attention_changed_before_backward(context):
    class Attention(nn.Linear):
        def __init__(self):
            super().__init__(8, 24)
            self.register_buffer("distances", torch.randn(16, 16))

        def forward(self, x, mask):
            q, k, v = super().forward(x).chunk(3, -1)
            return (q @ k.mT + self.distances[:5, :5]).masked_fill(~mask, -1e4).softmax(-1) @ v

    def run(net):
        mask = torch.tensor([True, True, False, True, False])
        with context():
            output = net(randn(2, 2, 5, 8), mask)
        overwrite(mask, net.distances)
        yield probe_loss(output.mul_(2)).backward()
        assert not isinstance(net, ORTModule) or "attention" in explain(net).rewrites

    assert_parity(ORTModule, Attention(), run)


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), lr=1e-3, fused=True).step()


@pytest.mark.parametrize("write", [fused_step, lambda model: next(model.parameters()).data.mul_(1.01)])
@pytest.mark.parametrize(("recurrent", "hooks"), [(False, contextlib.nullcontext), (True, save_on_cpu)])
def test_a_replay_after_a_write_that_bumps_no_version_is_refused(wrap, write, recurrent, hooks):
    model = nn.GRU(4, 3) if recurrent else nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    x = randn(5, 4).requires_grad_()
    with hooks():
        y = wrap(model)(x)[0]
    torch.autograd.grad(y.sum(), x, create_graph=True)
    write(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_a_replay_after_a_write_that_changes_no_activation(wrap):
    def run(net):
        x = randn(5, 4).requires_grad_()
        y = net(x)
        net[2].weight.data.mul_(2)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        slope.square().sum().backward()
        yield slope, x.grad

    assert_parity(wrap, nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), run)
