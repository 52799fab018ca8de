"""A graph that can run in parts. A part, or range, is what leads from some named values to some others."""

import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.passes import has_effect, remove_dead_nodes
from ortmodule.capture import internals
from ortmodule.executor.profiling import Profile, watched
from ortmodule.executor.program import Program, emit, place_on_host
from ortmodule.graph.builder import Builder
from ortmodule.graph.copying import ancestors, extract
from ortmodule.graph.values import HOST, device_of, inputs_of, name_of, operator_of
from ortmodule.saved import Saved
from ortmodule_kernels import choice

YIELD = "com.microsoft::YieldOp"


class Plan:
    """`lower` edits the graph of each range in place, to make it fast. Without it, runs are differentiable."""

    def __init__(
        self, graph: ir.Graph, lower: Callable[[ir.Graph], None] | None = None, stop: list[Any] | None = None
    ) -> None:
        place_on_host(graph)
        self.graph, self.lower = graph, lower
        self.stop = [] if stop is None else stop  # the terminate flag
        self.nodes = list(graph)
        self.values = {name_of(v): v for v in [*graph.inputs, *(v for node in graph for v in node.outputs)]}
        self.yield_position = next((i for i, n in enumerate(self.nodes) if operator_of(n) == YIELD), len(self.nodes))
        self.programs: list[Program] = []
        self.seconds = 0.0  # spent on making ranges, and on their first runs, which build and choose kernels
        self.saved: list[Saved] | None = None  # what the first call kept for backward
        self.is_replayed = False  # for a gradient that is differentiated again
        self.profile: Profile | None = None  # while a step is being timed
        self.on_failure: Callable[[Exception], None] | None = None  # of `lower`; the range then runs as it is
        self._ranges: dict[Any, Range] = {}
        self._lock = threading.RLock()

    def range(
        self,
        name: str,
        feeds: Iterable[str],
        fetches: Iterable[str],
        *,
        absent: Collection[str] = (),
        owned: Mapping[str, list[int] | None] | None = None,
        donated: Collection[str] = (),
        with_effects: bool = False,
    ) -> "Range":
        """The feeds in `absent` are gradients that did not arrive. What depends on them alone is not fetched.

        Only nodes on a path to a fetch run; `with_effects` adds forward's random draws and checks. The range may
        write to the feeds in `donated`.
        """
        feeds, fetches = tuple(dict.fromkeys(feeds)), tuple(dict.fromkeys(fetches))
        key = feeds, fetches, tuple(absent), repr(owned), tuple(donated), with_effects
        with self._lock:
            if key not in self._ranges:
                start = time.perf_counter()
                self._ranges[key] = self._compile(name, feeds, fetches, absent, owned or {}, donated, with_effects)
                self.seconds += time.perf_counter() - start
            return self._ranges[key]

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        """Run a whole graph that has no YieldOp."""
        state = PartialGraphExecutionState(self, dict(zip(map(name_of, self.graph.inputs), inputs, strict=True)))
        return state.run_to([name_of(value) for value in self.graph.outputs])

    def _compile(
        self,
        name: str,
        feeds: Sequence[str],
        fetches: Sequence[str],
        absent: Collection[str],
        owned: Mapping[str, list[int] | None],
        donated: Collection[str],
        with_effects: bool,
    ) -> "Range":
        if unknown := [name for name in (*feeds, *fetches) if name not in self.values]:
            raise KeyError(f"the graph has no value named {unknown[0]!r}")
        inputs, outputs = ([self.values[name] for name in names] for names in (feeds, fetches))
        effects = [node for node in self.nodes[: self.yield_position] if with_effects and has_effect(node)]
        fed = set(inputs)
        needed = {*effects, *ancestors([*outputs, *(v for node in effects for v in inputs_of(node))], stop_at=fed)}
        positions = [position for position, node in enumerate(self.nodes) if node in needed]
        nodes = [self.nodes[position] for position in positions]
        for value in [*outputs, *(value for node in nodes for value in inputs_of(node))]:
            if value not in fed and (value.is_graph_input() or operator_of(value.producer()) == YIELD):
                raise KeyError(f"{value.name!r} is needed, and is neither fed nor live")

        def make(lower: Callable[[ir.Graph], None] | None) -> Program:
            graph = extract(name, nodes, inputs, outputs)
            for value in graph.inputs:
                value.meta["donated"] = value.name in donated
            missing = _drop_absent(graph, {v for v in graph.inputs if v.name in absent}) if absent else []
            given = [name for name in feeds if name not in absent]
            wanted = [name for name, is_missing in itertools.zip_longest(fetches, missing) if not is_missing]
            if lower:
                lower(graph)
            return emit(graph, given, wanted, owned, fast=self.lower is not None, is_forward=with_effects)

        try:
            self.programs.append(make(self.lower))
        except Exception as error:
            if self.on_failure is None:
                raise
            self.on_failure(error)  # in backward, it is too late for eager
            self.programs.append(make(None))
        return Range(self.programs[-1], positions[-1] + 1 if positions else 0)


def _drop_absent(graph: ir.Graph, absent: set[ir.Value]) -> list[bool]:
    """Remove the absent inputs, and what has no other gradient to work on. Says which outputs went with them."""
    present = {value for value in graph.inputs if value.meta.get("is_gradient")} - absent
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


class Range:
    def __init__(self, program: Program, end: int) -> None:
        self.program = program
        self.end = end  # the position after its last node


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
        with internals.without_autocast():
            if program.kernels is None:
                start = time.perf_counter()
                with internals.unobserved(), choice.recording() as used:
                    run(self.values, self.plan.stop)
                self.plan.seconds += time.perf_counter() - start
                program.kernels = used
            else:
                choice.run_steadily(run, self.values, self.plan.stop)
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
