"""Checks the CUDA path on a GPU, then times it. It runs from a bare checkout, and installs and downloads nothing.

    gpu_check.py [STAGE ...] [--out FOLDER]

The stages are `training` (whole models against eager), `tests`, `attention`, `optimizer`, and the name of each model
that is timed. Name a few where the GPU is lent for minutes only. The table of times is written to build/gpu-times.md.
"""

import argparse
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).resolve().parent.parent
SECONDS_FOR_A_STAGE = 9 * 60
TRAINING = "tests/gpu/test_training.py"
# The published depth, and the multiple of the workload's rows that gives about 16,000 tokens or a few hundred images.
FULL_SIZES = {
    "bert_classify": (12, 16),
    "gpt2": (12, 32),
    "llama_sft": (30, 16),
    "t5": (6, 16),
    "vit": (12, 16),
    "resnet": (None, 32),
}
Row = dict[str, Any]


def checks() -> dict[str, list[str]]:
    """Python's arguments for each."""
    workers = ["-n", str(min(os.cpu_count() or 1, 8))] if importlib.util.find_spec("xdist") else []
    pytest = ["-m", "pytest", "-q", "-m", "gpu", *workers]
    return {
        "training": [*pytest, TRAINING],
        "tests": [*pytest, *_files_with_gpu_tests()],
        "attention": ["benchmarks/attention.py", "speed", "--device", "cuda", "--bf16"],
        "optimizer": ["benchmarks/optimizer.py", "--device", "cuda"],
    }


def _files_with_gpu_tests() -> list[str]:
    """The others may import packages that the machine lacks."""
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if path != ROOT / TRAINING]
    return [str(path.relative_to(ROOT)) for path in files if "mark.gpu" in path.read_text()]


def run(arguments: list[str], seconds: float = SECONDS_FOR_A_STAGE, output: IO[str] | None = None) -> str:
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return f"FAILED: not finished after {seconds:.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def time_model(workload: str, depth: int | None, rows: int, device: str = "cuda") -> tuple[str, Row]:
    arguments = ["benchmarks/measure.py", "speed", workload, "--with", "eager,ortmodule,compile", "--bf16"]
    arguments += ["--device", device, "--steps", "18", "--rows", str(rows), *(["--depth", str(depth)] if depth else [])]
    with tempfile.TemporaryFile("w+") as output:
        result = run(arguments, output=output)
        output.seek(0)
        lines = [line for line in output if line.startswith("{")]
    return result, json.loads(lines[-1]) if lines else {}


def table(rows: dict[str, Row], machine: str) -> str:
    def figure(row: Row, wrapper: str, field: str) -> str:
        return f"{row[wrapper][field]:.2f}" if field in row.get(wrapper, {}) else "failed"

    lines = [
        f"Forward and backward under bfloat16 autocast, with {machine}. The last two columns are speed-ups over eager.",
        "",
        "| Workload | Eager, ms | torch.compile | ortmodule |",
        "|---|--:|--:|--:|",
    ]
    columns = ("eager", "ms"), ("compile", "speedup"), ("ortmodule", "speedup")
    lines += [f"| `{name}` | {' | '.join(figure(row, *each) for each in columns)} |" for name, row in rows.items()]
    if all(field in row.get(wrapper, {}) for row in rows.values() for wrapper, field in columns):
        lead = statistics.geometric_mean(r["ortmodule"]["speedup"] / r["compile"]["speedup"] for r in rows.values())
        slower = ", ".join(f"`{name}`" for name, row in rows.items() if row["ortmodule"]["speedup"] < 1) or "none"
        lines += ["", f"In the geometric mean, {lead:.2f} times torch.compile's speed. Slower than eager: {slower}."]
    return "\n".join(lines) + "\n"


def describe_machine() -> str:
    if importlib.util.find_spec("torch") is None:
        sys.exit(f"gpu-check needs a GPU and torch; {sys.executable} has no torch, and this check installs nothing.")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} finds none on this machine.")
    return f"torch {torch.__version__} on {torch.cuda.get_device_name()}"


def main(arguments: list[str] | None = None) -> None:
    commands = checks()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", default=[*commands, *FULL_SIZES])
    parser.add_argument("--out", type=Path, default=ROOT / "build")
    args = parser.parse_args(arguments)
    if unknown := set(args.stages) - {*commands, *FULL_SIZES}:
        parser.error(f"there is no stage {min(unknown)}; there are {', '.join([*commands, *FULL_SIZES])}")
    print(machine := describe_machine(), flush=True)
    results, rows = {}, {}
    for stage in args.stages:
        if stage in commands:
            results[stage] = run(commands[stage])
        else:
            results[stage], rows[stage] = time_model(stage, *FULL_SIZES[stage])
            args.out.mkdir(parents=True, exist_ok=True)
            (args.out / "gpu-times.md").write_text(table(rows, machine))  # each time, in case the GPU is taken away
    if rows:
        print(table(rows, machine))
    for stage, result in results.items():
        print(f"{stage}: {result}")
    sys.exit(any(result != "passed" for result in results.values()))


if __name__ == "__main__":
    main()
