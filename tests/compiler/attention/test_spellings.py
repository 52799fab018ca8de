"""However attention is written, it becomes one fused node and trains as in eager."""

import math
import random

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortmodule
from ortmodule_kernels.attention import flash_kernels  # noqa: F401  (the interpreter takes kernels that exist)
from parity import assert_parity, probe_loss, randn, train_step
from triton_targets import interpreting

B, H, D = 2, 4, 8
INF, LOWEST = math.inf, torch.finfo(torch.float32).min


class Layer(nn.Module):
    """Gives `attend` trainable [B, H, S, D] queries, keys and values, a bias, and a mask that empties one batch row."""

    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.qkv = nn.Parameter(torch.randn(3, H, 1, D))
        self.bias = nn.Parameter(torch.randn(H, 16, 16))
        self.temperature = nn.Parameter(torch.rand(H, 1, 1) + 1)

    def forward(self, x, real):
        q, k, v = x[0] * self.qkv[0], x[1] * self.qkv[1], x[2] * self.qkv[2]
        return self.attend(self, q, k, v, real)


def batch(length):
    real = torch.arange(length) >= torch.tensor([2, length])[:, None]
    return randn(3, B, H, length, D), real[:, None, None, :]


def check(attend, lengths=(5,), dtype=torch.float32, **settings):
    wrappers = []

    def wrap(model):
        wrappers.append(ortmodule.ORTModule(model, **settings))
        return wrappers[0]

    def run(net):
        for length in lengths:
            x, real = batch(length)
            yield train_step(net, x.to(dtype), real)

    tolerance = {"rtol": 0.02, "atol": 0.02} if dtype == torch.bfloat16 else {}
    assert_parity(wrap, Layer(attend).to(dtype), run, **tolerance)
    return ortmodule.explain(wrappers[0])


def nodes(report, op_type):
    return [node for node in report.graphs[-1].graph.node if node.op_type == op_type]


def fused(report):
    """The one fused node's optional operands and attributes."""
    assert not nodes(report, "Softmax"), report.near_misses
    assert any(operator == "attention" for operator, _ in report.kernels)
    (node,) = nodes(report, "Attention")
    operands = {role for role, name in zip(("bias", "keep"), node.input[3:]) if name}
    return operands | {a.name for a in node.attribute if a.name in ("causal", "window", "softcap") and (a.i or a.f)}


def tril(q):
    return torch.ones(q.shape[-2], q.shape[-2]).tril() > 0


def distance(q):
    positions = torch.arange(q.shape[-2])
    return positions[:, None] - positions[None, :]


def additive(real, level):
    return (1.0 - real.float()) * level


def learned(m, q):
    return m.bias[:, : q.shape[-2], : q.shape[-2]]


def fold(x):
    return x.flatten(0, 1)


def repeat(x):
    return x[:, :2, None].expand(B, 2, 2, *x.shape[2:]).reshape(x.shape)


def sdpa(m, q, k, v, real):
    return F.scaled_dot_product_attention(q, k, v)


def sdpa_padded(m, q, k, v, real):
    return F.scaled_dot_product_attention(q, k, v, real & (distance(q) >= 0), scale=0.3)


def sdpa_causal_grouped(m, q, k, v, real):
    return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)


def sdpa_cross_with_bias(m, q, k, v, real):
    return F.scaled_dot_product_attention(q[0, :, :3], k[0], v[0, ..., :5], learned(m, q)[:, :3])


def sdpa_with_five_axes(m, q, k, v, real):
    return F.scaled_dot_product_attention(*(x.unflatten(1, (2, 2)) for x in (q, k, v)), real[:, None])


def bert(m, q, k, v, real):
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    scores = q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1) / math.sqrt(D) + additive(real, LOWEST)
    return (scores.softmax(-1) @ v.permute(0, 2, 1, 3)).permute(0, 2, 1, 3)


def llama(m, q, k, v, real):
    scores = q @ repeat(k).transpose(2, 3) * D**-0.5 + torch.where(real & tril(q), 0, LOWEST)
    return F.softmax(scores, -1, dtype=torch.float32).to(q.dtype) @ repeat(v), v


