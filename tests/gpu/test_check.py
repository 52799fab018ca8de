"""The script behind `make gpu-check`."""

import importlib
import sys

import pytest
import torch

from scripts import gpu_check as script


def test_with_no_gpu_it_says_so_and_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a GPU"):
        script.main([])


def test_a_stage_that_fails_or_overruns_is_reported():
    assert script.run(["-c", "import graph_transformers"], 60) == "passed"
    assert script.run(["-c", "raise SystemExit(3)"], 60) == "FAILED"
    assert script.run(["-c", "import time; time.sleep(60)"], 0.1).startswith("FAILED: not finished")


def test_a_model_that_fails_fails_the_check_and_shows_in_the_table(monkeypatch, tmp_path):
    good = {"eager": {"ms": 10}, "compile": {"speedup": 1.25}, "ortmodule": {"speedup": 1.5}}
    outcomes = {"gpt2": ("passed", good), "vit": ("FAILED", good | {"ortmodule": {"error": "no"}})}
    monkeypatch.setattr(script, "describe_machine", lambda: "a GPU")
    monkeypatch.setattr(script, "time_model", lambda workload, *sizes: outcomes[workload])
    for stages, fails, words in (["gpt2"], False, "1.20 times"), (["gpt2", "vit"], True, "| 1.25 | failed |"):
        with pytest.raises(SystemExit) as ended:
            script.main([*stages, "--out", str(tmp_path)])
        assert ended.value.code == fails and words in (tmp_path / "gpu-times.md").read_text()


def test_an_error_in_the_warm_up_fails_the_measurement(monkeypatch):
    monkeypatch.syspath_prepend(script.ROOT / "benchmarks")
    measure = importlib.import_module("measure")
    monkeypatch.setattr(measure, "wrap", lambda name, model, loss: model if name == "eager" else 1 / 0)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    monkeypatch.setattr(sys, "argv", ["measure.py", "start", "tiny_mlp"])
    with pytest.raises(SystemExit, match="tiny_mlp failed under ortmodule: ZeroDivisionError"):
        measure.main()


@pytest.mark.sweep
def test_the_timing_runs_on_the_cpu_too():
    result, row = script.time_model("tiny_mlp", None, 1, device="cpu")
    assert result == "passed" and "geometric mean" in script.table({"tiny_mlp": row}, "a CPU")
