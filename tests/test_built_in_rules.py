"""Each rule file against the graph that it has not rewritten: the same outputs and gradients, with it and without."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fusion_checks import LAYERS, ROW, Function, X, rotary
from graph_transformers import load_rules, rewriter
from mixtures import mixture
from ortmodule import ORTModule
from parity import probe_loss

ROOT = Path(__file__).parents[1]
HEADS, LABELS = (2, 4, 5, 8), torch.tensor([3, -100, 0, 37, 9] * 3)


def attention(q, k, v, bias):
    scores = torch.tanh((q * 0.5) @ (k / 3).mT / 2) * 2 + bias
    return scores.masked_fill(torch.ones(5, 5).tril() == 0, -torch.inf).softmax(-1) @ v


def einsum_attention(q, k, v):
    return torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v)


def grouped_attention(q, k, v):
    k, v = (x[:, :2, None].expand(2, 2, 2, 5, 8).reshape(HEADS) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, torch.ones(5, 5).tril() > 0)


def flattened_linear(x, weight, bias):
    return torch.addmm(bias, x.view(-1, 38), weight).view(X).tanh()


def sums(x, bias):
    y = (x + bias).tanh()
    return y.mean(), y.sum(-1), y.mean(-1), y.amax(-1)


def columns(x):
    numbers, labels = torch.arange(38), LABELS[:, None]
    return x * (numbers == labels) + x.masked_fill(numbers < labels, 0)


def pixels(x, gain, weight, bias):
    y = (x.contiguous(memory_format=torch.channels_last) * gain).tanh()
    return y.mean((2, 3)), y.sum((0, 2, 3)), F.conv2d(x.transpose(1, 2), weight, bias).movedim(1, -1).tanh()


def shifted_windows(x):
    windows = x.roll((-1, -1), (1, 2)).view(2, 2, 2, 3, 2, 8).transpose(2, 3).reshape(12, 4, 8).tanh()
    return windows.view(2, 2, 3, 2, 2, 8).transpose(2, 3).reshape(x.shape).roll((1, 1), (1, 2)).sin()


def halved_convolution(x, weight):
    with torch.autocast("cpu", torch.bfloat16):
        return F.conv2d((x * 2).round(), weight).float()


PROGRAMS = {
    "1_views.toml": [(einsum_attention, *[HEADS] * 3)],
    "2_find.toml": [(attention, *[HEADS] * 3, (4, 5, 5))],
    "3_simplify.toml": [(grouped_attention, *[HEADS] * 3)],
    "activations.toml": [LAYERS["bias with gelu"], LAYERS["bias with tanh gelu"]],
    "adapters.toml": [(lambda x, a, b: x + F.linear(F.linear(x, a), b) * 0.3, X, (4, 38), (38, 4))],
    "add_rows.toml": [(lambda table: F.embedding(LABELS.abs() % 5, table) @ table.T, (5, 38))],
    "pixels.toml": [(pixels, HEADS, (4, 1, 1), (5, 5, 1, 1), (5,))],
    "convolutions.toml": [(halved_convolution, HEADS, (3, 4, 3, 3))],
    "products.toml": [(F.linear, (15, 38), (38, 38), ROW)],
    "columns.toml": [(columns, (15, 38))],
    "cross_entropy.toml": [(lambda logits: F.cross_entropy(logits, LABELS), (15, 38))],
    "experts.toml": [(mixture, (9, 8), (4, 8), (4, 12, 8), (4, 8, 12))],
    "normalization.toml": [LAYERS["layer norm with the residual"]],
    "softmax.toml": [LAYERS["softmax"], LAYERS["log softmax"]],
    "reshapes.toml": [(flattened_linear, X, (38, 38), ROW)],
    "rotary.toml": [(rotary, HEADS, (5, 8), (5, 8))],
    "shifts.toml": [(shifted_windows, (2, 4, 6, 8))],
    "sums.toml": [(sums, X, ROW)],
}
TOLERANCES = {"convolutions.toml": {"rtol": 2**-7, "atol": 1e-5}}  # its rules leave out one rounding to bfloat16
# The definitions are run in onnxruntime, and unscaling is compared with the plain loop bit for bit, in their own tests.
# Dropout's rules draw other masks than the operator that they replace.
FILES = [
    file
    for package in ("graph_transformers", "ortmodule")
    for file in sorted((ROOT / package).rglob("*.toml"))
    if file.parent.name != "definitions" and file.name not in ("unscale.toml", "dropout.toml")
]


def step(model, left_out):
    """The outputs and gradients of a wrapper that lacks the rules named in `left_out`, and the rules that fired."""
    outcomes = []

    class Rewriter(rewriter._Rewriter):
        def __init__(self, graph, rules, *rest):
            kept = {head: [rule for rule in own if rule.name not in left_out] for head, own in rules.items()}
            super().__init__(graph, kept, *rest)
            outcomes.append(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rewriter, "_Rewriter", Rewriter)
        outputs = ORTModule(model)()
        gradients = torch.autograd.grad(probe_loss(outputs), model.weights)
    return (outputs, gradients), {name for outcome in outcomes for name in outcome.fired}


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_a_rule_file_changes_no_result(file):
    names = {rule.name for rule in load_rules(file)}
    for program in PROGRAMS[file.name]:
        model = Function(*program)
        (rewritten, fired), (plain, still_fired) = step(model, ()), step(model, names)
        assert names & fired and not names & still_fired
        torch.testing.assert_close(rewritten, plain, **TOLERANCES.get(file.name, {"rtol": 1e-4, "atol": 1e-5}))
