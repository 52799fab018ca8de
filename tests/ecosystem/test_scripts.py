"""Whole programs, each in processes of its own: the examples, and two ranks under torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def run(*arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "kernels"))), **variables}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def assert_learns(output, pattern=r"loss ([\d.]+)"):
    first, *_, last = map(float, re.findall(pattern, output))
    assert last < 0.9 * first


def test_doctor():
    report = run("-m", "ortmodule", "doctor", ORTMODULE_EAGER_RNG="on").stdout
    assert "eager_rng=True" in report and "match eager" in report


@pytest.mark.sweep
def test_plain_loop():
    assert_learns(run(ROOT / "examples/plain_loop.py").stdout)


@pytest.mark.sweep
def test_trainer_with_lora(tmp_path):
    assert_learns(run(ROOT / "examples/trainer_lora.py", tmp_path).stdout, r"'loss': '?([\d.]+)")
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_torchrun_example():
    assert_learns(run(*TORCHRUN, ROOT / "examples/distributed.py").stdout)


@pytest.mark.sweep
def test_ddp_and_fsdp_agree_with_eager_from_one_cold_cache(tmp_path):
    done = run(*TORCHRUN, Path(__file__).with_name("two_ranks.py"), ORTMODULE_CACHE_DIR=str(tmp_path / "cache"))
    assert done.stdout.count("agrees with eager") == 2
    assert "Grad strides do not match" not in done.stderr
