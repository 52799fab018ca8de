"""What autograd does for an eager model, it does for a wrapped one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity import assert_parity, probe_loss, randint, randn, train_step
from small_models import Mlp, Program, conv_net, three_steps


def test_two_forwards_before_one_backward(wrap):
    """The user encodes two views with the same network and backpropagates their distance."""

    def run(net):
        for _ in range(2):
            net.zero_grad()
            left, right = net(randn(4, 6)), net(randn(4, 6))
            F.mse_loss(left, 2 * right).backward()
            yield left, right

    assert_parity(wrap, Mlp(), run)


def test_retain_graph_starts_mid_training(wrap):
    """After a plain step the user starts to balance two losses by their gradient norms."""

    def run(net):
        yield train_step(net, randn(4, 6))
        for _ in range(2):
            net.zero_grad()
            output = net(randn(4, 6))
            main, extra = probe_loss(output), output.square().mean()
            (main_grad,) = torch.autograd.grad(main, net.head.weight, retain_graph=True)
            (extra_grad,) = torch.autograd.grad(extra, net.head.weight, retain_graph=True)
            (main + extra * main_grad.norm() / extra_grad.norm()).backward()
            yield main_grad, extra_grad

    assert_parity(wrap, Mlp(), run)


def test_gradient_penalty(wrap):
    """The user adds the norm of the input gradient to the loss, which needs double backward."""

    def run(net):
        for _ in range(2):
            net.zero_grad()
            x = randn(4, 6).requires_grad_()
            score = net(x).sum()
            (slope,) = torch.autograd.grad(score, x, create_graph=True)
            (score + 10 * slope.square().sum()).backward()
            yield slope

    assert_parity(wrap, Mlp(), run)


def test_custom_function_reverses_gradient(wrap):
    """The model uses an autograd.Function whose backward is not the derivative of its forward."""

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, strength, x, label):
            ctx.strength = strength
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return None, -ctx.strength * grad, None

    class DomainAdversary(Mlp):
        def forward(self, x):
            return self.head(Reverse.apply(0.3, self.features(x), "domain"))

    assert_parity(wrap, DomainAdversary(), three_steps(4, 6))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        y = x**3 * gain
        ctx.save_for_backward(x, gain, y)
        order = x.argmax(-1)
        ctx.mark_non_differentiable(order)
        return y, order

    @staticmethod
    def backward(ctx, dy, _):
        x, gain, y = ctx.saved_tensors
        return 3 * x**2 * gain * dy / x.shape[0], (y * dy).sum(0)


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, dy):
        dx = dy.clone()
        dx[ctx.saved_tensors[0].abs() > 0.5] = 0
        return dx


class Constant(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return torch.ones_like(dy)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, dy):
        return dy * 5


def inner_no_grad(m, x):
    with torch.no_grad():
        target = m.features(x + 1)
        with torch.enable_grad():
            bias = m.head.bias * 2
    return m.head(m.features(x) - target) + bias, target


def hooked_inside(m, x):
    hidden = m.features(x)
    hidden.register_hook(lambda gradient: gradient * 3)
    return m.head(hidden)


def force_from_energy(m, x):
    x = x.clone().requires_grad_()
    (force,) = torch.autograd.grad(m.head(m.features(x)).sum(), x, create_graph=True)
    return force


def hidden_starts_requiring_grad(m, x):
    hidden = x.sin()
    hidden.requires_grad_()
    return hidden.cos(), m.features(hidden)


def teacher(m, x):
    with torch.inference_mode():
        target = m.body(x)
    return m.body(x) * target.clone()


FORWARDS = {
    "inner inference_mode": teacher,
    "custom function": lambda m, x: Cube.apply(m.features(x), m.body.bias),
    "straight through": lambda m, x: m.head(RoundThrough.apply(m.body(x))),
    "constant backward": lambda m, x: m.head(Constant.apply(m.body(x))),
    "dirty input": lambda m, x: m.head(Doubled.apply(m.body(x))),
    "detach": lambda m, x: (m.head(m.features(x).detach()), m.features(x).data),
    "inner no_grad": inner_no_grad,
    "hook inside": hooked_inside,
    "grad inside": force_from_energy,
    "requires_grad_ inside": hidden_starts_requiring_grad,
    "only the shape is used": lambda m, x: m.features(x) + torch.zeros_like(m.head.weight[0]) * m.head.bias.argmax(),
    "checkpoint": lambda m, x: m.head(checkpoint(m.features, x, use_reentrant=False)),
    "reentrant checkpoint": lambda m, x: checkpoint(m.head, m.features(x), use_reentrant=True),
    "reentrant checkpoint, no input to train": lambda m, x: m.head(checkpoint(m.features, x, use_reentrant=True)),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", FORWARDS)
def test_gradients_are_steered_as_in_eager(wrap, name):
    def run(net):
        for rows in (4, 5):
            yield train_step(net, randn(rows, 6))

    assert_parity(wrap, Program(FORWARDS[name]), run)


def test_checkpoint_saves_less(wrap):
    def saved_elements(forward):
        sizes = []
        net = wrap(Program(forward))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            net(torch.randn(512, 6)).sum().backward()
        return sum(sizes)

    def block(m, x):
        for _ in range(4):
            x = m.features(x) @ m.body.weight
        return x

    assert saved_elements(lambda m, x: checkpoint(block, m, x, use_reentrant=False)) < saved_elements(block) / 3


def hidden_and_logits(m, x):
    hidden = m.features(x)
    return hidden, m.head(hidden)


def test_output_that_the_model_also_reads_gets_its_whole_gradient(wrap):
    def run(net):
        hidden, logits = net(randn(4, 6))
        yield torch.autograd.grad(probe_loss(logits), hidden, retain_graph=True)
        hidden.retain_grad()
        hidden.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        probe_loss((hidden, logits)).backward()
        yield hidden.grad

    assert_parity(wrap, Program(hidden_and_logits), run)


def test_parameters_behind_an_unused_output_get_none(wrap):
    def run(net):
        net.head.weight.register_hook(lambda gradient: gradient * 2)
        for used in (0, 1, 0):
            net.zero_grad()
            probe_loss(net(randn(4, 6))[used]).backward()
            yield None

    assert_parity(wrap, Program(hidden_and_logits), run)


def test_unused_part_of_a_split(wrap):
    def run(net):
        for rows, used in ((4, 0), (5, 1)):
            probe_loss(net(randn(rows, 6))[used]).backward()
            yield None

    assert_parity(wrap, Program(lambda m, x: [part.exp() for part in m.body(x).chunk(2, 1)]), run)


def test_unrelated_losses_go_backward_one_after_the_other(wrap):
    def forward(m, x):
        hidden = m.features(x)
        return hidden.square().sum(), m.head(hidden.detach()).sigmoid().sum()

    def run(net):
        for loss in net(randn(4, 6)):
            loss.backward()
            yield loss

    assert_parity(wrap, Program(forward), run)


def test_losses_that_share_only_weights_go_backward_one_after_the_other(wrap):
    def run(net):
        for loss in net(randn(4, 6)):
            loss.backward()
            yield loss

    assert_parity(wrap, Program(lambda m, x: [m.body(part).sin().sum() for part in (x, -x)]), run)


def test_second_backward_needs_retain_graph(wrap):
    loss = wrap(Mlp())(torch.randn(4, 6)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_weight_changed_before_backward_is_an_error(wrap):
    net = wrap(Mlp())
    loss = net(torch.randn(4, 6)).sum()
    with torch.no_grad():
        net.head.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_module_backward_hooks(wrap):
    def run(net):
        seen = []
        yield train_step(net, randn(4, 6).requires_grad_())
        net.head.register_full_backward_hook(lambda module, dx, dy: seen.append(dy[0]) or (dx[0] * 2,))
        net.register_full_backward_pre_hook(lambda module, dy: (dy[0] + 1,))
        yield train_step(net, randn(4, 6).requires_grad_()), seen

    assert_parity(wrap, Mlp(), run)


@pytest.mark.parametrize("bag", [False, True])
def test_sparse_embedding_gradients(wrap, bag):
    model = Program(lambda m, ids: m.body(m.table(ids) + m.table(ids // 2)))
    model.table = (nn.EmbeddingBag if bag else nn.Embedding)(9, 6, sparse=True)

    def run(net):
        for _ in range(2):
            yield train_step(net, randint(9, 2, 3))

    assert_parity(wrap, model, run)


def test_second_derivatives_of_common_layers(wrap):
    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolve = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.LeakyReLU(), nn.MaxPool2d(2))
            self.mix = nn.Sequential(nn.GroupNorm(2, 4), nn.Flatten(2), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 4))
            self.gain = nn.Parameter(torch.rand(4))

        def forward(self, x):
            hidden = self.mix(self.convolve(x))
            hidden = (hidden @ hidden.mT).softmax(-1) @ hidden
            return F.cross_entropy(Cube.apply(hidden.amax(1), self.gain)[0], torch.arange(3))

    def run(net):
        x = randn(3, 2, 6, 6).double().requires_grad_()
        (slope,) = torch.autograd.grad(net(x), x, create_graph=True)
        (1e3 * slope.square().sum()).backward()
        yield slope, x.grad

    assert_parity(wrap, Critic().double(), run, rtol=1e-7, atol=1e-9)


def test_second_derivative_keeps_the_dropout_mask(wrap):
    net = wrap(Program(lambda m, x: F.dropout(x**3) + 0 * m.body.bias[0]))
    x = (torch.rand(40) + 1).requires_grad_()
    y = net(x)
    state = torch.get_rng_state()
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    torch.testing.assert_close(curvature, 12 * x.detach() * (y != 0))
    assert torch.equal(state, torch.get_rng_state())


def test_vectorised_jacobian(wrap):
    def run(net):
        yield torch.autograd.functional.jacobian(net, randn(2, 6), vectorize=True)

    assert_parity(wrap, Mlp(), run)


def test_wrapper_inside_a_checkpoint(wrap):
    net = wrap(nn.Sequential(nn.Linear(6, 32), nn.GroupNorm(2, 32), nn.Dropout(), nn.Tanh()))
    x = torch.randn(4, 6, requires_grad=True)

    def gradient(call):
        torch.manual_seed(1)
        net.zero_grad()
        probe_loss(call(x)).backward()
        return net[0].weight.grad

    for reentrant in (False, True):
        torch.testing.assert_close(gradient(lambda x, r=reentrant: checkpoint(net, x, use_reentrant=r)), gradient(net))


def test_gradient_accumulation(wrap):
    def run(net):
        for rows in (4, 4, 3):
            probe_loss(net(randn(rows, 6))).backward()
            yield None

    assert_parity(wrap, Mlp(), run)


def test_hook_on_results_that_share_memory(wrap):
    def forward(m, x):
        q, k = m.body(x).chunk(2, -1)
        flat = q.unsqueeze(0)
        return (flat * k).sum() + q.sin().sum(), q, k, flat

    def run(net):
        loss, q, k, flat = net(randn(4, 6))
        q.register_hook(lambda gradient: gradient * 3)
        flat.retain_grad()
        (loss + k.sum()).backward()
        yield flat.grad, flat.data_ptr() == q.data_ptr()

    assert_parity(wrap, Program(forward), run)


def test_images_of_one_channel_are_joined_in_eagers_layout(wrap):
    model = Program(lambda m, x: torch.cat([x - x.mean(-1, keepdim=True), x], 1))
    x = torch.randn(4, 5, 6, 1).permute(0, 3, 1, 2)
    assert wrap(model)(x).stride() == model(x).stride() == (60, 1, 12, 2)


def test_gradient_has_its_inputs_layout(wrap):
    def run(net):
        x = randn(2, 2, 5, 5).requires_grad_()
        yield [gradient.view(-1) for gradient in torch.autograd.grad(net(x).sum(), [x, *net.parameters()])]

    assert_parity(wrap, conv_net(), run)


@pytest.mark.parametrize("reentrant", [True, False])
def test_batch_norm_in_a_checkpoint_updates_as_often_as_in_eager(wrap, reentrant):
    model = Program(lambda m, x: checkpoint(m.norm, m.body(x), use_reentrant=reentrant))
    model.norm = nn.BatchNorm1d(8)
    assert_parity(wrap, model, three_steps(4, 6))


def test_running_statistics_change_before_an_earlier_backward(wrap):
    def run(net):
        a, b = net.eval()(randn(2, 2, 5, 5)), net.train()(randn(2, 2, 5, 5))
        yield (a * b).sum().backward()

    assert_parity(wrap, conv_net(), run)


class ReadsItsOwner(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.owner.gain, None


class Observes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        ctx.total.add_(dy.abs().sum())
        return dy, None


class TakesNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, _):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * (2 if second is None else 100), None


@pytest.mark.parametrize("function", [ReadsItsOwner, Observes, TakesNone])
def test_backward_that_a_graph_cannot_hold_runs_for_real(wrap, function):
    observes = function is Observes
    model = Program(lambda m, x: function.apply(m.body(x), m.total if observes else m)[0].sin())
    model.register_buffer("total", torch.zeros(()))
    model.gain = 1.0

    def run(net):
        output = net(randn(4, 6))
        net.gain = -3.0
        yield output.sum().backward()

    assert_parity(wrap, model, run)


def test_saved_tensor_changed_inside_forward_is_an_error(wrap):
    output = wrap(Program(lambda m, x: m.body(x).sigmoid().add_(1)))(torch.randn(4, 6))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
