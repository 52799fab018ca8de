"""Quantized files, against onnxruntime."""

import pytest
import torch
from torch.testing import assert_close

import ortmodule
from onnx_files import run_in_onnxruntime, write


def constants():
    """Weights of seven bits, as onnxruntime's sums of pairs saturate on some CPUs."""
    shapes = {"w": (6, 6), "filters": (4, 1, 3, 3), "w_zero": (), "column_zeros": (6,)}
    integers = {name: torch.randint(-60, 60, shape, dtype=torch.int8) for name, shape in shapes.items()}
    scales = {"s": 0.0213, "wide": 0.1171, "columns": [0.01, 0.02, 0.03] * 2, "channels": [0.01, 0.02] * 2}
    others = {"z": torch.tensor(120, dtype=torch.uint8), "sums": torch.arange(4).int() * 99}
    return integers | others | {name: torch.tensor(scale) for name, scale in scales.items()}


STATIC = "a = QuantizeLinear(x, s, z) {} y = DequantizeLinear(b, wide, z)"
DYNAMIC = "a, own, zero = DynamicQuantizeLinear(x) {} c = Cast <to = 1> (b) both = Mul(own, {}) y = Mul(c, both)"
WINDOW = "<pads = [1, 0, 1, 2], strides = [1, 2], group = 2>"
FILES = {
    "MatMulInteger": DYNAMIC.format("b = MatMulInteger(a, w, zero, column_zeros)", "columns"),
    "ConvInteger": DYNAMIC.format(f"b = ConvInteger {WINDOW} (a, filters, zero, w_zero)", "s"),
    "QLinearMatMul": STATIC.format("b = QLinearMatMul(a, s, z, w, columns, column_zeros, wide, z)"),
    "QLinearConv": STATIC.format(f"b = QLinearConv {WINDOW} (a, s, z, filters, channels, w_zero, wide, z, sums)"),
    "QLinearAdd": STATIC.format("b = com.microsoft.QLinearAdd(a, s, z, a, wide, z, wide, z)"),
    "QLinearMul": STATIC.format("b = com.microsoft.QLinearMul(a, s, z, a, wide, z, wide, z)"),
    "QLinearGlobalAveragePool": STATIC.format("b = com.microsoft.QLinearGlobalAveragePool(a, wide, z, s, z)"),
    "QGemm": STATIC.format(
        "f = Flatten <axis = 3> (a) b = com.microsoft.QGemm <transB = 1> (f, s, z, w, columns, column_zeros, , wide, z)"
    ),
    "DynamicQuantizeMatMul": "y = com.microsoft.DynamicQuantizeMatMul(x, w, columns, column_zeros)",
    "MatMulIntegerToFloat": "a = QuantizeLinear(x, s, z) y = com.microsoft.MatMulIntegerToFloat(a, w, s, s, z, w_zero)",
}


@pytest.mark.parametrize("name", FILES)
def test_a_head_trains_on_quantized_layers_whose_scales_stay(name, tmp_path):
    text = f"g (float[N, 2, 5, 6] x) => (float[] out) {{ {FILES[name]} out = Mul(y, head) }}"
    used = {key: x for key, x in constants().items() if key in text.replace(",", " ").replace(")", " ").split()}
    path, x = write(tmp_path / "model.onnx", text, head=torch.ones(1), **used), torch.randn(3, 2, 5, 6)
    model, expected = ortmodule.from_onnx(path).train(), run_in_onnxruntime(path, {"x": x})["out"]
    (y := model(x)).sum().backward()
    assert_close(y, expected)
    assert_close({key: p.grad for key, p in model.named_parameters()}, {"head": y.sum()[None]}, rtol=1e-4, atol=1e-3)


def test_sums_are_exact_past_float32_and_under_autocast(tmp_path):
    text = "g (uint8[2, 1001] x) => (int32[2, 3] y) { y = MatMulInteger(x, w) }"
    w, x = torch.randint(200, 256, (1001, 3), dtype=torch.uint8), torch.randint(200, 256, (2, 1001), dtype=torch.uint8)
    with torch.autocast("cpu"):
        assert torch.equal(ortmodule.from_onnx(write(tmp_path / "model.onnx", text, w=w))(x), x.int() @ w.int())