def scaled_before_the_product(m, q, k, v, real):
    scores = (q.float() * D**-0.25) @ (k.mT.float() * D**-0.25)
    return scores.softmax(-1).to(v.dtype) @ v


def sliced_mask(m, q, k, v, real):
    return ((q / 2) @ (k * 0.5).mT + m.bias.detach()[0, :5][:, :5]).softmax(3) @ v


def hand_written_causal(m, q, k, v, real):
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~tril(q), -INF).softmax(-1) @ v


def additive_causal(m, q, k, v, real):
    return (q @ k.mT + torch.full(tril(q).shape, -INF).triu(1) + learned(m, q)).softmax(-1) @ v


def sliding_window(m, q, k, v, real):
    return torch.where((distance(q) >= 0) & (distance(q) < 3), q @ k.mT, -1e9).softmax(-1) @ v


def filled_then_scaled(m, q, k, v, real):
    return ((q @ k.mT).masked_fill(real == 0, -1e4) / 4).softmax(-1) @ v


def two_masks_in_place(m, q, k, v, real):
    scores = q @ k.mT
    scores.masked_fill_(~real, -INF).masked_fill_(~tril(q), -INF)
    return scores.softmax(-1) @ v


def two_fills(m, q, k, v, real):
    return (q @ k.mT).masked_fill(~tril(q), -INF).masked_fill(~real, -1e9).softmax(-1) @ v


def filled_then_biased(m, q, k, v, real):
    return (torch.where(tril(q), q @ k.mT, torch.full([], LOWEST)) + additive(real, LOWEST)).softmax(-1) @ v


def soft_capped(m, q, k, v, real):
    return (torch.tanh(q @ k.mT * 0.5 / 3) * 3 - learned(m, q) + additive(real, LOWEST)).softmax(-1) @ v


def learned_temperature(m, q, k, v, real):
    scores = q @ k.mT * m.temperature + learned(m, q)
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def one_key_head(m, q, k, v, real):
    return (q @ k[:, :1].mT).softmax(-1) @ v[:, :1]


def one_matrix(m, q, k, v, real):
    return (q[0, 0] @ k[0, 0].T).softmax(-1) @ v[0, 0]


def folded_heads(m, q, k, v, real):
    scores = torch.bmm(fold(q), fold(k).mT).unflatten(0, (B, H)) + additive(real, LOWEST)
    return torch.bmm(fold(scores).softmax(-1), fold(v))


def baddbmm_with_slopes(m, q, k, v, real):
    slopes = m.bias[:, :1, : q.shape[2]].repeat(B, 1, 1)
    scores = slopes.baddbmm(fold(q), fold(k).mT, beta=0.5, alpha=0.3).unflatten(0, (B, H))
    return torch.bmm(fold(scores.masked_fill(~real, LOWEST).softmax(-1)), fold(v))


def baddbmm_into_a_buffer(m, q, k, v, real):
    buffer = torch.empty(B * H, q.shape[2], q.shape[2])
    return torch.baddbmm(buffer, fold(q), fold(k).mT, beta=0, alpha=0.3).softmax(-1) @ fold(v)


def einsum(m, q, k, v, real):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.3
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~real, -1e9).softmax(-1), v)


SPELLINGS = {
    sdpa: "",
    sdpa_padded: "causal keep",
    sdpa_causal_grouped: "causal",
    sdpa_cross_with_bias: "bias",
    sdpa_with_five_axes: "keep",
    bert: "bias",
    llama: "bias",
    scaled_before_the_product: "",
    sliced_mask: "bias",
    hand_written_causal: "causal",
    additive_causal: "causal bias",
    sliding_window: "causal window",
    filled_then_scaled: "keep",
    two_masks_in_place: "causal keep",
    two_fills: "keep bias",
    filled_then_biased: "keep bias",
    soft_capped: "softcap bias",
    learned_temperature: "bias",
    one_key_head: "",
    one_matrix: "",
    folded_heads: "bias",
    baddbmm_with_slopes: "keep bias",
    baddbmm_into_a_buffer: "",
    einsum: "keep",
}


@pytest.mark.parametrize("attend", SPELLINGS)
def test_spelling(attend):
    assert fused(check(attend)) == set(SPELLINGS[attend].split())


