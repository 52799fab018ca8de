"""`python -m ortmodule`: `doctor` checks an installation, and `report` explains the wrappers of a script."""

import argparse
import atexit
import dataclasses
import os
import platform
import runpy
import sys
from collections.abc import Iterator
from importlib import metadata

import torch
from torch import nn

from ortmodule import ORTModule, __version__, verify
from ortmodule.private.names import CAPTURE, MISSING, NAMES
from ortmodule.session import census
from ortmodule.session.health import health
from ortmodule.session.session import Session
from ortmodule.settings import TABLE, resolve
from ortmodule_kernels import cache, probe, toolchain


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _compiler() -> str:
    try:
        probe.build_kernels()
    except toolchain.Unavailable as error:
        return f"unusable, so ATen's slower kernels run: {error}"
    return " ".join(toolchain.compiler() or [])


def _corrections() -> Iterator[tuple[str, object]]:
    """Of TorchDynamo's tracing. Each is checked once for a version of torch."""
    found = health()
    yield "private", f"{len(NAMES) - len(MISSING)} of the {len(NAMES)} private names that are used are in torch"
    yield from (("lacks", name) for name in sorted(MISSING))
    yield "proven", ", ".join(found.working if CAPTURE not in found.failures else ["nothing"])
    yield from (("failed", f"{name}: {found.describe(name)}") for name in found.failures)


def _facts() -> Iterator[tuple[str, object]]:
    yield "python", platform.python_version()
    yield "ortmodule", __version__
    yield from ((package, _version(package)) for package in ("torch", "onnx", "onnx-ir", "triton"))
    yield from _corrections()
    yield "compiler", _compiler()
    yield "cpu", f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    yield "gpus", ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or "none"
    yield "cache", cache.cache_dir()
    settings = dataclasses.asdict(resolve(None, {}))
    changed = [f"{name}={value!r}" for name, value in settings.items() if value != TABLE[name].default]
    yield "settings", ", ".join(changed) or "all at their defaults"


def doctor() -> bool:
    for name, fact in _facts():
        print(f"{name:<10}{fact}", flush=True)
    if not (healthy := health().can_capture):
        return False
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu", batch_first=True, device=device)
        result = verify(ORTModule(layer, fallback_policy="FALLBACK_DISABLE"), torch.randn(2, 9, 32, device=device))
        print(f"{'step':<10}on {device}, {result}")
        healthy &= bool(result)
    return healthy


def report(script: str, arguments: list[str]) -> None:
    """Runs `script` as Python would."""
    atexit.register(_explain_each, census.take(), script)  # after the script's threads, and after its traceback
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(os.path.abspath(script), run_name="__main__")


def _explain_each(sessions: list[Session], script: str) -> None:
    for text in [str(session.report()) for session in sessions] or [f"ortmodule: {script} wrapped nothing"]:
        print(f"\n{text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m ortmodule", description=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say what this installation has, and check one training step")
    reporting = commands.add_parser("report", help="run a script, then print `explain` for each wrapper in it")
    reporting.add_argument("script")
    reporting.add_argument("arguments", nargs="*", default=[], help="the script's own")
    args = parser.parse_args(sys.argv[1:3])  # whatever follows a script is the script's, `--` and `--help` too
    if args.command == "report":
        if not os.path.isfile(args.script):
            reporting.error(f"there is no file {args.script}")
        return report(args.script, sys.argv[3:])
    try:
        sys.exit(not doctor())
    except ValueError as error:  # a bad ORTMODULE_* variable
        sys.exit(str(error))


if __name__ == "__main__":
    main()
