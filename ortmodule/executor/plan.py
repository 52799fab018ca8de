"""A graph that can run in parts. A part, or range, is what leads from some named values to some others."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import Role, facts
from graph_transformers.passes import effect_of, remove_dead_nodes
from ortmodule.executor.profiling import Profile, watched
from ortmodule.executor.program import Program, emit
from ortmodule.executor.saved import Saved
from ortmodule.executor.stretches import with_recorded_stretches
from ortmodule.graph.builder import Builder
from ortmodule.graph.compiled import Cut, Lowered
from ortmodule.graph.copying import ancestors, extract
from ortmodule.graph.values import (
    HOST,
    YIELD,
    device_of,
    inputs_of,
    is_collective,
    name_of,
    operator_of,
    values_by_name,
)
from ortmodule.operators.memory import owner_of
from ortmodule.private import internals
from ortmodule.private.garbage import without_collections
from ortmodule_kernels import choice


class Plan:
    """`lower` edits the graph of each range in place, to make it fast. Without it, runs are differentiable.

    `lowered` has the ranges that were made before, and gets the new ones.
    """

    def __init__(
        self,
        graph: ir.Graph,
        lower: Callable[[ir.Graph], None] | None = None,
        stop: list[Any] | None = None,
        lowered: dict[Cut, Lowered] | None = None,
    ) -> None:
        self.graph, self.lower = graph, lower
        self.stop = [] if stop is None else stop  # the terminate flag
        self.nodes, self.values = list(graph), values_by_name(graph)
        self.yield_position = next((i for i, n in enumerate(self.nodes) if operator_of(n) == YIELD), len(self.nodes))
        self.communicates = any(map(is_collective, self.nodes))
        self.programs: list[Program] = []
        self.seconds = 0.0  # spent on making ranges, and on their first runs, which build and choose kernels
        self.saved: list[Saved] | None = None  # what the first call kept for backward
        self.is_replayed = False  # for a gradient that is differentiated again
        self.tuning: bool | None = None  # whether kernels are timed, if not as in the rest of the process
        self.cuda_graphs = False  # whether ranges are recorded and replayed
        self.profile: Profile | None = None  # while a step is being timed
        self.on_failure: Callable[[Exception], None] | None = None  # of `lower`; the range then runs as it is
        self._lowered = {} if lowered is None else lowered
        self._ranges: dict[Cut, Range] = {}
        self._lock = threading.RLock()

    def range(self, name: str, feeds: Iterable[str], fetches: Iterable[str], **options: Any) -> "Range":
        """`options` are the other fields of a `Cut`. Only nodes on a path to a fetch run."""
        return self.range_of(Cut.of(name, feeds, fetches, **options))

    def range_of(self, cut: Cut) -> "Range":
        with self._lock:
            if cut not in self._ranges:
                start = time.perf_counter()
                with without_collections():
                    self._ranges[cut] = made = self._compile(cut)
                self.programs.append(made.program)
                self.seconds += time.perf_counter() - start
            return self._ranges[cut]

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        """Run a whole graph that has no YieldOp."""
        state = PartialGraphExecutionState(self, dict(zip(map(name_of, self.graph.inputs), inputs, strict=True)))
        return state.run_to([name_of(value) for value in self.graph.outputs])

    def lowered(self, cut: Cut) -> Lowered:
        if (lowered := self._lowered.get(cut)) is None:
            lowered = self._extract(cut)
            if self.lower:
                self.lower(lowered.graph)
            self._lowered[cut] = lowered
        return lowered

    def _compile(self, cut: Cut) -> "Range":
        try:
            return self._emit(cut, self.lowered(cut))
        except Exception as error:
            if self.on_failure is None:
                raise
            plain = self._extract(cut)  # which raises if the cut is at fault
            self.on_failure(error)  # in backward, it is too late for eager
            return self._emit(cut, plain)

    def _extract(self, cut: Cut) -> Lowered:
        if unknown := [name for name in (*cut.feeds, *cut.fetches) if name not in self.values]:
            raise KeyError(f"the graph has no value named {unknown[0]!r}")
        inputs, outputs = ([self.values[name] for name in names] for names in (cut.feeds, cut.fetches))
        effects = [node for node in self.nodes[: self.yield_position] if cut.is_forward and effect_of(node)]
        fed = set(inputs)
        needed = {*effects, *ancestors([*outputs, *(v for node in effects for v in inputs_of(node))], stop_at=fed)}
        positions = [position for position, node in enumerate(self.nodes) if node in needed]
        nodes = [self.nodes[position] for position in positions]
        for value in [*outputs, *(value for node in nodes for value in inputs_of(node))]:
            if value not in fed and (value.is_graph_input() or operator_of(value.producer()) == YIELD):
                raise KeyError(f"{value.name!r} is needed, and is neither fed nor live")
        graph = extract(cut.name, nodes, inputs, outputs)
        facts(graph).copy_from(self.graph)
        for value in graph.inputs:
            facts(value).donated = value.name in cut.donated
        missing = _drop_absent(graph, {v for v in graph.inputs if v.name in cut.absent}) if cut.absent else []
        fetches = [name for name, is_missing in itertools.zip_longest(cut.fetches, missing) if not is_missing]
        return Lowered(graph, fetches, positions[-1] + 1 if positions else 0)

    def _emit(self, cut: Cut, lowered: Lowered) -> "Range":
        feeds = [name for name in cut.feeds if name not in cut.absent]
        graph, fetches, owned, fast = lowered.graph, lowered.fetches, dict(cut.owned), self.lower is not None
        fed = {name: self.values[name] for name in feeds}

        @functools.cache
        def recorded() -> Program:
            steady = [facts(owner_of(value)).role is Role.PARAMETER for value in fed.values()]
            outlined = with_recorded_stretches(graph, steady, [name in owned for name in fetches])
            return emit(outlined, feeds, fetches, owned, fast, cut.is_forward)

        return Range(emit(graph, feeds, fetches, owned, fast, cut.is_forward), lowered.end, recorded)


def _drop_absent(graph: ir.Graph, absent: set[ir.Value]) -> list[bool]:
    """Remove the absent inputs, and what has no other gradient to work on. Says which outputs went with them."""
    present = {value for value in graph.inputs if facts(value).is_gradient} - absent
    for node in graph:
        if not absent.isdisjoint(node.inputs) and present.isdisjoint(node.inputs):
            absent.update(node.outputs)
            continue
        if operator_of(node) == "Sum":
            terms = [value for value in inputs_of(node) if value not in absent]
            if len(terms) == 1:
                node.op_type = "Identity"
            node.resize_inputs(len(terms))
            for index, term in enumerate(terms):
                node.replace_input_with(index, term)
        for index, value in enumerate(node.inputs):
            if value is not None and value in absent:
                node.replace_input_with(index, Builder(graph, before=node).full(value, 0))
        if not present.isdisjoint(node.inputs):
            present.update(node.outputs)
    missing = [value in absent for value in graph.outputs]
    graph.outputs[:] = [value for value in graph.outputs if value not in absent]
    graph.remove([node for node in graph if not absent.isdisjoint(node.outputs)], safe=True)
    remove_dead_nodes(graph)
    graph.inputs[:] = [value for value in graph.inputs if value not in absent]
    return missing


class Range(NamedTuple):
    program: Program
    end: int  # the position after its last node
    recorded: Callable[[], Program]  # the same, with CUDA graphs


class PartialGraphExecutionState:
    """One call's way through a plan: how far it has come, and the values that are still alive."""

    __slots__ = ("__weakref__", "plan", "position", "values")

    def __init__(self, plan: Plan, values: dict[str, Any] | None = None, position: int = 0) -> None:
        self.plan = plan
        self.values = {} if values is None else values
        self.position = position

    def feed(self, values: Mapping[str, Any]) -> None:
        """Add values by name, each on the device where the graph has it."""
        for name, x in values.items():
            device = device_of(self.plan.values[name])
            self.values[name] = x if not isinstance(x, Tensor) else x.tolist() if device == HOST else x.to(device)

    def run(self, part: Range) -> None:
        """Run a range. It takes its feeds from the live values, frees each after its last use, and adds its fetches."""
        program, profile = part.program, self.plan.profile
        run = watched(program, profile) if profile or internals.is_profiling() else program.run
        if self.plan.cuda_graphs and program.kernels is not None and not (profile or internals.is_observed()):
            run = part.recorded().run
        with internals.without_autocast():
            if program.kernels is None:
                start = time.perf_counter()
                with internals.unobserved(), choice.recording() as used:
                    choice.run_steadily(self.plan.tuning, run, self.values, self.plan.stop)
                self.plan.seconds += time.perf_counter() - start
                program.kernels = used
            else:
                choice.run_steadily(self.plan.tuning, run, self.values, self.plan.stop)
        self.position = max(self.position, part.end)

    def run_to(self, fetches: Sequence[str], device: torch.device | str | None = None) -> list[Any]:
        """Compute `fetches` from the live values. What the rest of the graph needs stays alive, to resume from."""
        plan, live = self.plan, [self.plan.values[name] for name in self.values]
        ran = ancestors([plan.values[name] for name in fetches], stop_at=set(live))
        computed = [*live, *(value for node in plan.nodes if node in ran for value in node.outputs)]
        remaining = ancestors(plan.graph.outputs, stop_at=set(computed))
        keep = [name_of(v) for v in computed if v.is_graph_output() or not remaining.isdisjoint(v.consumers())]
        self.run(plan.range("range", self.values, [*fetches, *keep]))
        found = [self.values[name] for name in fetches]
        return [x.to(device) if device and isinstance(x, Tensor) else x for x in found]
