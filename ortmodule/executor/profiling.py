"""Watches a program's kernels: names them in `torch.profiler` traces, and times them for `Report.profile`."""

import functools
import json
import math
import os
import sys
import time
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graph_transformers.facts import facts
from ortmodule.executor.program import Program, Site
from ortmodule.operators.table import traits_of
from ortmodule.private import internals

_SHOWN = 25


@dataclass
class Entry:
    """The calls of one kernel in a profile. `source` is your line."""

    kernel: str
    calls: int = 0
    seconds: float = 0.0
    flops: int = 0  # of products, convolutions and attention: not skipped rows, but masked scores all the same
    bytes: int = 0  # of the operands and results, each read or written once
    source: str = ""  # the user's line; of several, the one that takes longest

    def __str__(self) -> str:
        rate, unit = (self.flops, "GFLOP/s") if self.flops else (self.bytes, "GB/s")
        speed = f"{rate / self.seconds / 1e9:8.1f} {unit}" if rate else ""
        line = Path(self.source).name
        return f"{self.kernel:<44}{self.calls:>6}{self.seconds * 1e3:>10.2f}  {speed:<18}{line}".rstrip()


class Profile:
    """The kernels of one step, which took `seconds` in all. Print it for a table."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._rows: dict[tuple[str, str], Entry] = {}
        self._calls: list[tuple[Entry, float, float]] = []  # with the start and the end

    @property
    def rows(self) -> list[Entry]:
        """One for each kernel and line of yours, the slowest first."""
        return _slowest_first(self._rows.values())

    @property
    def entries(self) -> list[Entry]:
        """The `rows`, summed for each kernel."""
        rows, names = self.rows, dict.fromkeys(name for name, _ in self._rows)
        return _slowest_first(_sum(name, [row for row in rows if row.kernel == name]) for name in names)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write each call of a kernel, with your line, as a file for Perfetto or `chrome://tracing`."""
        origin = min((start for _, start, _ in self._calls), default=0.0)
        events = [
            {"name": row.kernel, "ph": "X", "pid": 0, "tid": 0, "args": {"source": row.source}}
            | {"ts": 1e6 * (start - origin), "dur": 1e6 * (end - start)}
            for row, start, end in self._calls
        ]
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    def __str__(self) -> str:
        shown, rest = self.rows[:_SHOWN], self.rows[_SHOWN:]
        if rest:
            shown.append(Entry(f"{len(rest)} others", sum(e.calls for e in rest), sum(e.seconds for e in rest)))
        outside = self.seconds - sum(entry.seconds for entry in shown)
        totals = [f"{name:<50}{t * 1e3:>10.2f}" for name, t in [("between kernels", outside), ("step", self.seconds)]]
        return "\n".join([f"{'kernel':<44}{'calls':>6}{'ms':>10}  {'speed':>8}{'line':>14}", *map(str, shown), *totals])

    __repr__ = __str__

    def time(self, name: str, site: Site, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        before, start = site.tally.flops if site.tally else 0, now()
        result = function(*arguments, **keywords)
        end, source = now(), facts(site.node).source
        row = self._rows.setdefault((name, source), Entry(name, source=source))
        row.seconds += end - start
        self._calls.append((row, start, end))
        results = [x for x in internals.leaves(result) if isinstance(x, Tensor)]
        operands = [x for x in arguments if isinstance(x, Tensor)]
        row.calls += 1
        if site.tally:
            row.flops += site.tally.flops - before
        elif flops := traits_of(site.node).flops:
            row.flops += flops(site.node, results[0], *arguments)
        if not any(internals.is_view_of(x, y) for x in results for y in operands):
            row.bytes += sum(map(_bytes, [*operands, *results]))
        self.seconds -= now() - end  # the counting is no part of the step
        return result


def _slowest_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: -entry.seconds)


def _sum(name: str, rows: Sequence[Entry]) -> Entry:
    calls, seconds, flops, size = map(sum, zip(*((row.calls, row.seconds, row.flops, row.bytes) for row in rows)))
    return Entry(name, calls, seconds, flops, size, rows[0].source)


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def watched(program: Program, profile: Profile | None) -> Callable[..., None]:
    """The program's own code, with each kernel wrapped; so a run that nobody watches pays nothing."""

    def call(name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if profile:
            return profile.time(name, program.sites[sys._getframe(1).f_lineno], function, arguments, keywords)
        with torch.profiler.record_function(f"ortmodule::{name}"):
            return function(*arguments, **keywords)

    kernels = {site.variable: program.namespace[site.variable] for site in program.sites.values()}
    wrapped = {name: functools.partial(call, name.rpartition("_")[0], function) for name, function in kernels.items()}
    return types.FunctionType(program.run.__code__, program.namespace | wrapped)


def _bytes(x: Tensor) -> int:
    if x.layout != torch.strided:
        return 0
    return x.element_size() * math.prod(size for size, stride in zip(x.shape, x.stride()) if stride)
