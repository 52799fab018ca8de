"""Inputs on which a last bit becomes a whole result: rows without variance, and functions close to their limits."""

import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusion_checks import Function, check
from ortmodule_kernels.generated import Kernel, gpu

LEVELS = torch.tensor([0.1, 3.3, -7.7, 0.7, 1.9, 12345.678, -1e9, 1e-20])


@pytest.fixture(params=["cpp", "triton"])
def language(request, monkeypatch):
    if request.param == "cpp":
        yield
        return
    pytest.importorskip("triton")
    import ortmodule_kernels.generated.triton_library  # noqa: F401  (before the interpreter is switched on)
    import triton_targets

    monkeypatch.setattr("ortmodule.operators.fused.kernel_for", lambda group, _: Kernel(group, gpu.bind))
    with triton_targets.interpreting(), np.errstate(all="ignore"), mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        yield


@pytest.mark.filterwarnings("error:ortmodule does not use its kernel")
@pytest.mark.parametrize("width", [7, 768, 5001])
def test_layer_norm_of_a_constant_row_is_its_bias(wrap, language, width):
    model = nn.LayerNorm(width, eps=1e-12)
    nn.init.normal_(model.bias)
    x, dy = LEVELS[:, None].repeat(1, width).requires_grad_(), torch.randn(len(LEVELS), width)
    y = wrap(model)(x)
    y.backward(dy)
    assert torch.equal(y, model.bias.expand_as(y)) and not model.weight.grad.any()
    torch.testing.assert_close(x.grad * 1e-6, dy - dy.mean(-1, keepdim=True), rtol=1e-3, atol=1e-5)


def test_layer_norm_far_from_zero_is_as_exact_as_eagers(wrap):
    model, x = nn.LayerNorm(768), torch.randn(64, 768) * 0.01 + 1000.1
    exact = F.layer_norm(x.double(), (768,))
    assert (wrap(model)(x) - exact).abs().max() <= (model(x) - exact).abs().max()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.layer_norm(x, x.shape[2:], eps=1e-12) * w[0],
        lambda x, w: x.var(-1) * w[0] * 1e12,
        lambda x, w: x.std(-1) * w[0] * 1e6,
    ],
)
def test_other_statistics_of_constants_are_eagers(function):
    check(Function(function, (4,)), (LEVELS[:4, None, None].repeat(1, 1, 3, 257),))


@pytest.mark.parametrize(
    "function",
    [lambda x, w, b: F.group_norm(x, 8, w, b, 1e-12), lambda x, w, b: F.instance_norm(x, None, None, w, b, eps=1e-12)],
)
def test_a_constant_group_is_its_bias(wrap, function):
    """Eager magnifies its own rounding there."""
    model = Function(function, (8,), (8,))
    y = wrap(model)(LEVELS[:, None, None].repeat(2, 1, 3, 257))
    assert torch.equal(y, model.weights[1][:, None, None].expand_as(y))


def test_batch_norm_of_a_constant_channel_is_its_bias(wrap):
    x = LEVELS[:, None, None].repeat(9, 1, 31, 33).contiguous(memory_format=torch.channels_last)
    model = nn.BatchNorm2d(len(LEVELS), eps=1e-12, momentum=1.0)
    nn.init.normal_(model.bias)
    y = wrap(model)(x)
    assert torch.equal(y, model.bias[:, None, None].expand_as(y))
    assert torch.equal(model.running_mean, LEVELS) and not model.running_var.any()


@pytest.mark.parametrize(("function", "start", "stop"), [(torch.tanh, 6, 9), (torch.erf, 3, 3.9)])
def test_the_distance_from_one_is_eagers(language, function, start, stop):
    x = torch.linspace(start, stop, 2048) * torch.tensor([[1], [-1]])
    model = Function(lambda x, w: (1 - function(x).abs()) * 2**24 + w, ())
    forward, _ = check(model, (x,), rtol=1e-4, atol=1.01)  # in units of the last place
    assert all(name.startswith("fused_") for name in forward)


@pytest.mark.parametrize(("function", "stop"), [(torch.tanh, 9), (torch.erf, 3.9)])
def test_one_is_not_reached_too_soon(wrap, language, function, stop):
    x = torch.linspace(-stop, stop, 4096)
    assert wrap(Function(lambda x, w: (1 - function(x) ** 2).log() + w, ()))(x).isfinite().all()