@pytest.mark.parametrize("attend", [sliding_window, folded_heads, einsum])
def test_symbolic_lengths(attend):
    report = check(attend, lengths=(5, 7, 11))
    assert len(report.graphs) <= 2
    assert fused(report) == set(SPELLINGS[attend].split())


@pytest.mark.parametrize("attend", [llama, sdpa_causal_grouped, one_key_head])
def test_shared_keys_are_not_repeated(attend):
    report = check(attend)
    heads = {info.name: info.type.tensor_type.shape.dim[1:2] for info in report.graphs[0].graph.value_info}
    assert all(heads[name][0].dim_value < H for name in nodes(report, "Attention")[0].input[1:3])


@pytest.mark.parametrize("attend", [scaled_before_the_product, sdpa_causal_grouped, hand_written_causal])
def test_half_precision_reaches_the_kernel_as_it_is(attend):
    report = check(attend, dtype=torch.bfloat16)
    assert fused(report) == set(SPELLINGS[attend].split())
    dtypes = {info.name: info.type.tensor_type.elem_type for info in report.graphs[0].graph.value_info}
    assert {dtypes[name] for name in nodes(report, "Attention")[0].input[:3]} == {onnx.TensorProto.BFLOAT16}


def pick_step(pick):
    """One random step on the scores, as a function of (model, scores, q, real)."""
    level = pick([-INF, -1e4, -3.0, torch.finfo(torch.float64).min])
    masks = [lambda q, real: tril(q), lambda q, real: distance(q).abs() < 2, lambda q, real: real]
    # An emptied row of -inf is NaN in eager too. After several steps, its NaN may reach other gradients than eager's.
    seen = pick(masks[:2] if level == -INF else masks)
    return pick(
        [
            lambda m, s, q, real: s * 0.5,
            lambda m, s, q, real: s / m.temperature,
            lambda m, s, q, real: s + learned(m, q),
            lambda m, s, q, real: s + torch.zeros(q.shape[2], dtype=s.dtype).where(seen(q, real), level),
            lambda m, s, q, real: s.masked_fill(~seen(q, real), level),
            lambda m, s, q, real: torch.where(seen(q, real), s, level),
            lambda m, s, q, real: (s / 2).tanh() * 2,
            lambda m, s, q, real: (fold(s) - m.bias[0, 0, : q.shape[2]]).unflatten(0, (B, H)),
        ]
    )


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(8, 160))])
def test_any_order_of_steps_is_fused_or_explained(seed):
    pick = random.Random(seed).choice
    steps = [pick_step(pick) for _ in range(pick([2, 3, 4]))]

    def attend(m, q, k, v, real):
        scores = q @ k.mT
        for step in steps:
            scores = step(m, scores, q, real)
        return scores.softmax(-1) @ v

    report = check(attend, dtype=torch.float64)
    assert "weighted_values" in report.rewrites
    assert nodes(report, "Attention") or report.near_misses


@pytest.mark.parametrize("attend", [hand_written_causal, sdpa_padded])
def test_nothing_in_the_graph_is_quadratic_in_the_length(attend):
    values = check(attend, lengths=(5, 7)).graphs[-1].graph.value_info
    assert max(sum(dim.HasField("dim_param") for dim in value.type.tensor_type.shape.dim) for value in values) == 1


def weights_are_read(m, q, k, v, real):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def scores_are_read(m, q, k, v, real):
    scores = q @ k.mT * 0.5
    return (scores * 2).masked_fill(~real, -1e9).softmax(-1) @ v, scores.mean()


def softmax_over_queries(m, q, k, v, real):
    return (q @ k.mT).softmax(-2) @ v


def learned_bias_after_a_finite_fill(m, q, k, v, real):
    return ((q @ k.mT).masked_fill(~real, -1e4) + learned(m, q)).softmax(-1) @ v


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (weights_are_read, "from Identity, is a graph output"),
        (scores_are_read, "from Mul, is also used outside the match"),
        (softmax_over_queries, "2 is not -1"),
        (learned_bias_after_a_finite_fill, "`level == -inf or not present(bias)` does not hold"),
    ],
)
def test_a_near_miss_stays_unfused_and_right(attend, reason):
    report = check(attend)
    assert not nodes(report, "Attention") and "attention" not in report.rewrites
    assert any(reason in miss for miss in report.near_misses), report.near_misses


