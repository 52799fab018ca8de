"""Beyond its values, a gradient has eager's strides, and is zeros or None where eager's is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from parity import assert_parity, probe_loss, randn
from small_models import Program

LAYOUTS = {
    "contiguous": lambda: randn(2, 3, 4, 6),
    "channels_last": lambda: randn(2, 3, 4, 6).contiguous(memory_format=torch.channels_last),
    "transposed": lambda: randn(2, 3, 6, 4).mT,
    "sliced": lambda: randn(2, 6, 4, 6).transpose(1, 3)[..., ::2].transpose(1, 3),
    "expanded": lambda: randn(2, 1, 4, 6).expand(2, 3, 4, 6),
}


def flattened(m, x):
    return x.flatten(1) @ m.matrix.T


def elementwise(m, x):
    return (x * m.body.weight[0]).tanh()


def permuted(m, x):
    return x.permute(0, 2, 3, 1) @ m.head.weight


def convolved(m, x):
    return F.conv2d(x, m.filters).relu()


def with_weights(function):
    model = Program(function)
    model.matrix = nn.Parameter(torch.randn(72, 2).T)
    model.filters = nn.Parameter(torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last))
    return model


@pytest.mark.parametrize("function", [flattened, elementwise, permuted, convolved])
def test_strides_of_results_and_gradients(wrap, function):
    def run(net):
        for name, make in LAYOUTS.items():
            x = make().requires_grad_()
            y = net(x)
            yield {name: y.stride()}
            for dy in (randn(*y.shape), randn(*y.shape[::-1]).permute(*range(y.dim())[::-1]), randn().expand(y.shape)):
                found = torch.autograd.grad(y, [x, *net.parameters()], dy, retain_graph=True, allow_unused=True)
                yield {name: [(dx, dx.stride()) for dx in found if dx is not None]}

    assert_parity(wrap, with_weights(function), run)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_strides_that_hooks_see(wrap, precision):
    def run(net):
        strides = {}
        net.matrix.register_hook(lambda dx: strides.update(matrix=dx.stride()))
        x = LAYOUTS["channels_last"]().requires_grad_() * 2
        x.register_hook(lambda dx: strides.update(x=dx.view(2, -1).stride()))
        with torch.autocast("cpu", enabled=precision != torch.float32):
            y = net(x)
        probe_loss(y).backward()
        yield strides["matrix"], strides["x"], net.matrix.grad.stride()

    assert_parity(wrap, with_weights(flattened), run, rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    "activation", [F.relu, F.leaky_relu, F.relu6, torch.abs, lambda x: x.where(x > 0, 0), lambda x: x.clamp(-1, 1)]
)
def test_second_derivative_is_zeros_or_none_as_in_eager(wrap, activation):
    def run(net):
        x = randn(4, 6).requires_grad_()
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        yield slope.square().sum().backward(), x.grad

    assert_parity(wrap, Program(lambda m, x: m.head(activation(m.body(x)))), run)
