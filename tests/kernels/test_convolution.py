"""Convolution, normalization and max pooling: every candidate against eager autograd in float64."""

import random
import types

import pytest
import torch
from torch.nn import functional

from kernel_trials import AVX2, PORTABLE, built_for, run_candidate, x86_only
from ortmodule_kernels.convolution import (
    depthwise,
    direct,
    filters,
    layout,
    max_pool,
    native,
    norms,
    resample,
    unfold,
    winograd,
)
from ortmodule_kernels.convolution.layout import channels_last, is_channels_last
from ortmodule_kernels.convolution.native import Geometry
from ortmodule_kernels.matmul.native import _kernel as product_kernel

F32, BF16 = torch.float32, torch.bfloat16
TOLERANCES = {F32: 1e-5, BF16: 1e-2}

# batch, channels in and out, height and width, padding: each way of sharing, several blocks and chunks, and all tails
PLAIN = [
    (3, 16, 16, (5, 7), (1, 1)),
    (1, 37, 70, (3, 3), (0, 0)),
    (2, 50, 19, (38, 41), (1, 1)),
    (3, 17, 20, (61, 67), (1, 0)),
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
    result = run_candidate(filters.smooth_forward, name, image, weight, bias, geometry)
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
def test_winograd(name, dtype, threads, monkeypatch):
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
    monkeypatch.setattr(filters, "direct", types.SimpleNamespace(refusal=lambda *_: "left out"))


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


@pytest.fixture(params=[1, 5, pytest.param(16, marks=pytest.mark.sweep), pytest.param(64, marks=pytest.mark.sweep)])
def threads(request, monkeypatch):
    """Work is cut for this many, however small it is."""
    monkeypatch.setattr(native, "_PARALLEL_ELEMENTS", 0)
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def check_direct_convolutions(count):
    """Of random windows, on slices of channels-last images and on planes."""
    draw = random.Random(0).choice
    for _ in range(count):
        groups, inputs, outputs = draw([1, 1, 3]), draw([3, 6, 17, 40, 150]), draw([1, 16, 35, 70, 130])
        taps, stride, padding, dilation = (
            (draw(sizes), draw(sizes)) for sizes in ([1, 2, 3, 5], [1, 1, 2, 3], [0, 1, 4], [1, 1, 2])
        )
        image = torch.randn(draw([1, 3]), groups * inputs + 2, draw([9, 14]), draw([9, 37]))
        image = draw([channels_last(image)[:, 2:], image[:, 2:].contiguous()])
        weight, geometry = torch.randn(groups * outputs, inputs, *taps), Geometry(stride, padding, dilation, groups)
        if inputs > 3 or direct.weight_gradient_refusal(image, weight, None, geometry) is None:
            check_convolution("direct", image, weight, geometry)


def test_direct(threads):
    check_direct_convolutions(40)
    check_convolution("direct", torch.randn(1, 330, 3, 3), torch.randn(70, 330, 3, 3), Geometry((1, 1), (0, 0), (1, 1)))


def check_depthwise_convolutions(dtype, *rows):
    """Each row of a filter is its taps and stride, and takes a library of its own."""
    draw = random.Random(0).choice
    for taps, stride in rows * 12:
        channels, gap = draw([1, 16, 37]), draw([1, 3]) if stride == 1 else 1
        image = torch.randn(draw([1, 3]), channels, draw([7, 12]), (taps - 1) * gap + draw([1, 9, 40])).to(dtype)
        geometry = Geometry(
            (draw([1, 2, 3]), stride), (draw([0, 2]), draw([0, 1, 2, 5])), (draw([1, 2]), gap), channels
        )
        check_convolution("depthwise", image, torch.randn(channels, 1, draw([1, 4]), taps), geometry)


def test_depthwise(threads):
    check_depthwise_convolutions(F32, (3, 1), (5, 2), (2, 3))
    check_depthwise_convolutions(BF16, (13, 1))


def test_what_no_kernel_takes_is_left_to_aten():
    image, weight, geometry = torch.randn(2, 4, 9, 8), torch.randn(8, 1, 3, 3), Geometry((1, 1), (1, 2), (1, 1), 4)
    assert filters.forward.select(image, weight, None, geometry).name == "aten"
    check_convolution("aten", image, weight, geometry)


def check_interleave(dtype):
    for shape, margin in ((2, 3, 5, 37), 3), ((1, 35, 17), 0), ((2, 16, 2, 3, 4), 0):
        planes = torch.randn(shape).to(dtype)
        result = run_candidate(layout.interleave, "cpp", planes, margin)
        assert is_channels_last(result) and torch.equal(result, functional.pad(planes, (margin, margin)))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_interleave(dtype, threads):
    check_interleave(dtype)


def test_infinity_stays_in_its_own_windows():
    image, weight, geometry = torch.randn(1, 16, 8, 8), torch.randn(16, 16, 3, 3), Geometry((1, 1), (1, 1), (1, 1))
    grad = torch.randn_like(image)
    image[0, 3, 0, 0], grad[0, 5, 7, 7] = torch.inf, -torch.inf
    for operator, third in (filters.forward, None), (filters.input_gradient, grad), (filters.weight_gradient, grad):
        result = run_candidate(operator, operator.candidates[0].name, image, weight, third, geometry)
        assert result.isinf().any() and result.isfinite().any()
        assert_near(result, operator.reference.run(image, weight, third, geometry), F32)


def check_norm(name, dtype, shape, groups):
    x, grad = (channels_last(torch.randn(shape).to(dtype)) for _ in range(2))
    weight, bias = torch.randn(2, shape[1])
    inputs = exact(x, weight, bias)
    expected = (
        functional.group_norm(inputs[0], groups, *inputs[1:], eps=1e-3)
        if groups
        else functional.batch_norm(inputs[0], None, None, *inputs[1:], training=True, eps=1e-3)
    )
    mean, variance, scale, shift = run_candidate(norms.statistics, name, x, weight, bias, groups, 1e-3)
    assert_near((x - mean) * scale + shift, expected, F32)

    sums = [terms.sum_to_size(mean.shape) for terms in (grad.float(), grad * (x - mean))]
    arguments = *sums, weight, variance, x.numel() // mean.numel(), groups, 1e-3
    offset, slope, *found = run_candidate(norms.coefficients, name, *arguments)
    found.insert(0, grad * scale - ((x - mean) * slope + offset))
    for result, wanted in zip(found, torch.autograd.grad(expected, inputs, grad.double()), strict=True):
        assert_near(result, wanted, F32)


@pytest.mark.parametrize("name", ["cpp", "aten"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_norms(name, dtype, threads):
    for shape in (7, 9), (2, 33, 1, 3), (3, 45, 27, 19):
        for groups in 0, 1, 3:
            check_norm(name, dtype, shape, groups)


def test_statistics_with_a_large_mean_and_a_nan():
    x, ones = torch.randn(5000, 20) + 1e4, torch.ones(20)
    x[7, 3] = torch.nan
    _, variance, scale, _ = run_candidate(norms.statistics, "cpp", x, ones, ones, 0, 1e-5)
    assert_near(variance[0], x.double().var(0, correction=0), F32)
    assert scale[0].isnan().tolist() == [channel == 3 for channel in range(20)]


def check_max_pool(name, dtype, window):
    x = channels_last(torch.randint(-2, 3, (3, 21, 11, 14)).to(dtype))  # with many ties
    x[0, 1, 4:6, 4:6], x[1, 2] = torch.nan, -torch.inf
    (source,) = exact(x)
    expected = torch.max_pool2d(source, *window)
    grad = torch.randint(-3, 4, expected.shape).to(dtype)
    y, places = run_candidate(max_pool.forward, name, x, window, True)
    assert_near(y, expected, F32)
    (wanted,) = torch.autograd.grad(expected, source, grad.double())
    assert torch.equal(run_candidate(max_pool.backward, name, places, window, grad, x.shape[2:]).double(), wanted)


WINDOWS = [
    max_pool.Window((3, 3), (2, 2), (1, 1), (1, 1), False),
    max_pool.Window((2, 2), (2, 2), (0, 0), (1, 1), True),
    max_pool.Window((2, 3), (3, 1), (1, 1), (2, 3), True),
    max_pool.Window((1, 2), (4, 5), (0, 0), (1, 1), False),
]


@pytest.mark.parametrize("name", ["cpp", "aten"])
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("window", WINDOWS)
def test_max_pool(name, dtype, window, threads):
    check_max_pool(name, dtype, window)


def check_resampling(dtype):
    x, method = (
        channels_last(torch.randn(2, 23, 5, 7).to(dtype))[:, 2:],
        resample.Method("upsample_bicubic2d", flags=(True,)),
    )
    (source,) = exact(x)
    expected = functional.interpolate(source, (8, 3), mode="bicubic", align_corners=True)
    grad = torch.randn(expected.shape).to(dtype)
    assert_near(run_candidate(resample.forward, "cpp", x, method, (8, 3)), expected, dtype)
    (wanted,) = torch.autograd.grad(expected, source, grad.double())
    assert_near(run_candidate(resample.backward, "cpp", grad, method, (5, 7)), wanted, dtype)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_resampling(dtype, threads):
    check_resampling(dtype)


@x86_only
@pytest.mark.parametrize("target", [AVX2, PORTABLE])
def test_narrower_vectors(target):
    kernels = (module._kernels for module in (winograd, unfold, direct, depthwise, norms, max_pool))
    with built_for(target, product_kernel, layout._kernel, resample._kernel, *kernels):
        check_plain_convolutions("winograd4", F32)
        check_other_convolutions("unfold", F32)
        check_direct_convolutions(12)
        check_depthwise_convolutions(F32, (5, 2))
        check_interleave(F32)
        check_resampling(F32)
        check_norm("cpp", F32, (3, 45, 7, 9), groups=3)
        check_max_pool("cpp", F32, WINDOWS[0])
