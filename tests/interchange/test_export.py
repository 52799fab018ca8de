"""`export` against eager, with stock onnxruntime running the file at other sizes than the example's."""

import collections
import warnings

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ortmodule
from onnx_files import run_in_onnxruntime
from ortmodule.interchange import exporting


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def written_into(x):
    y = x.clone()
    y[:, 1::2] *= 2
    y[0] = 3
    y[y > 1] = -1
    y[:, torch.tensor([1, 0]), :, torch.tensor([2, 3])] = x[:, 0, :, 0]
    return F.elu(y, inplace=True)


INDEX = torch.tensor([[1, 0], [-1, 1]])
PROGRAMS = {
    "writes": written_into,
    "index": lambda x: (x[:, INDEX], x[:, INDEX, INDEX], x[INDEX, :, INDEX[0]], x.select(1, x.shape[2] - x.shape[1])),
    "rearrange": lambda x: (x.flip(1, 3), x.repeat(2, 1, 1, 1, 2), x.roll((1, -2), (1, 2)), x.unfold(2, 3, 2)),
    "scatter": lambda x: x.scatter_add(1, x.argsort(1)[:, :2], x).scatter(1, x.argmin(1, keepdim=True), 5.0),
    "extremes": lambda x: (*x.max(1), x.min(), x.argmax(), *x.topk(2), *x.sort(2, descending=True), x.prod(1)),
    "moments": lambda x: (x.var((0, 2)), x.std(), x.norm(dim=1), x.logsumexp(1), (x > 2).any(1), (x > -2).all()),
    "division": lambda x: (
        x % 0.7,
        x // -0.3,
        (x * 9).long() // 2,
        (x * 9).long() % -4,
        x.div(0.3, rounding_mode="trunc"),
    ),
    "activations": lambda x: (F.softplus(x), F.softplus(x, 2), F.hardswish(x), F.mish(x), F.relu6(x), F.glu(x, 1)),
    "logarithms": lambda x: (x.abs().log1p(), (x * 1e-6).expm1() * 1e6, x.abs().log2(), F.logsigmoid(x)),
    "booleans": lambda x: (torch.where(x > 0, x > 1, x < -1), (x > 0) * (x < 1), ~x.long() & 5, x.long().abs()),
    "pooling": lambda x: (F.avg_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, (3, 2)), F.max_pool1d(x[0], 2)),
    "resize": lambda x: (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (7, 5), mode="bilinear"),
        F.interpolate(x, scale_factor=1.5, mode="bicubic", align_corners=True),
    ),
    "padding": lambda x: (F.pad(x, (1, 2, 0, 1), "reflect"), F.pad(x, (1, 2, 0, 1), "replicate")),
    "layers": nn.Sequential(
        nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.PReLU(4)
    ),
    "losses": lambda x: F.cross_entropy(x, x.argmax(1), label_smoothing=0.1) + F.smooth_l1_loss(x, x * x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_operators_have_standard_forms_that_hold_at_other_sizes(name, tmp_path):
    model, path = Function(PROGRAMS[name]), tmp_path / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        ortmodule.export(model, torch.randn(2, 4, 6, 8), path)
    onnx.checker.check_model(path, full_check=True)
    x = torch.randn(3, 4, 7, 10)
    expected = model(x)
    actual = list(run_in_onnxruntime(path, {"x": x}).values())
    torch.testing.assert_close(
        actual, list(expected) if isinstance(expected, tuple) else [expected], atol=1e-4, rtol=1e-4
    )


Scores = collections.namedtuple("Scores", "best all")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.dropout = nn.Embedding(20, 16), nn.BatchNorm1d(16), nn.Dropout(0.5)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, 20)
        self.head.weight = self.embedding.weight
        self.register_buffer("temperature", torch.full((20,), 2.0))
        self.history = []

    def forward(self, tokens, padding=None, shift=0.0):
        x = self.norm(self.embedding(tokens).mT).mT
        self.last = scores = self.head(self.dropout(self.encoder(x, src_key_padding_mask=padding))) / self.temperature
        self.history.append(len(self.history))
        return {"tokens": tokens, "scores": Scores(scores.amax(-1), scores + shift), "nothing": None}


