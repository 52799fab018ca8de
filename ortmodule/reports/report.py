"""What a wrapper has done so far, and the report that `explain` makes of it."""

import collections
import contextlib
import dataclasses
import enum
import functools
import re
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.executor.plan import Plan
from ortmodule.executor.profiling import Profile, now
from ortmodule.executor.saved import Saved, megabytes
from ortmodule.fallback import Cause
from ortmodule.graph.compiled import Compiled
from ortmodule.graph.serialization import to_proto
from ortmodule.graph.values import is_collective
from ortmodule.operators import tally
from ortmodule.operators.aten import aten_name
from ortmodule.reports.coverage import Coverage
from ortmodule.reports.notebook import Section, as_html
from ortmodule.reports.unread import setting_to_try
from ortmodule.reports.verdict import advice
from ortmodule.settings import Settings

WIDTH = 100
MAX_ITEMS = 4  # lines for each list, so that the whole fits a screen


class Origin(enum.StrEnum):
    COMPILED = "compiled"
    TRACED = "traced, and the rest loaded"
    LOADED = "loaded"


@dataclass
class Compilation:
    """How one graph came about. `why` is what ruled out the earlier ones of its function."""

    origin: Origin
    seconds: float = 0.0
    why: str = ""


@dataclass
class Record:
    coverage: Coverage
    capture_seconds: float = 0.0
    plans: list[Plan] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)  # one for each plan
    rewrites: list[str] = field(default_factory=list)
    near_misses: list[str] = field(default_factory=list)
    fallbacks: list[Cause] = field(default_factory=list)
    graph_breaks: list[Cause] = field(default_factory=list)

    def add(self, compiled: Compiled, plan: Plan, origin: Origin) -> None:
        self.plans.append(plan)
        self.compilations.append(Compilation(origin))
        self.coverage.plans.append(plan)
        self.rewrites += compiled.rewrites
        self.near_misses += compiled.near_misses

    @contextlib.contextmanager
    def capturing(self, why: str) -> Iterator[None]:
        start, known = time.perf_counter(), len(self.compilations)
        try:
            yield
        finally:
            self.capture_seconds += (seconds := time.perf_counter() - start)
            for compilation in self.compilations[known:]:
                compilation.seconds, compilation.why = seconds, why

    def count(self, mode: str) -> int:
        return sum(facts(plan.graph).mode == mode for plan in self.plans)


class Report:
    """A wrapper's state at the time of `explain`. Print it for a summary, or show it in a notebook.

    Attributes:
        share: Of forward's matrix work, what ran in graphs; None if there was none.
        compile_seconds: The time spent on capture and on the first run of each program.
        advice: The one change that would gain most, or nothing.
        compilations: For each graph its `origin` (compiled or loaded), its `seconds`, and `why` it was needed.
        rewrites: The name of a rule for each time that it fired.
        near_misses: A line for each place where a rule nearly fitted.
        graph_breaks: A line for each place where a graph ended early.
        fallbacks: A line for each part that ran in eager.
        kernels: How often each `(operator, implementation)` runs in a step.
        programs: The Python that runs.
        skipped: The multiplications `asked` so far of the products that can skip rows, and how many were `skipped`.
        saved: For each training graph, the `size` and `description` of what its first call kept for backward.
        collectives: For each graph, the names of those of `forward` and of `backward`, in the order in which they run.
    """

    def __init__(self, title: str, record: Record, settings: Settings) -> None:
        self._title, self._plans = title, list(record.plans)
        self._joins_another = record.coverage.joins_another
        self.share = record.coverage.losses().get("")
        self.compile_seconds = record.capture_seconds + sum(plan.seconds for plan in self._plans)
        self.compilations = [
            dataclasses.replace(each, seconds=each.seconds + plan.seconds)
            for each, plan in zip(record.compilations, self._plans)
        ]
        setting = setting_to_try(self._plans, settings)
        self.advice = advice(record.coverage, record.fallbacks, record.graph_breaks, len(self._plans), setting)
        self.rewrites = list(record.rewrites)
        self.near_misses = list(dict.fromkeys(record.near_misses))
        self.fallbacks = list(map(str, record.fallbacks))
        self.graph_breaks = list(map(str, record.graph_breaks))
        programs = [program for plan in self._plans for program in plan.programs]
        self.programs = [program.source for program in programs]
        self.kernels = collections.Counter(kernel for program in programs for kernel in program.kernels or ())
        self.skipped = tally.total(
            [site.tally for program in programs for site in program.sites.values() if site.tally]
        )
        self.collectives = list(map(_collectives_of, self._plans))
        self.saved = [plan.saved for plan in self._plans if plan.saved is not None]

    @functools.cached_property
    def graphs(self) -> list[onnx.ModelProto]:
        """Each graph, after the rules and before kernel fusion."""
        return [to_proto(plan.graph) for plan in self._plans]

    def profile(self, step: Callable[[], object]) -> Profile:
        """Call `step`, which should run the model forward and backward, and time each kernel of these graphs."""
        profile, start = Profile(), now()
        try:
            for plan in self._plans:
                plan.profile = profile
            step()
        finally:
            for plan in self._plans:
                plan.profile = None
        profile.seconds += now() - start
        if not profile.entries:
            raise RuntimeError("the step ran none of this report's graphs: run it once, then call explain again")
        return profile

    def __str__(self) -> str:
        verdict, sections = self._summary()
        lines = [
            f"  {'' if index else title:<14}{line}" for title, lines in sections for index, line in enumerate(lines)
        ]
        return "\n".join([verdict, *lines])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(*self._summary(), self.programs)

    def _summary(self) -> tuple[str, list[Section]]:
        if not (self._plans or self.fallbacks or self.graph_breaks or self.advice):
            if self._joins_another:
                return f"{self._title}: it runs inside the graphs of an outer wrapper or function; explain that", []
            return f"{self._title}: nothing has been captured yet; run a training step first", []
        nodes = [node for plan in self._plans for node in plan.nodes]
        aten = filter(None, (aten_name(node) for node in nodes if not is_collective(node)))
        kernels = [f"{operator}={name}" for operator, name in self.kernels.elements()]
        reasons = [f"graph {number}: {each.why}" for number, each in enumerate(self.compilations, 1) if each.why]
        work = "it" if self.share is None else f"{self.share:.0%} of the matrix work"
        graphs = f"{len(self._plans)} graph{'s' * (len(self._plans) != 1)}"
        sections = [
            ("Best change", _told([self.advice or "none found"])),
            ("Graphs", _listed(list(map(_describe, self._plans, self.compilations))) or ["none"]),
            ("New because", _told(reasons)),
            ("Rewrites", _counted(self.rewrites) or ["none"]),
            ("Kernels", _counted(kernels) or ["none"]),
            ("ATen nodes", _counted(aten) or ["none"]),
            ("Collectives", _listed(_describe_collectives(self.collectives))),
            ("Skipped", _listed([str(self.skipped)] if self.skipped.asked else [])),
            ("Saved", _describe_saved(self.saved) if any(self.saved) else []),
            ("Near misses", _listed(self.near_misses)),
            ("Graph breaks", _told(self.graph_breaks) or ["none"]),
            ("Fallbacks", _told(self.fallbacks) or ["none"]),
        ]
        verdict = f"{self._title}: {work} ran in {graphs}; compiling took {self.compile_seconds:.1f} s"
        return verdict, [(title, lines) for title, lines in sections if lines]


