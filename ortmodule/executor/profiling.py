"""Watches a program's kernels: names them in `torch.profiler` traces, and times them for `Report.profile`."""

import functools
import math
import time
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.capture import internals
from ortmodule.executor.program import Program

_SHOWN = 25


@dataclass
class Entry:
    kernel: str
    calls: int = 0
    seconds: float = 0.0
    flops: int = 0  # of products, convolutions and attention: not skipped rows, but masked scores all the same
    bytes: int = 0  # of the operands and results, each read or written once

    def __str__(self) -> str:
        rate, unit = (self.flops, "GFLOP/s") if self.flops else (self.bytes, "GB/s")
        speed = f"{rate / self.seconds / 1e9:8.1f} {unit}" if rate else ""
        return f"{self.kernel:<44}{self.calls:>6}{self.seconds * 1e3:>10.2f}  {speed}".rstrip()


class Profile:
    """`entries`: one for each kernel name, the slowest first. `seconds`: the whole step."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._entries: dict[str, Entry] = {}

    @property
    def entries(self) -> list[Entry]:
        return sorted(self._entries.values(), key=lambda entry: -entry.seconds)

    def __str__(self) -> str:
        shown, rest = self.entries[:_SHOWN], self.entries[_SHOWN:]
        if rest:
            shown.append(Entry(f"{len(rest)} others", sum(e.calls for e in rest), sum(e.seconds for e in rest)))
        outside = self.seconds - sum(entry.seconds for entry in shown)
        totals = [f"{name:<50}{t * 1e3:>10.2f}" for name, t in [("between kernels", outside), ("step", self.seconds)]]
        return "\n".join([f"{'kernel':<44}{'calls':>6}{'ms':>10}  {'speed':>8}", *map(str, shown), *totals])

    __repr__ = __str__

    def time(self, name: str, node: ir.Node, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        before, start = _tallied(node), now()
        result = function(*arguments, **keywords)
        end = now()
        entry = self._entries.setdefault(name, Entry(name))
        entry.seconds += end - start
        results = [x for x in internals.leaves(result) if isinstance(x, Tensor)]
        operands = [x for x in arguments if isinstance(x, Tensor)]
        entry.calls += 1
        entry.flops += _flops(node, arguments, results) + _tallied(node) - before
        if not any(internals.is_view_of(x, y) for x in results for y in operands):
            entry.bytes += sum(map(_bytes, [*operands, *results]))
        self.seconds -= now() - end  # the counting is no part of the step
        return result


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def watched(program: Program, profile: Profile | None) -> Callable[..., None]:
    """The program's own code, with each kernel wrapped; so a run that nobody watches pays nothing."""
    namespace = dict(program.namespace)
    for variable, node in program.calls.items():
        name = variable.rpartition("_")[0]
        namespace[variable] = functools.partial(profile.time if profile else _traced, name, node, namespace[variable])
    return types.FunctionType(program.run.__code__, namespace)


def _traced(name: str, node: ir.Node, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with torch.profiler.record_function(f"ortmodule::{name}"):
        return function(*arguments, **keywords)


def _bytes(x: Tensor) -> int:
    if x.layout != torch.strided:
        return 0
    return x.element_size() * math.prod(size for size, stride in zip(x.shape, x.stride()) if stride)


def _tallied(node: ir.Node) -> int:
    """A kernel that skips rows counts its own work."""
    tally = node.meta.get("tally")
    return 2 * (tally.asked - tally.skipped) if tally else 0


def _flops(node: ir.Node, arguments: Sequence[Any], results: Sequence[Tensor]) -> int:
    match node.op_type, arguments:
        case "Product" | "RowProduct" | "MatMul", [a, *_]:
            return 2 * results[0].numel() * a.shape[-2 if node.attributes.get_int("transA") else -1]
        case "Conv", [_, weight, *_]:
            return 2 * results[0].numel() * math.prod(weight.shape[1:])
        case "ConvInputGrad" | "ConvWeightGrad", [dy, _, weight, *_]:
            return 2 * dy.numel() * math.prod(weight.shape[1:])
        case "Attention", [q, k, v, *_]:
            return 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
        case "AttentionGrad", [_, _, _, q, k, v, *_]:
            return 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (3 * q.shape[-1] + 2 * v.shape[-1])
    return 0
