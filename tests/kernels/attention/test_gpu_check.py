"""The script behind `make gpu-check`."""

import importlib.util
from pathlib import Path

import pytest
import torch


@pytest.fixture
def script():
    spec = importlib.util.spec_from_file_location("gpu_check", Path(__file__).parents[3] / "scripts" / "gpu_check.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_with_no_gpu_it_says_so_and_fails(script, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a GPU"):
        script.main()


def test_a_stage_that_fails_or_overruns_is_reported(script):
    assert script.run(["-c", "import graph_transformers"], 60) == "passed"
    assert script.run(["-c", "raise SystemExit(3)"], 60) == "FAILED"
    assert script.run(["-c", "import time; time.sleep(60)"], 0.1).startswith("FAILED: not finished")