def _describe(plan: Plan, compilation: Compilation) -> str:
    dims = dict.fromkeys(
        str(dim) for value in plan.graph.inputs for dim in value.shape or () if not isinstance(dim, int)
    )
    sizes = f"symbolic {', '.join(dims)}" if dims else "static sizes"
    how = f"{compilation.origin} in {compilation.seconds:.1f} s"
    return f"{facts(plan.graph).mode}, {len(plan.nodes)} nodes, {how}, {sizes}"


def _collectives_of(plan: Plan) -> dict[str, list[str]]:
    def names(nodes: list[ir.Node]) -> list[str]:
        found = (aten_name(node).rpartition("::")[2] for node in nodes if is_collective(node))
        return [name for name in found if name != "wait_tensor"]

    return {"forward": names(plan.nodes[: plan.yield_position]), "backward": names(plan.nodes[plan.yield_position :])}


def _describe_collectives(graphs: list[dict[str, list[str]]]) -> list[str]:
    return [
        f"graph {number} {when}: {' '.join(_counted(names))}"
        for number, passes in enumerate(graphs, 1)
        for when, names in passes.items()
        if names
    ]


def _describe_saved(graphs: list[list[Saved]]) -> list[str]:
    sizes = [sum(value.size for value in saved) for saved in graphs]
    most = graphs[sizes.index(max(sizes))]
    whose = "" if len(graphs) == 1 else ", by the graph that keeps most"
    largest = [str(value) + f" (×{count})" * (count > 1) for value, count in collections.Counter(most).items()]  # noqa: RUF001
    return [f"{megabytes(max(sizes))} in {len(most)} tensors for backward{whose}", *largest[: MAX_ITEMS - 1]]


def _listed(items: list[str]) -> list[str]:
    shown = items if len(items) <= MAX_ITEMS else [*items[: MAX_ITEMS - 1], f"and {len(items) - MAX_ITEMS + 1} more"]
    return [item if len(item) <= WIDTH - 16 else f"{item[:44]}…{item[-39:]}" for item in shown]


def _told(items: list[str]) -> list[str]:
    """Whole, since the line and the cure come last. A path keeps only its last two parts."""
    short = [re.sub(r"\S*[/\\]([^/\\\s]+[/\\][^/\\\s]+:\d+)", r"\1", item) for item in items[: MAX_ITEMS - 1]]
    lines = [line for item in short for line in textwrap.wrap(item, WIDTH - 16, subsequent_indent="  ")]
    return lines + [f"and {len(items) - len(short)} more"] * (len(items) > len(short))


def _counted(items: Iterable[str]) -> list[str]:
    counts = ", ".join(f"{item}×{count}" for item, count in collections.Counter(items).most_common())  # noqa: RUF001
    return textwrap.wrap(counts, WIDTH - 16, max_lines=MAX_ITEMS, placeholder=" …")
