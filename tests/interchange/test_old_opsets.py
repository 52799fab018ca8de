"""Files of opsets before 13, against onnxruntime where that still runs them."""

from pathlib import Path

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import ortmodule
from onnx_files import run_in_onnxruntime, write

SHAPE = (2, 3, 4, 5)
# What hides the rank from shape inference, as a computed shape does in real files.
HIDDEN = "s = Shape(given) kept = Compress(s, every) x = Reshape(given, kept)"
CONSTANTS = {
    "every": torch.ones(4, dtype=torch.bool),
    "scales": torch.tensor([1, 1, 1.5, 2.0]),
    "halves": torch.tensor([1, 1, 0.6, 0.5]),
    "nothing": torch.zeros(0),
    "channels": torch.tensor([0.5, 1.0, 2.0]),
    "planes": torch.linspace(0.5, 2, 60).view(3, 4, 5),
    "places": torch.tensor([2, 0, 1]).view(1, 3, 1, 1).expand(SHAPE).contiguous(),
    "two": torch.tensor([2]),
}
CASES = [
    *[(opset, f"y = {name} {axis} (x)") for opset in (9, 11) for name in ("Softmax", "LogSoftmax", "Hardmax")
      for axis in ("", "<axis = 0>", "<axis = 2>", "<axis = 3>", "<axis = -1>")],
    *[(opset, "y = Dropout <ratio = 0.25> (x)") for opset in (7, 10)],
    *[(opset, "y, unread = Dropout <ratio = 0.25> (x)") for opset in (7, 9, 10)],
    (12, "y = Dropout(x)"),
    *[(7, f'y = Upsample <mode = "{mode}", scales = [1.0, 1.0, 1.5, 2.0]> (x)') for mode in ("nearest", "linear")],
    *[(9, f'y = Upsample <mode = "{mode}"> (x, scales)') for mode in ("nearest", "linear")],
    *[(10, f'y = Resize <mode = "{mode}"> (x, scales)') for mode in ("nearest", "linear")],
    (10, 'y = Resize <mode = "linear"> (x, halves)'),
    (11, 'y = Resize <mode = "linear"> (x, nothing, scales)'),
    (11, 'y = Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn"> (x, nothing, scales)'),
    *[(opset, f"y = Clip {bounds} (x)") for opset in (7, 10) for bounds in ("", "<min = 0.0>", "<max = 0.5>")],
    (7, "y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 2.0> (x)"),
    (10, 'y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], mode = "reflect"> (x)'),
    (9, "y = Slice <starts = [1, -3], ends = [9, -1], axes = [1, 3]> (x)"),
    (7, "y = Slice <starts = [1], ends = [2]> (x)"),
    *[(opset, "rest, y = Split <axis = 1, split = [1, 2]> (x)") for opset in (7, 11)],
    (7, "rest, y = Split(x)"),
    *[(opset, "wide = Unsqueeze <axes = [0, 3]> (x) y = Squeeze <axes = [3]> (wide)") for opset in (7, 11)],
    (7, "wide = Unsqueeze <axes = [0]> (x) y = Squeeze(wide)"),
    *[(opset, f"y = ReduceSum {axes} (x)") for opset in (7, 11) for axes in ("", "<axes = [1]>")],
    (9, "y, at = TopK <k = 2, axis = 1> (x)"),
    (10, "y, at = TopK(x, two)"),
    *[(opset, "y = Scatter <axis = 1> (x, places, x)") for opset in (9, 10)],
    *[(opset, "y = BatchNormalization(x, channels, channels, channels, channels)") for opset in (7, 9)],
    (7, "y = BatchNormalization <spatial = 0> (x, planes, planes, planes, planes)"),
    (7, "y = AveragePool <kernel_shape = [2, 2], pads = [1, 1, 0, 0]> (x)"),
    (8, "y, at = MaxPool <kernel_shape = [2, 2]> (x)"),
    (7, "y = Sum(x, x) more = Max(x, x) less = Mean(x, x)"),
    (7, "y = Flatten <axis = 2> (x)"),
    (7, "y = LRN <size = 3> (x)"),
    (7, "y = PRelu(x, planes)"),
    (9, "a = Shrink <lambd = 0.1> (x) b = Softsign(a) y = MeanVarianceNormalization(b)"),
    (10, "y = ThresholdedRelu(x)"),
    (12, "y = Celu(x)"),
    (11, "bytes, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(bytes, scale, zero)"),
    (11, "p = Softmax <axis = 2> (x) bad = IsNaN(p) zero = Constant <value = float {0}> () y = Where(bad, zero, p)"),
]  # fmt: skip


def written(path, opset, nodes, is_hidden=False):
    start = HIDDEN if is_hidden else "x = Identity(given)"
    constants = {name: x for name, x in CONSTANTS.items() if name in start + nodes}
    return write(
        path / "model.onnx", f"g (float[N, 3, 4, 5] given) => (float[] y) {{ {start} {nodes} }}", opset, **constants
    )


@pytest.mark.parametrize(("opset", "nodes"), CASES)
def test_old_operators_compute_what_onnxruntime_does(opset, nodes, tmp_path):
    x = torch.randn(SHAPE)
    for is_hidden in (False, True)[: 1 + (opset >= 9)]:
        path = written(tmp_path, opset, nodes, is_hidden)
        expected, model = run_in_onnxruntime(path, {"given": x})["y"], ortmodule.from_onnx(path)
        assert_close(model.module(x), expected)
        ortmodule.export(model, x, path)
        assert_close(run_in_onnxruntime(path, {"given": x})["y"], expected)


