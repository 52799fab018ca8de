import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from graph_transformers.__main__ import main
from onnx_text import model_from, ops, run

RULE = str(Path(__file__).with_name("attention_rule.toml"))


@pytest.fixture
def saved(tmp_path):
    """Two attention layers in an older opset, with a weight in a separate file."""
    model = model_from(
        "(float[B, 2, S, 4] q, float[S, S] mask) => (float[B, 2, S, 4] y) <float c = {2}>",
        """t = Transpose<perm=[0, 1, 3, 2]>(q)  s = MatMul(q, t)  u = Div(s, c)  m = Add(u, mask)  p = Softmax(m)
        x = MatMul(p, q)  t2 = Transpose<perm=[0, 1, 3, 2]>(x)  s2 = MatMul(x, t2)
        p2 = Softmax(s2)  y = MatMul(p2, x)""",
        opset=17,
    )
    expected = run(model, B=2, S=5)
    (tmp_path / "in").mkdir()
    ir.save(model, tmp_path / "in" / "m.onnx", external_data="weights", size_threshold_bytes=0)
    return tmp_path / "in" / "m.onnx", expected


def test_the_result_runs_in_onnxruntime(saved, tmp_path, capsys):
    path, expected = saved
    assert main([str(path), "-r", RULE, "-o", str(tmp_path / "out.onnx")]) == 0
    assert "attention: fired 2 times" in capsys.readouterr().out
    result = ir.load(tmp_path / "out.onnx")
    assert ops(result.graph) == ["Attention", "Attention"]
    np.testing.assert_allclose(run(result, B=2, S=5), expected, atol=1e-6)


def test_it_needs_no_torch_and_ignores_the_hash_seed(saved, tmp_path):
    script = "import sys; from graph_transformers.__main__ import main; sys.exit(main() or 'torch' in sys.modules)"
    for seed in "12":
        command = [sys.executable, "-c", script, saved[0], "-r", RULE, "-o", tmp_path / seed]
        subprocess.run(command, check=True, env={**os.environ, "PYTHONHASHSEED": seed}, cwd=Path(__file__).parents[2])
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


@pytest.mark.parametrize("contents", [None, b"", b"not a model"])
def test_a_bad_model_gives_one_line(tmp_path, capsys, contents):
    if contents is not None:
        (tmp_path / "m.onnx").write_bytes(contents)
    assert main([str(tmp_path / "m.onnx"), "-r", RULE]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "m.onnx" in line
