"""Neighbours end up inside the product and convolution kernels, and training still matches eager."""

import collections
import copy

import pytest
import torch
from torch import nn

import ortmodule
from ortmodule.wrapper import session_of
from parity import assert_parity, probe_loss, randn, train_step


class Layers(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


@pytest.fixture(autouse=True)
def untimed():
    """Our own kernels come first, so that timing cannot hide them behind ATen."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def lowered(wrapper):
    """The nodes that run."""
    return [node for plan in session_of(wrapper).record.plans for p in plan.programs for node in p.graph]


def train(model, *shapes, **tolerances):
    """Compare with eager over several steps. Gives the wrapper."""
    wrappers = []

    def run(net):
        wrappers.append(net)
        for shape in shapes:
            x = randn(*shape).requires_grad_()
            yield train_step(net, x), x.grad

    assert_parity(ortmodule.ORTModule, model, run, **tolerances)
    return wrappers[-1]


def count(wrapper):
    return collections.Counter(node.op_type for node in lowered(wrapper))


def siblings():
    layers = {name: nn.Linear(24, 24) for name in "qkv"}
    return Layers(lambda x, q, k, v, out: x + out(q(x) * k(x) * v(x)), **layers, out=nn.Linear(24, 24, bias=False))


def test_transposes_biases_residuals_and_gradient_sums_go_into_products():
    wrapper = train(siblings(), (2, 5, 24), (2, 5, 24))
    nodes = lowered(wrapper)
    assert {"MatMul", "Transpose", "Add"}.isdisjoint(count(wrapper))
    assert [node.inputs[2] is not None for node in nodes if node.op_type == "Product"].count(True) == 4 + 3


def test_products_follow_changing_sizes():
    train(siblings(), (2, 5, 24), (3, 7, 24), (4, 2, 24), (1, 1, 24), (0, 3, 24))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, f: (y := f(x), y + x),  # the product is a result too
        lambda x, f: (y := x @ f.weight, y + x @ f.weight.T, y * 2),  # and the addend is read again
        lambda x, f: x @ f.weight + x.sum(-1, keepdim=True),
        lambda x, f: x[0] @ f.weight + x,  # the sum is larger than the product
        lambda x, f: x @ f.weight + f.bias[0].expand(x.shape),
        lambda x, f: (y := x @ f.weight) + y,
        lambda x, f: x.mT @ x + f.weight.T,
        lambda x, f: f.weight @ x.permute(0, 2, 1) + x.mT,
        lambda x, f: f(f(f(x.transpose(0, 1)))),
    ],
)
def test_sums_of_every_kind(function):
    assert count(train(Layers(function, f=nn.Linear(6, 6)), (2, 5, 6)))["Product"]


def test_backward_twice_leaves_saved_values_and_given_gradients_alone():
    def run(net):
        x, dy = randn(3, 24).requires_grad_(), randn(3, 24)
        y = net(x)
        for _ in range(2):
            y.backward(dy, retain_graph=True)
            yield y, dy, x.grad

    assert_parity(ortmodule.ORTModule, siblings(), run)


def block(x, stem, norm, first, norm1, second, norm2, skip, norm3):
    x = nn.functional.max_pool2d(norm(stem(x)).relu(), 3, 2, 1)
    x = (norm1(first(x)) + x).relu()
    return (norm2(second(x)) + norm3(skip(x))).relu()


def residual_network():
    return Layers(
        block,
        stem=nn.Conv2d(3, 16, 5, 2, 2),
        first=nn.Conv2d(16, 16, 3, padding=1, bias=False),
        second=nn.Conv2d(16, 20, 3, padding=1, bias=False),
        skip=nn.Conv2d(16, 20, 1, bias=False),
        **{name: nn.BatchNorm2d(size) for name, size in (("norm", 16), ("norm1", 16), ("norm2", 20), ("norm3", 20))},
    )


@pytest.mark.parametrize("training", [True, False])
def test_residuals_and_relus_join_batch_norms(training):
    wrapper = train(residual_network().train(training), (3, 3, 18, 22), (3, 3, 18, 22), atol=5e-5)
    counts = count(wrapper)
    assert counts["NormStatistics"] == counts["NormCoefficients"] == 4 * training
    assert {"BatchNormalization", "Relu", "Where"}.isdisjoint(counts)
    ran = {operator for operator, name in ortmodule.explain(wrapper).kernels if name in ("cpp", "winograd2")}
    assert {"convolution", "max_pool", "max_pool_gradient"} <= ran


def test_images_follow_changing_sizes_and_reach_the_user_in_eager_layout():
    wrapper = train(residual_network(), (3, 3, 18, 22), (2, 3, 15, 9), (4, 3, 11, 12), atol=5e-5)
    assert wrapper(torch.randn(2, 3, 9, 9)).is_contiguous()


def test_second_derivatives_of_pooling_and_convolution():
    def run(net):
        x = randn(2, 3, 8, 8).requires_grad_()
        (dx,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        dx.square().sum().backward()
        yield dx, x.grad

    assert_parity(ortmodule.ORTModule, nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2)), run)


@pytest.mark.parametrize(("build", "shape"), [(siblings, (4, 30, 24)), (residual_network, (8, 3, 32, 32))])
def test_autocast_rounds_no_weight_gradient_and_is_as_exact_as_eager(build, shape):
    def gradients(net, autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            y = net(x)
        probe_loss(y.float()).backward()
        return torch.cat([parameter.grad.flatten() for parameter in net.parameters()])

    model, x = build(), torch.randn(shape)
    exact, eager = (gradients(copy.deepcopy(model), autocast) for autocast in (False, True))
    wrapper = ortmodule.ORTModule(model)
    assert (gradients(wrapper, True) - exact).norm() < 1.5 * (eager - exact).norm()
    made = [node.outputs[0] for node in lowered(wrapper) if node.op_type in ("Product", "ConvWeightGrad")]
    assert sum(value.dtype.name == "FLOAT" for value in made) == 4


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_float64_and_channels_last_weights(layout):
    def run(net):
        yield train_step(net, randn(2, 3, 12, 12).double()).stride()

    assert_parity(ortmodule.ORTModule, residual_network().to(torch.float64, memory_format=layout), run)
    train(residual_network().to(memory_format=layout), (3, 3, 18, 22), atol=5e-5)


def test_factors_that_were_widened_are_multiplied_as_they_are():
    model = Layers(lambda x, f: f.weight.bfloat16().T.float() @ x.bfloat16().float().mT, f=nn.Linear(6, 6, bias=False))
    wrapper, x = ortmodule.ORTModule(model), randn(5, 6)
    with torch.no_grad():
        torch.testing.assert_close(wrapper(x), model(x))
    (product,) = (node for node in lowered(wrapper) if node.op_type == "Product")
    assert product.inputs[0].dtype.name == "BFLOAT16"
    assert product.attributes.get_int("transA") == product.attributes.get_int("transB") == 1
