"""Convolution, batch normalization and max pooling: every candidate against eager autograd in float64."""

import pytest
import torch
from torch.nn import functional

from kernel_trials import AVX2, PORTABLE, built_for, run_candidate, x86_only
from ortmodule_kernels.convolution import batch_norm, depthwise, filters, max_pool, unfold, winograd
from ortmodule_kernels.convolution.layout import Geometry, channels_last, is_channels_last
from ortmodule_kernels.matmul import native

F32, BF16 = torch.float32, torch.bfloat16
TOLERANCES = {F32: 1e-5, BF16: 1e-2}

# batch, channels in and out, height and width, padding: both ways of sharing, several blocks and chunks, and all tails
PLAIN = [
    (3, 16, 16, (5, 7), (1, 1)),
    (1, 37, 70, (3, 3), (0, 0)),
    (2, 50, 19, (38, 41), (1, 1)),
    (5, 20, 150, (9, 10), (0, 2)),
    (2, 33, 17, (1, 2), (3, 1)),
]


def assert_near(actual, expected, dtype):
    limit = TOLERANCES[dtype] * float(expected.detach().nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=limit, equal_nan=True)


def exact(*tensors):
    return [tensor.double().contiguous().requires_grad_() for tensor in tensors]


def check_convolution(name, image, weight, geometry):
    bias = torch.randn(len(weight))
    inputs = exact(image, weight)
    expected = functional.conv2d(*inputs, bias.double(), *geometry)
    grad = torch.randn(expected.shape).to(image.dtype)
    if name != "winograd4":
        result = run_candidate(filters.forward, name, image, weight, bias, geometry)
        assert is_channels_last(result) and result.dtype == image.dtype
        assert_near(result, expected, image.dtype)
    gradients = torch.autograd.grad(expected, inputs, grad.double())
    for operator, of, wanted in zip((filters.input_gradient, filters.weight_gradient), (image, weight), gradients):
        result = run_candidate(operator, name, image, weight, grad, geometry)
        assert result.dtype == of.dtype
        assert_near(result, wanted, image.dtype)


def check_plain_convolutions(name, dtype):
    for batch, inputs, outputs, size, padding in PLAIN:
        image, weight = torch.randn(batch, inputs, *size).to(dtype), torch.randn(outputs, inputs, 3, 3)
        check_convolution(name, image, weight, Geometry((1, 1), padding, (1, 1)))


@pytest.mark.parametrize(("name", "dtype"), [("winograd2", F32), ("winograd4", F32), ("winograd4", BF16)])
def test_winograd(name, dtype, monkeypatch):
    monkeypatch.setattr(filters, "_window", None)  # ATen must not stand in
    check_plain_convolutions(name, dtype)


# channels in and out, taps, stride, padding, dilation
OTHERS = [
    (3, 20, (7, 7), (2, 2), (3, 3), (1, 1)),
    (37, 18, (3, 3), (2, 2), (1, 1), (1, 1)),
    (17, 5, (2, 3), (3, 1), (4, 2), (2, 3)),
    (32, 40, (1, 1), (1, 1), (0, 0), (1, 1)),
    (32, 40, (1, 1), (2, 2), (0, 0), (1, 1)),
    (1, 1, (4, 5), (4, 5), (0, 0), (1, 1)),
    (5, 7, (13, 10), (1, 1), (0, 0), (1, 1)),
]


@pytest.fixture(autouse=True)
def unfold_takes_any_channels(monkeypatch):
    monkeypatch.setattr(filters, "_SHORTEST_RUN", 0)


def check_other_convolutions(name, dtype):
    for inputs, outputs, taps, *geometry in OTHERS:
        image, weight = torch.randn(5, inputs, 13, 10).to(dtype), torch.randn(outputs, inputs, *taps)
        check_convolution(name, image, weight, Geometry(*geometry))