def tagger_inputs(batch, length):
    return {"tokens": torch.randint(20, (batch, length)), "padding": torch.arange(length).expand(batch, -1) > 2}


@pytest.mark.filterwarnings("error:the export")
def test_a_wrapped_model_keeps_its_names_and_is_left_as_it_was(tmp_path, wrap):
    model, path, example = Tagger(), tmp_path / "model.onnx", tagger_inputs(1, 5)
    model.norm.running_mean.normal_()
    model.encoder = wrap(model.encoder)
    ortmodule.export(wrap(model), (example["tokens"],), path, {"padding": example["padding"], "shift": 1.5})
    assert all(part.training for part in model.modules()) and isinstance(model.encoder, ortmodule.ORTModule)
    assert not hasattr(model, "last") and not model.history and type(model.head.bias.data) is torch.Tensor

    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    statistics = {"norm.running_mean", "norm.running_var"}
    assert {tensor.name for tensor in graph.initializer} == {*dict(model.named_parameters()), *statistics}
    model.encoder = model.encoder.module
    for inputs in (tagger_inputs(3, 9), tagger_inputs(1, 1)):
        best, scores = model.eval()(**inputs, shift=1.5)["scores"]
        expected = {"tokens_": inputs["tokens"], "scores_best": best, "scores_all": scores}
        torch.testing.assert_close(run_in_onnxruntime(path, inputs), expected, atol=1e-4, rtol=1e-4)


def test_a_branch_on_a_size_is_reported(tmp_path):
    model = Function(lambda x: x.sin() if x.shape[0] > 10 else x.cos())
    with pytest.warns(UserWarning, match="holds for sizes with x_dim0 <= 10"):
        ortmodule.export(model, torch.randn(4), tmp_path / "model.onnx")


def test_a_size_of_one_that_the_model_needs_stays_fixed(tmp_path):
    model, x = Function(lambda x: x.squeeze(1).softmax(1)), torch.randn(3, 1, 5)
    ortmodule.export(model, x[:1], tmp_path / "model.onnx")
    torch.testing.assert_close(run_in_onnxruntime(tmp_path / "model.onnx", {"x": x})["output"], model(x))


def test_last_states_of_an_lstm_have_eagers_shape(tmp_path):
    model, x = Function(nn.LSTM(4, 3)), torch.randn(2, 3, 4)
    with warnings.catch_warnings(action="ignore"):
        ortmodule.export(model, x, tmp_path / "model.onnx")
    y, states = model(x)
    torch.testing.assert_close(list(run_in_onnxruntime(tmp_path / "model.onnx", {"x": x}).values()), [y, *states])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.lgamma() + x.digamma(), r"aten.lgamma \(at .*test_export.py:\d+\), aten.digamma"),
        (lambda x: x if x.sum() > 0 else -x, r"depends on a tensor's values.*test_export.py"),
    ],
)
def test_a_failed_export_says_why_and_leaves_the_old_file(function, message, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(NotImplementedError, match=message):
        ortmodule.export(Function(function), torch.rand(3), path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(model, path, **options):
        path.write_bytes(b"half")
        raise OSError("no space left")

    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    monkeypatch.setattr(exporting.ir, "save", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        ortmodule.export(nn.Linear(3, 3), torch.rand(2, 3), path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_large_weights_go_to_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "MAX_INLINE_BYTES", 10_000)
    model, path, x = nn.Linear(100, 100), tmp_path / "model.onnx", torch.randn(2, 100)
    ortmodule.export(model, x, path)
    assert path.stat().st_size < 2000 and (tmp_path / "model.onnx.data").stat().st_size >= 40_000
    torch.testing.assert_close(run_in_onnxruntime(path, {"input": x})["output"], model(x))


def test_meta_weights_are_refused(tmp_path):
    with pytest.raises(ValueError, match="weight: it is on the meta device"):
        ortmodule.export(nn.Linear(3, 3, device="meta"), torch.empty(2, 3, device="meta"), tmp_path / "model.onnx")