def test_both_switches_off_leave_attention_unfused(monkeypatch):
    monkeypatch.setenv("ORTMODULE_USE_EFFICIENT_ATTENTION", "0")
    monkeypatch.setenv("ORTMODULE_USE_FLASH_ATTENTION", "0")
    assert nodes(check(sdpa_padded), "Softmax")


def test_a_switch_forces_its_back_end():
    assert ("attention", "efficient") in check(hand_written_causal, use_efficient_attention=True).kernels
    with interpreting():
        report = check(hand_written_causal, use_efficient_attention=True, use_flash_attention=True)
    assert ("attention", "flash") in report.kernels


@pytest.mark.parametrize("spelled_out", [True, False])
def test_backward_uses_the_dropout_mask_of_forward(spelled_out):
    class Dropping(nn.Module):
        def forward(self, q, v):
            if spelled_out:
                return F.dropout((q @ q.mT / 8).softmax(-1), 0.25) @ v
            return F.scaled_dot_product_attention(q, q, v, dropout_p=0.25, scale=1 / 8)

    net = ortmodule.ORTModule(Dropping())
    q, v = torch.randn(B, H, 32, D, requires_grad=True), torch.eye(32).repeat(B, H, 1, 1).requires_grad_()
    weights = net(q, v)  # with an identity for the values, the output shows the mask
    expected = ((q @ q.mT / 8).softmax(-1) * (weights != 0) / 0.75) @ v
    torch.testing.assert_close(weights, expected)
    torch.testing.assert_close(*(torch.autograd.grad(probe_loss(y), (q, v)) for y in (weights, expected)))
    assert 0.22 < (weights == 0).float().mean() < 0.28
    assert not torch.equal(weights, net(q, v))
    assert fused(ortmodule.explain(net)) == set()


def test_every_size_may_be_symbolic():
    class Both(nn.Module):
        def forward(self, q, k):
            return F.scaled_dot_product_attention(q, k, k) + (k @ q.mT / q.shape[-1] ** 0.5).softmax(-1) @ q

    net = ortmodule.ORTModule(Both())
    for shape in (2, 3, 4, 5), (3, 4, 6, 7), (5, 2, 9, 3):
        inputs = [torch.randn(shape, requires_grad=True) for _ in range(2)]
        results = net(*inputs), net.module(*inputs)
        torch.testing.assert_close(*([y, *torch.autograd.grad(probe_loss(y), inputs)] for y in results))
    assert ortmodule.explain(net).rewrites.count("attention") == 4


def test_keys_and_values_from_two_arguments():
    class Cross(nn.Module):
        def forward(self, q, k, v):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    net = ortmodule.ORTModule(Cross())
    for length in 6, 3:
        inputs = [torch.randn(2, rows, 8, requires_grad=True) for rows in (4, length, length)]
        results = net(*inputs), net.module(*inputs)
        torch.testing.assert_close(*([y, *torch.autograd.grad(probe_loss(y), inputs)] for y in results))
    assert ortmodule.explain(net).rewrites.count("attention") == 1


def test_second_derivatives(wrap):
    def run(net):
        gradients = torch.autograd.grad(probe_loss(net(*batch(5))), (net.qkv, net.bias), create_graph=True)
        sum(gradient.square().sum() for gradient in gradients).backward()
        yield gradients

    assert_parity(wrap, Layer(additive_causal), run)


def test_a_saved_graph_runs_in_onnxruntime():
    model, (x, real) = Layer(sdpa_padded), batch(5)
    net = ortmodule.ORTModule(model)
    with torch.no_grad():
        expected = net(x, real)
    report = ortmodule.explain(net)
    assert fused(report)
    session = onnxruntime.InferenceSession(report.graphs[0].SerializeToString())
    feed = {"x": x.numpy(), "real": real.numpy(), "_original_module.qkv": model.qkv.detach().numpy()}
    torch.testing.assert_close(torch.from_numpy(session.run(None, feed)[0]), expected)
