"""Which initializers train."""

import pytest
import torch
from torch.testing import assert_close

import ortmodule
from onnx_files import write

FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)
SLOPES = torch.linspace(-1, 1, 25).view(5, 5)
ADDED = "s = Add(x, t) y = Softmax(s)"


def hiding(fill, others=0.0):
    return torch.where(FUTURE, fill, others)


MASKS = {
    "infinity": (ADDED, hiding(-torch.inf)),
    "finfo.min": (ADDED, hiding(torch.finfo(torch.float32).min)),
    "-1e9": (ADDED, hiding(-1e9)),
    "-1e4": (ADDED, hiding(-1e4)),
    "-100": (ADDED, hiding(-100.0)),
    "float16": ("c = Cast <to = 1> (t) s = Add(x, c) y = Softmax(s)", hiding(-65504.0, SLOPES).half()),
    "with slopes": ("m = Transpose(t) s = Add(x, m) y = Softmax(s)", hiding(-1e9, SLOPES)),
    "of logits": ("y = Add(x, t)", hiding(-1e9)[2]),
    "a fill": ("m = Mul(x, t) s = Add(x, m) y = Softmax(s)", torch.tensor([-1e4])),
    "multiplied": ("m = Transpose(t) y = Mul(x, m)", hiding(0.0, 1.0)),
    "a bound": ("y = Min(x, t)", hiding(torch.inf, SLOPES)),
    "class weights": ("i = ArgMax <keepdims = 0> (x) y = SoftmaxCrossEntropyLoss(x, i, t)", torch.arange(1.0, 6)),
}
WEIGHTS = {
    "a learned bias": (ADDED, SLOPES),
    "zeros": (ADDED, torch.zeros(5, 5)),
    "ones": ("y = Mul(x, t)", torch.ones(5, 5)),
    "an identity": ("y = MatMul(x, t)", torch.eye(5)),
    "a forget gate's bias": ("y = Add(x, t)", torch.tensor([0.0, 1, 0, 0, 0])),
    "an outlier": ("s = MatMul(x, t) y = Softmax(s)", hiding(-2e4, SLOPES)),
    "a bias that bans a class": (ADDED, hiding(-1e4, SLOPES)[3]),
    "a large offset": ("y = Add(x, t)", torch.tensor([-2e4])),
}


def imported(folder, nodes, t, **options):
    path = write(folder / "model.onnx", f"g (float[5, 5] x) => (float[] y) {{ {nodes} }}", t=t)
    return ortmodule.from_onnx(path, **options)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_or_a_table_is_a_buffer_in_the_state_dict(name, tmp_path):
    model = imported(tmp_path, *MASKS[name])
    assert not list(model.parameters())
    assert_close(model.state_dict(), {"t": MASKS[name][1]})


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_weight_that_looks_like_one_trains(name, tmp_path):
    assert list(dict(imported(tmp_path, *WEIGHTS[name]).named_parameters())) == ["t"]


@pytest.mark.parametrize("t", [hiding(-1e4, SLOPES), torch.tensor(0.5)], ids=["mask", "scalar"])
def test_what_is_named_trainable_trains(t, tmp_path):
    model, x = imported(tmp_path, "s = Mul(x, t) y = Softmax(s)", t, trainable="t"), torch.rand(5, 5)
    losses = model(x).square().sum(), (x * model.t).softmax(1).square().sum()
    assert_close(*(torch.autograd.grad(loss, model.t) for loss in losses))
    for options in {"trainable": ["u"]}, {"trainable": ["t"], "frozen": ["t"]}:
        with pytest.raises(ValueError, match="cannot train"):
            imported(tmp_path, ADDED, t, **options)


def test_attention_with_a_stored_mask_is_fused_and_stays_finite_under_weight_decay(tmp_path):
    text = """g (float[2, 5, 4] x) => (float[2, 5, 4] y) {
        q = MatMul(x, w)  k = Transpose <perm = [0, 2, 1]> (x)  product = MatMul(q, k)
        scores = Add(product, mask)  p = Softmax(scores)  y = MatMul(p, x)
    }"""
    mask, x = hiding(-torch.inf), torch.randn(2, 5, 4)
    model = ortmodule.from_onnx(write(tmp_path / "model.onnx", text, w=torch.randn(4, 4), mask=mask)).train()
    model(x).sum().backward()
    torch.optim.Adam(model.parameters(), weight_decay=0.01).step()
    assert_close(model(x), (x @ model.w @ x.mT + mask).softmax(-1) @ x)
    assert "attention" in ortmodule.explain(model).rewrites
