"""Each test starts processes with torchrun, which play some scenarios from the files beside this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def play(ranks, *scenarios):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", f"--nproc-per-node={ranks}"]
    paths = [ROOT, ROOT / "kernels", *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, *torchrun, Path(__file__).with_name("run_scenarios.py"), *scenarios],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count(" passed on rank ") == ranks * len(scenarios)


def test_tensor_parallel_layers():
    play(2, "tensor_parallel:every_style", "tensor_parallel:programs", "tensor_parallel:misuse")


@pytest.mark.sweep
def test_tensor_parallel_llama():
    names = "columns_and_rows", "sequence_and_loss", "checkpoints", "transformers_plan"
    play(2, *(f"tensor_parallel:{name}" for name in names))