@pytest.mark.parametrize("name", ["unfold", "aten"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_other_windows(name, dtype, monkeypatch):
    if (name, dtype) == ("aten", BF16) and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("on this CPU, torch itself sums the input gradient in bfloat16")
    monkeypatch.setattr(unfold, "_CHUNK_ELEMENTS", 12_000)
    check_other_convolutions(name, dtype)


def check_depthwise_convolutions(dtype):
    for channels, _, taps, *geometry in OTHERS:
        image, weight = torch.randn(3, channels, 13, 10).to(dtype), torch.randn(channels, 1, *taps)
        check_convolution("depthwise", image, weight, Geometry(*geometry, groups=channels))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_depthwise(dtype):
    check_depthwise_convolutions(dtype)


def test_other_groups_are_left_to_aten():
    image, weight, geometry = torch.randn(2, 32, 9, 8), torch.randn(32, 16, 3, 3), Geometry((1, 1), (1, 2), (1, 1), 2)
    assert filters.forward.select(image, weight, None, geometry).name == "aten"
    check_convolution("aten", image, weight, geometry)


def test_infinity_stays_in_its_own_windows():
    image, weight, geometry = torch.randn(1, 16, 8, 8), torch.randn(16, 16, 3, 3), Geometry((1, 1), (1, 1), (1, 1))
    grad = torch.randn_like(image)
    image[0, 3, 0, 0], grad[0, 5, 7, 7] = torch.inf, -torch.inf
    for operator, third in (filters.forward, None), (filters.input_gradient, grad), (filters.weight_gradient, grad):
        result = run_candidate(operator, operator.candidates[0].name, image, weight, third, geometry)
        assert result.isinf().any() and result.isfinite().any()
        assert_near(result, operator.reference.run(image, weight, third, geometry), F32)


def check_batch_norm(name, dtype, shape, training, relu, has_residual):
    x, residual, grad = (channels_last(torch.randn(shape).to(dtype)) for _ in range(3))
    weight, bias, mean, variance = torch.randn(shape[1]), torch.randn(shape[1]), *torch.rand(2, shape[1]) + 0.5
    options, given = batch_norm.Options(1e-3, training, relu, relu and has_residual), residual if has_residual else None
    y, *statistics = run_candidate(batch_norm.forward, name, x, weight, bias, mean, variance, given, options)

    inputs = exact(x, weight, bias, residual)
    linear = functional.batch_norm(inputs[0], mean.double(), variance.double(), *inputs[1:3], training, eps=1e-3)
    linear = linear + inputs[3] * has_residual
    assert_near(y, linear.relu() if relu else linear, dtype)
    rows = x.double().transpose(0, 1).flatten(1)
    for found, wanted in zip(statistics, (rows.mean(1), rows.var(1, correction=0)) if training else (mean, variance)):
        assert_near(found, wanted, dtype)

    found = run_candidate(batch_norm.backward, name, x, weight, grad, *statistics, y, options)
    assert (found[3] is not None) == (relu and has_residual)
    for result, wanted in zip(found, torch.autograd.grad(linear, inputs, (grad * (y > 0) if relu else grad).double())):
        if result is not None:
            assert_near(result, wanted, dtype)


@pytest.mark.parametrize("name", ["cpp", "aten"])
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("relu", "has_residual"), [(False, False), (True, False), (True, True), (False, True)])
def test_batch_norm(name, dtype, training, relu, has_residual):
    for shape in (7, 3), (2, 32, 3, 5), (3, 41, 27, 19):
        check_batch_norm(name, dtype, shape, training, relu, has_residual)


def test_batch_norm_with_a_large_mean_and_a_nan():
    x, ones = torch.randn(5000, 20) + 1e4, torch.ones(20)
    x[7, 3] = torch.nan
    options = batch_norm.Options(1e-5, training=True, relu=True)
    y, _, variance = run_candidate(batch_norm.forward, "cpp", x, ones, ones, ones, ones, None, options)
    assert_near(variance, x.double().var(0, correction=0), F32)
    assert y.isnan().sum(0).tolist() == [5000 * (channel == 3) for channel in range(20)]


def check_max_pool(name, dtype, window):
    x = channels_last(torch.randint(-2, 3, (3, 21, 11, 14)).to(dtype))  # with many ties
    x[0, 1, 4:6, 4:6], x[1, 2] = torch.nan, -torch.inf
    (source,) = exact(x)
    expected = torch.max_pool2d(source, *window)
    grad = torch.randint(-3, 4, expected.shape).to(dtype)
    assert_near(run_candidate(max_pool.forward, name, x, window), expected, F32)
    (wanted,) = torch.autograd.grad(expected, source, grad.double())
    assert torch.equal(run_candidate(max_pool.backward, name, x, window, grad).double(), wanted)


WINDOWS = [
    max_pool.Window((3, 3), (2, 2), (1, 1), (1, 1), False),
    max_pool.Window((2, 2), (2, 2), (0, 0), (1, 1), True),
    max_pool.Window((2, 3), (3, 1), (1, 1), (2, 3), True),
    max_pool.Window((1, 2), (4, 5), (0, 0), (1, 1), False),
]


@pytest.mark.parametrize("name", ["cpp", "aten"])
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("window", WINDOWS)
def test_max_pool(name, dtype, window):
    check_max_pool(name, dtype, window)


@x86_only
@pytest.mark.parametrize("target", [AVX2, PORTABLE])
def test_narrower_vectors(target):
    kernels = (module._kernels for module in (winograd, unfold, depthwise, batch_norm, max_pool))
    with built_for(target, native._kernel, *kernels):
        check_plain_convolutions("winograd4", F32)
        check_other_convolutions("unfold", F32)
        check_depthwise_convolutions(F32)
        check_batch_norm("cpp", F32, (3, 41, 7, 9), training=True, relu=True, has_residual=True)
        check_max_pool("cpp", F32, WINDOWS[0])
