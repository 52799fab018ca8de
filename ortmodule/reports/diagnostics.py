"""What the settings `print_memory_stats` and `triton_debug` write."""

import contextlib
import itertools
import re
import sys
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from ortmodule.graph.values import device_of, operator_of
from ortmodule.operators.fused import FUSED_GROUP, parse
from ortmodule.private import internals
from ortmodule_kernels import cache
from ortmodule_kernels.generated import cpp, gpu

DEBUG_FOLDER = "triton_debug"


class MemoryLog:
    """Prints a line before forward, after it, and after the backward that reaches its results."""

    def __init__(self, title: str) -> None:
        self._title, self._calls = title, itertools.count()

    def watch(self, run: Any, *arguments: Any) -> Any:
        label = f"ortmodule: {self._title}: call {next(self._calls)}"

        def show(phase: str) -> None:
            print(f"{label}: {phase:<15} {_memory()}", file=sys.stderr)

        show("before forward")
        result = run(*arguments)
        show("after forward")
        if outputs := [x for x in internals.leaves(result) if isinstance(x, torch.Tensor) and x.grad_fn]:
            torch.autograd.graph.register_multi_grad_hook(
                outputs, lambda _: internals.after_backward(lambda: show("after backward")), mode="any"
            )
        return result


def _memory() -> str:
    sizes: dict[str, int] = {}
    with contextlib.suppress(OSError):
        kilobytes = dict(re.findall(r"Vm(RSS|HWM):\s*(\d+)", Path("/proc/self/status").read_text()))
        sizes |= {"process": int(kilobytes["RSS"]) << 10, "process peak": int(kilobytes["HWM"]) << 10}
    if torch.cuda.is_initialized():
        sizes |= {"GPU": torch.cuda.memory_allocated(), "GPU peak": torch.cuda.max_memory_allocated()}
        sizes["GPU reserved"] = torch.cuda.memory_reserved()
    return ", ".join(f"{name} {size >> 20} MiB" for name, size in sizes.items()) or "not known on this system"


def dump_generated_kernels(stage: str, graph: ir.Graph) -> None:
    """For each kernel, the steps that it fuses and its source. Equal kernels share their files."""
    for node in graph:
        if operator_of(node) == FUSED_GROUP:
            group = parse(node.attributes["group"].as_string())
            on_cpu = device_of(node.outputs[0]) == "cpu"
            source = cpp.render(group).text if on_cpu else gpu.render(group, rank=1)
            Path(DEBUG_FOLDER).mkdir(exist_ok=True)
            file = Path(DEBUG_FOLDER, f"{group.name}_{cache.key(source)[:8]}")
            file.with_suffix(".txt").write_text(f"{group}\n")
            file.with_suffix(".cpp" if on_cpu else ".py").write_text(source)
