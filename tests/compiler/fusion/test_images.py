"""Convolutional blocks on the CPU: what joins a normalization's kernels, what is saved, and parity with eager."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortmodule
from fusion_checks import Function, check, saved_for_backward
from ortmodule.operators import contests
from ortmodule_kernels import choice
from parity import assert_parity, randn, train_step

pytestmark = pytest.mark.filterwarnings("error:ortmodule does not use its kernel")

C = 20
VECTOR = (C,)


@pytest.fixture(autouse=True)
def untimed():
    """Our own kernels come first, so that timing cannot hide them behind ATen."""
    choice.set_tuning(False)
    yield
    choice.set_tuning(True)


def images(*shape, channels_last=True):
    x = torch.randn(shape) * 2 + 1
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x).requires_grad_()


def train(model, *batches, **tolerances):
    """As `check`, with the gradient of the input. Gives the wrapper."""

    def run(net):
        for x in batches:
            x = x.detach().clone().requires_grad_()
            yield train_step(net, x), x.grad

    return assert_parity(ortmodule.ORTModule, model, run, **tolerances)


def differentiate_twice(net):
    x = randn(3, C, 4, 5).requires_grad_()
    (dx,) = torch.autograd.grad(net(x).sin().sum(), x, create_graph=True)
    dx.square().sum().backward()
    yield dx, x.grad


def long(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


def group_norm(x, weight, bias):
    return F.group_norm(x, 5, weight, bias)


@pytest.mark.parametrize(
    ("norm", "activation"), [(batch_norm, F.silu), long(batch_norm, F.hardswish), (group_norm, F.gelu)]
)
def test_any_activation_joins_the_norm(norm, activation):
    model = Function(lambda x, w, b: activation(norm(x, w, b) + x), VECTOR, VECTOR)
    forward, backward = check(model, (images(3, C, 7, 9),), (images(2, C, 7, 9),))
    assert [name.split("_")[0] for name in forward + backward] == ["norm", "fused", "fused", "norm", "fused"]


@pytest.mark.parametrize("shape", [(7, C), (3, C, 11), long((1, C, 5, 3)), long((2, C, 3, 1, 4))], ids=str)
@pytest.mark.parametrize("norm", [batch_norm, group_norm])
def test_any_rank_and_strides(norm, shape):
    model = Function(lambda x, w, b: F.silu(norm(x, w, b)), VECTOR, VECTOR)
    wrapper = train(model, images(*shape), images(*shape, channels_last=False), atol=5e-5)
    assert "norm_in_parts" in ortmodule.explain(wrapper).rewrites


def test_a_learned_slope_joins_too():
    model = Function(lambda x, w, b, slope: F.prelu(batch_norm(x, w, b), slope), VECTOR, VECTOR, VECTOR)
    _, backward = check(model, (images(3, C, 7, 9),), atol=5e-5)
    assert sum(name.startswith("fused_") for name in backward) == 2 and "prelu" in backward[0]


def test_group_norm_without_weights_and_of_nothing():
    train(Function(lambda x, w: F.group_norm(x * w, 1), (C, 1, 1)), images(3, C, 4, 5), atol=5e-5)
    train(Function(group_norm, VECTOR, VECTOR), images(2, C, 4, 5), images(3, C, 4, 5), images(0, C, 4, 5))


@pytest.mark.parametrize(
    "options", [long({}), {"affine": True, "track_running_stats": True}], ids=["bare", "with state"]
)
def test_instance_norm_is_a_group_norm(options):
    model = nn.Sequential(nn.Conv2d(C, C, 1, bias=False), nn.InstanceNorm2d(C, **options), nn.SiLU())
    for parameter in model[1].parameters():
        nn.init.normal_(parameter)
    graphs = ortmodule.explain(train(model, images(3, C, 4, 5), images(2, C, 4, 5), atol=5e-5)).graphs
    (statistics,) = (node for node in graphs[0].graph.node if node.op_type == "NormStatistics")
    assert onnx.helper.get_node_attr_value(statistics, "groups") == C


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand, self.norm = nn.Conv2d(8, C, 1, bias=False), nn.BatchNorm2d(C)
        self.gate, self.project = nn.Conv2d(C, C, 1), nn.Conv2d(C, 8, 1)

    def forward(self, x):
        hidden = F.silu(self.norm(self.expand(x)))
        return self.project(hidden * self.gate(hidden.mean((2, 3), keepdim=True)).sigmoid()) + x


@pytest.mark.parametrize("training", [True, long(False)])
def test_squeeze_and_excite_saves_one_image(training):
    x = images(3, 8, 37, 33)
    wrapper = train(Excited().train(training), x, images(2, 8, 37, 33), atol=1e-4)
    assert sum(saved.shape[1:] == (C, 37, 33) for saved in saved_for_backward(wrapper, x)) == 1
    assert not any("reduce_mean" in program for program in ortmodule.explain(wrapper).programs)


def test_a_kernel_writes_over_nothing_that_is_read_later():
    def run(net):
        x = randn(2, 8, 9, 9).requires_grad_()
        y = net(x)
        for _ in range(2):
            yield y, torch.autograd.grad(y, [x, *net.parameters()], torch.ones_like(y), retain_graph=True)

    wrapper = assert_parity(ortmodule.ORTModule, Excited(), run, atol=1e-4)
    assert any(
        "spare" in node.attributes
        for plan in ortmodule.wrapper.session_of(wrapper).record.plans
        for program in plan.programs
        for node in program.graph
    )


@pytest.mark.parametrize("norm", [batch_norm, long(group_norm)])
def test_second_derivatives(norm):
    model = Function(lambda x, w, b: F.silu(norm(x, w, b)), VECTOR, VECTOR)
    assert_parity(ortmodule.ORTModule, model, differentiate_twice, rtol=1e-3, atol=1e-4)


LAYERS = {
    "sequences": (lambda: nn.Conv1d(C, 9, 3, stride=2, padding=1), (C, 23), "direct"),
    "dilated sequences": (lambda: nn.Conv1d(C, C, 3, padding=5, dilation=4, groups=C), (C, 41), "depthwise"),
    "groups": (lambda: nn.Conv2d(C, 14, 3, groups=2), (C, 7, 6), "direct"),
    "transposed": (
        lambda: nn.ConvTranspose2d(C, 14, (4, 3), 2, 1, output_padding=(0, 1), groups=2),
        (C, 5, 4),
        "direct",
    ),
    "transposed sequences": (lambda: nn.ConvTranspose1d(C, 7, 5, 3, 2, 2, dilation=2), (C, 9), "direct"),
    "volumes": (lambda: nn.Conv3d(C, 6, 2), (C, 3, 4, 5), "aten"),
}


@pytest.mark.parametrize("name", [*list(LAYERS)[:4], *map(long, list(LAYERS)[4:])])
def test_kinds_of_convolution(name):
    build, shape, kernel = LAYERS[name]
    wrapper = train(build(), *(images(batch, *shape, channels_last=batch == 3) for batch in (2, 3)), atol=5e-5)
    ran = {operator for operator, candidate in ortmodule.explain(wrapper).kernels if candidate == kernel}
    assert {"convolution", "convolution_input_gradient", "convolution_weight_gradient"} <= ran
    assert wrapper(torch.randn(2, *shape)).is_contiguous()
    train(build(), images(0, *shape))


@pytest.mark.parametrize(("activation", "kernel"), [(nn.ReLU, "winograd2"), (nn.SiLU, "winograd4")])
def test_forward_keeps_the_exact_tiles_before_a_corner(activation, kernel):
    wrapper = train(nn.Sequential(nn.Conv2d(16, 16, 3), activation()), images(1, 16, 8, 8), atol=5e-5)
    assert ("convolution", kernel) in ortmodule.explain(wrapper).kernels


def test_max_pooling_saves_no_input_unless_the_user_has_a_kernel_for_its_gradient(monkeypatch):
    model, x = Function(lambda x, w: F.max_pool2d(x + w, 3, 2, 1), (C, 1, 1)), images(2, C, 9, 8)
    assert [saved.dtype for saved in saved_for_backward(train(model, x), x) if saved.dim() == 4] == [torch.int32]
    monkeypatch.setattr(contests, "CANDIDATES", {})
    ortmodule.register_kernel("ortmodule::MaxPoolGrad", "mine", lambda *_, **__: "never")(print)
    assert "MaxPoolGrad" in {node.op_type for node in ortmodule.explain(train(model, x)).graphs[0].graph.node}


RESAMPLING = [
    lambda x: F.interpolate(x, scale_factor=(2, 1.5)),
    lambda x: F.interpolate(x, (3, 11), mode="nearest-exact"),
    lambda x: F.interpolate(x, (x.shape[2] + 2, 4), mode="bilinear", align_corners=True),
    lambda x: F.interpolate(x, scale_factor=(0.7, 2.3), mode="bilinear"),
    lambda x: F.interpolate(x, (13, 3), mode="bicubic"),
    lambda x: F.avg_pool2d(x, 2),
    lambda x: F.avg_pool2d(x, (3, 2), (2, 1), 1, ceil_mode=True, count_include_pad=False),
    lambda x: F.avg_pool2d(x, 3, 2, (1, 0), ceil_mode=True),
    lambda x: F.adaptive_avg_pool2d(x, (4, 3)),
    lambda x: F.pad(x, (1, 2, 3, -1), "reflect"),
    lambda x: F.pad(x, (0, 2, 1, 3), "replicate"),
]


@pytest.mark.sweep
def test_resampling_of_every_kind():
    model = Function(lambda x, w: [resample(x * w) for resample in RESAMPLING], (C, 1, 1))
    batches = images(2, C, 6, 7), images(3, C, 9, 5, channels_last=False), images(0, C, 6, 7)
    wrapper = train(model, *batches, atol=5e-5)
    report = ortmodule.explain(wrapper)
    assert {("resample", "cpp"), ("resample_gradient", "cpp")} <= set(report.kernels)
    assert not any(node.op_type == "ATen" for graph in report.graphs for node in graph.graph.node)


def test_resampling_has_second_derivatives_and_leaves_a_divisor_to_aten():
    model = Function(lambda x, w: F.avg_pool2d(RESAMPLING[3](x * w), 2, divisor_override=3), (C, 1, 1))
    wrapper = assert_parity(ortmodule.ORTModule, model, differentiate_twice, atol=1e-4)
    assert list(ortmodule.explain(wrapper).rewrites).count("resample") == 1