X = torch.linspace(-2, 2, 120).view(SHAPE)
CHANNELS, ROWS = CONSTANTS["channels"].view(3, 1, 1), X.view(-1, 5)
FIRST_OPSETS = {
    "y = Mul <broadcast = 1, axis = 1> (x, channels)": (6, X * CHANNELS),
    "y = Add <broadcast = 1> (x, planes)": (6, X + CONSTANTS["planes"]),
    "c = Less <broadcast = 1, axis = 1> (x, channels) y = Cast <to = 1> (c)": (6, (X < CHANNELS).float()),
    "y = PRelu(x, channels)": (6, functional.prelu(X, CHANNELS.flatten())),
    "y = Dropout <is_test = 1> (x)": (6, X),
    "y = BatchNormalization <is_test = 1> (x, channels, channels, channels, channels)":
        (6, (X - CHANNELS) * CHANNELS / (CHANNELS + 1e-5) ** 0.5 + CHANNELS),
    "f = Flatten <axis = 3> (x) c = ReduceMax(f) y = Gemm <broadcast = 1, transA = 1> (f, f, c)":
        (6, ROWS.T @ ROWS + 2),
    "y = Relu <consumed_inputs = [0]> (x)": (1, X.relu()),
    'i = Cast <to = "INT32"> (x) y = Cast <to = "FLOAT"> (i)': (5, X.trunc()),
    "y = Reshape <shape = [0, -1]> (x)": (4, X.flatten(1)),
    "y = Upsample <height_scale = 2.0, width_scale = 1.0> (x)": (6, X.repeat_interleave(2, 2)),
    "y = Concat(x, x)": (3, torch.cat([X, X], 1)),
    "z, mask = Dropout(x) y = Mul(z, mask)": (9, X),
    "z, y = Dropout(x)": (9, torch.ones(SHAPE)),
}  # fmt: skip


@pytest.mark.parametrize("nodes", FIRST_OPSETS)
def test_operators_that_onnxruntime_no_longer_runs(nodes, tmp_path):
    opset, expected = FIRST_OPSETS[nodes]
    assert_close(ortmodule.from_onnx(written(tmp_path, opset, nodes)).module(X), expected)


def test_a_file_that_onnxruntime_no_longer_runs_is_exported_in_todays_opset(tmp_path):
    path = written(tmp_path, 6, "y = Mul <broadcast = 1, axis = 1> (x, channels)")
    ortmodule.export(ortmodule.from_onnx(path), X, path)
    assert_close(run_in_onnxruntime(path, {"given": X})["y"], X * CHANNELS)


def test_old_dropout_drops_in_training(tmp_path):
    model = ortmodule.from_onnx(written(tmp_path, 9, "z, mask = Dropout <ratio = 0.75> (x) y = Mul(z, mask)")).train()
    y = model(torch.ones(20, *SHAPE[1:]))
    assert y.unique().tolist() == [0, 4] and 0.7 < (y == 0).float().mean() < 0.8


@pytest.mark.parametrize("name", ["bvlc_alexnet", "inception_v1", "squeezenet", "vgg19", "shufflenet"])
def test_the_models_that_come_with_onnx(name):
    path = Path(onnx.__file__).parent / "backend/test/data/light" / f"light_{name}.onnx"
    if not path.exists():
        pytest.skip("this onnx package comes without its models")
    model = ortmodule.from_onnx(path)
    assert model.output_names == [output.name for output in onnx.load(path).graph.output]
    if name == "squeezenet":
        inputs = {model.input_names[0]: torch.rand(1, 3, 224, 224)}
        assert_close([model.module(**inputs)], list(run_in_onnxruntime(path, inputs).values()))


class Attention(nn.Module):
    """As GPT-2 and BERT wrote it in those days."""

    def __init__(self, masking):
        super().__init__()
        self.qkv, self.masking = nn.Linear(16, 48), masking
        self.register_buffer("past", torch.ones(1, 1, 12, 12).tril())

    def forward(self, x, keep):
        q, k, v = (part.view(*x.shape[:2], 2, 8).transpose(1, 2) for part in self.qkv(x).split(16, 2))
        scores = q @ k.transpose(2, 3) / 8**0.5
        if self.masking == "added":
            scores = scores + (1 - keep[:, None, None]) * -10000.0
        else:
            scores = torch.where(self.past[:, :, : x.shape[1], : x.shape[1]].bool(), scores, torch.tensor(-1e4))
        return (scores.softmax(-1) @ v).transpose(1, 2).reshape(x.shape)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("opset", "masking"), [(9, "added"), (10, "chosen"), (11, "added"), (12, "chosen")])
def test_attention_is_fused(opset, masking, tmp_path):
    source, path = Attention(masking), tmp_path / "model.onnx"
    inputs = {"x": torch.randn(3, 7, 16), "keep": torch.ones(3, 7).tril(2)}
    options = {
        "input_names": list(inputs),
        "dynamic_axes": {name: [0, 1] for name in inputs},
        "do_constant_folding": False,
    }
    torch.onnx.export(source, tuple(inputs.values()), path, dynamo=False, opset_version=opset, **options)
    model = ortmodule.from_onnx(path).train()
    actual, expected = model(*map(inputs.get, model.input_names)), source(**inputs)
    assert_close(actual, expected)
    assert_close(
        *(torch.autograd.grad(y.sin().sum(), net.qkv.weight) for y, net in [(actual, model), (expected, source)])
    )
    assert "attention" in ortmodule.explain(model).rewrites
