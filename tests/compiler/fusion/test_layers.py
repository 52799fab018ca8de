"""What transformers spend their time on is one kernel forward and one backward, and agrees with eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortmodule
from fusion_checks import LAYERS, ROW, Function, X, check, kernels_of, rotary

HALF = {"rtol": 3e-2, "atol": 3e-2}


def assert_one_kernel_each_way(forward, backward):
    assert len(forward) == len(backward) == 1, (forward, backward)
    assert forward[0].startswith("fused_") and backward[0].startswith("fused_")


@pytest.mark.parametrize("layer", LAYERS)
def test_float32(layer):
    assert_one_kernel_each_way(*check(Function(*LAYERS[layer])))


@pytest.mark.parametrize("layer", ["layer norm with the residual", "bias with gelu", "swiglu", "softmax"])
def test_bfloat16(layer):
    forward, backward = check(Function(*LAYERS[layer]).bfloat16(), **HALF)
    assert forward[-1].startswith("fused_") and backward[0].startswith("fused_")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rotary_embedding(dtype):
    model = Function(lambda cos, sin, x: rotary(x.transpose(1, 2), cos, sin).to(dtype), (2, 5, 3, 8)).to(dtype)
    tolerances = HALF if dtype == torch.bfloat16 else {}
    assert_one_kernel_each_way(*check(model, (torch.randn(5, 8), torch.randn(5, 8)), **tolerances))


def test_dropout_with_the_residual_uses_one_mask_both_ways():
    model = Function(lambda x, bias, residual: F.dropout(x + bias, 0.25) + residual, X, ROW, X)
    x, bias, residual = model.weights
    wrapped = ortmodule.ORTModule(model)
    y = wrapped()
    y.backward(torch.ones(X))
    assert 0.15 < (x.grad == 0).float().mean() < 0.35
    torch.testing.assert_close(x.grad.unique(), torch.tensor([0, 1 / 0.75]))
    torch.testing.assert_close(y, (x + bias) * x.grad + residual)
    torch.testing.assert_close(bias.grad, x.grad.sum((0, 1)))
    assert kernels_of(wrapped) == (["fused_dropout"], ["fused_dropout_grad"])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
def test_cross_entropy(reduction, weighted):
    weights = torch.rand(37) if weighted else None
    model = Function(lambda labels, logits: F.cross_entropy(logits, labels, weights, reduction=reduction), (6, 37))
    batches = [(torch.tensor([0, 36, -100, 17, 16, -100]),), (torch.full((6,), -100),)]
    forward, backward = check(model, *batches)
    assert "fused_cross_entropy" in forward and backward[-1] == "fused_cross_entropy_grad"


@pytest.mark.parametrize("label", [37, -1])
def test_a_label_out_of_range_raises(label):
    wrapped = ortmodule.ORTModule(Function(lambda labels, logits: F.cross_entropy(logits, labels), (6, 37)))
    wrapped(torch.arange(6))
    with pytest.raises(IndexError, match="out of bounds"):
        wrapped(torch.tensor([0, 1, 2, 3, 4, label]))


@pytest.mark.parametrize("returns_logits", [False, True])
def test_a_tied_embedding_adds_its_rows_to_the_projections_gradient(returns_logits):
    def tied(tokens, table):
        logits = F.linear(F.embedding(tokens, table).tanh(), table)
        return (logits.pow(2).mean(), logits)[: 1 + returns_logits]

    _, backward = check(Function(tied, (11, 8)), (torch.tensor([[1, 3, 3], [10, 0, 1]]),))
    assert "add_rows" in backward and "gather_grad_pooled" not in backward


def test_a_gradient_that_crosses_stages_is_added_to_once_in_each_backward(monkeypatch):
    monkeypatch.setattr("ortmodule.compiler.training.stages.SMALLEST_STAGE", 0)
    model = Function(lambda tokens, table, w: F.linear(F.embedding(tokens, table) @ w, table).sum(), (11, 8), (8, 8))
    tokens, wrapped = torch.tensor([1, 3, 3]), ortmodule.ORTModule(model)
    (expected,), loss = torch.autograd.grad(model(tokens), model.weights[0]), wrapped(tokens)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, model.weights[0], retain_graph=True)[0], expected)
    assert len(ortmodule.explain(wrapped).programs) > 2 and "add_rows" in kernels_of(wrapped)[1]


def test_an_arriving_gradient_is_never_written_to():
    model = Function(lambda tokens, table: (table + 1, F.embedding(tokens, table)), (11, 8))
    arriving = torch.ones(11, 8)
    torch.autograd.backward(ortmodule.ORTModule(model)(torch.tensor([2])), [arriving, torch.ones(1, 8)])
    assert (arriving == 1).all() and model.weights[0].grad.sum() == 96


@pytest.mark.parametrize("used", [0, 1])
def test_either_use_of_a_table_may_have_no_gradient(used):
    model = Function(lambda tokens, table: (F.embedding(tokens, table), table.tanh()), (11, 8))
    tokens, wrapped = torch.tensor([1, 3, 3]), ortmodule.ORTModule(model)
    torch.testing.assert_close(
        *(torch.autograd.grad(net(tokens)[used].sum(), model.weights) for net in (wrapped, model))
    )


def test_a_linear_layer_on_flattened_rows_does_not_split_its_neighbours():
    def layer(x, weight, bias):
        return torch.addmm(bias, x.tanh().view(-1, 38), weight).view(3, 5, 38).softmax(-1)

    _, backward = check(Function(layer, X, (38, 38), ROW))
    assert "reduce_sum" not in backward and backward[0].startswith("fused_softmax_grad")


def test_nan_and_infinity_spread_as_in_eager():
    x = torch.randn(5, 38)
    x[0, 3], x[1, 37], x[2, 0], x[3] = torch.nan, torch.inf, -torch.inf, -torch.inf
    check(Function(lambda x, y: ((x + y).softmax(-1), F.layer_norm(x + y, ROW), (x + y).relu()), (5, 38)), (x,))


def test_a_gradient_of_lazy_zeros_arrives_as_zeros():
    model = Function(*LAYERS["bias with gelu"])
    ortmodule.ORTModule(model)().sgn().sum().backward()
    assert not model.weights[0].grad.any()


def test_logarithmic_buckets_are_eagers():
    def buckets(distance, table):
        return table[((distance / 3).log() / math.log(3) * 4).long()]

    forward, _ = check(Function(buckets, (64,)), (3.0 ** torch.arange(1, 13),))
    assert "log" in forward


def test_without_a_compiler_nothing_is_taken_apart(monkeypatch):
    monkeypatch.setattr("ortmodule.compiler.fusion.roles._compiles", lambda device: False)
    assert check(Function(*LAYERS["bias with gelu"])) == (["add", "gelu"], ["gelu_grad", "reduce_sum"])


@pytest.mark.parametrize("shape", [(5, 0), (0, 5)])
def test_softmax_of_nothing(shape):
    check(Function(*LAYERS["softmax"][:1], shape))


def test_a_language_models_tied_table_is_never_copied(monkeypatch):
    def language_model(tokens, table, weight):
        logits = F.linear(F.embedding(tokens, table) @ weight, table)
        return F.cross_entropy(logits, tokens), logits

    monkeypatch.setattr("ortmodule.compiler.training.stages.SMALLEST_STAGE", 0)
    model, tokens = Function(language_model, (1100, 8), (8, 8)), torch.tensor([1, 3, 3, 1099])
    (expected,), wrapped = torch.autograd.grad(model(tokens)[0], model.weights[0]), ortmodule.ORTModule(model)
    wrapped(tokens)[0].backward()
    torch.testing.assert_close(model.weights[0].grad, expected, rtol=1e-4, atol=1e-5)
    backward = "".join(ortmodule.explain(wrapped).programs[1:])
    assert "add_rows" in backward and "copy" not in backward


@pytest.mark.parametrize("activation", [F.relu6, F.hardtanh_, F.hardsigmoid, F.hardswish])
def test_piecewise_activations_with_their_corners(activation):
    model = Function(lambda x, zero: activation(x + zero * 0.5), (2, 29))
    model.weights[0].data.zero_()
    assert_one_kernel_each_way(*check(model, (torch.arange(-7, 7.5, 0.5),)))


def test_channels_last_images_between_convolutions():
    layers = [nn.Conv2d(3, 20, 3, bias=False), nn.BatchNorm2d(20), nn.ReLU6(inplace=True), nn.Conv2d(20, 4, 1)]
    forward, _ = check(nn.Sequential(*layers), (torch.randn(2, 3, 7, 7) * 5,), rtol=1e-3, atol=1e-4)
    assert any("hardtanh" in name for name in forward)


def test_an_outer_product_is_computed_by_each_kernel_that_needs_it():
    def gated(column, row, gate, weight):
        outer = column * row
        return (((outer * gate).tanh() @ weight) * outer).sum(-1)

    wrapped = ortmodule.ORTModule(model := Function(gated, (300, 1), (1, 256), (300, 256), (256, 256)))
    with torch.no_grad():
        torch.testing.assert_close(wrapped(), model(), rtol=1e-3, atol=1e-2)
    (program,) = ortmodule.explain(wrapped).programs
    assert [line.partition(" = ")[0].count("v") for line in program.splitlines() if "= fused" in line] == [1, 1]


def through_two_views(h):
    return (h.view(6, 6) * h.view(6, 6).T).tanh().exp().sqrt()


PRODUCTS = {
    "read once": (lambda h, w: h.tanh().exp().sqrt() @ w, True),
    "a view is read once": (lambda h, w: h.view(3, 12).tanh().exp().sqrt().view(6, 6) @ w, True),
    "a view is read later": (lambda h, w: h.tanh().exp().sqrt() @ h.T, False),
    "a view is a result": (lambda h, w: (h.tanh().exp().sqrt() @ w, h[1:]), False),
    "two views at once": (lambda h, w: through_two_views(h) @ w, False),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_kernel_writes_over_a_product_only_if_nothing_else_needs_it(name):
    rest, is_spare = PRODUCTS[name]
    model = Function(lambda x, w: rest(x @ w, w), (6, 6), (6, 6))
    with torch.no_grad():
        torch.testing.assert_close((wrapped := ortmodule.ORTModule(model))(), model())
    (program,) = ortmodule.wrapper.session_of(wrapped).record.plans[0].programs
    assert {"spare" in node.attributes for node in program.graph if node.op_type == "FusedGroup"} == {is_spare}
