"""Runs the CUDA tests and benchmarks from this checkout, in under nine minutes. It installs and downloads nothing."""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIMIT_SECONDS = 8.5 * 60
WORKLOADS = ["long_attention", "gpt2", "bert_classify", "llama_sft"]


def stages() -> list[tuple[str, list[str], float]]:
    """Each has a name, Python's arguments, and the seconds that it must leave to the later ones."""
    workers = ["-n", str(min(os.cpu_count() or 1, 8))] if importlib.util.find_spec("xdist") else []
    return [
        ("tests", ["-m", "pytest", "-q", "-m", "gpu", *workers], 270),
        ("attention benchmark", ["benchmarks/attention.py", "speed", "--device", "cuda", "--bf16"], 200),
        ("optimizer benchmark", ["benchmarks/optimizer.py", "--device", "cuda"], 160),
        ("training benchmark", ["benchmarks/measure.py", "speed", *WORKLOADS, "--device", "cuda"], 0),
    ]


def run(arguments: list[str], seconds: float) -> str:
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    environment.pop("TRITON_INTERPRET", None)
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return f"FAILED: not finished after {seconds:.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    deadline = time.monotonic() + LIMIT_SECONDS
    if importlib.util.find_spec("torch") is None:
        sys.exit(f"gpu-check needs a GPU and torch; {sys.executable} has no torch, and this check installs nothing.")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} finds none on this machine.")
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}", flush=True)
    results = {name: run(arguments, deadline - reserve - time.monotonic()) for name, arguments, reserve in stages()}
    for name, result in results.items():
        print(f"{name}: {result}")
    sys.exit(any(result != "passed" for result in results.values()))


if __name__ == "__main__":
    main()
