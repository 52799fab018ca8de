"""Cuts a graph into steps: runs of nodes that are captured as one graph, and the single nodes that cannot be.

A node that depends only on constants and on tensors' sizes is in no step. It is *lazy*: each step that needs its value
computes it for itself, as Python numbers where an operator needs those.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ortmodule.interchange.definitions.table import DEFINITIONS, Form, Kind
from ortmodule.interchange.evaluation import READS_TYPE_OF, Evaluator, Known
from ortmodule.interchange.nodes import Graph, Node, Translator
from ortmodule.private.opaque import driver, graph_break, one_graph

MAX_LAZY_DEPTH = 100  # lazy nodes are evaluated by recursion


@dataclass(eq=False)
class Step:
    nodes: list[Node]
    is_captured: bool
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)  # the values that no later step reads
    run: Callable[..., Any] = tuple


class Schedule:
    def __init__(self, source: Translator, statistics: Iterable[int]) -> None:
        """Batch normalization trains only on `statistics`, which are the module's buffers."""
        self.known = Known(source.constants, {}, set(statistics))
        self._roots: dict[int, frozenset[int]] = dict.fromkeys(source.constants, frozenset())  # of each lazy value
        self._depths = dict.fromkeys(source.constants, 0)
        self._outer: dict[Graph, list[int]] = {}  # what a subgraph reads from the scopes around it
        self.steps: dict[Graph, list[Step]] = {}
        self._plan(source.graph)

    def _plan(self, graph: Graph) -> None:
        steps: list[Step] = []
        made: set[int] = set()  # in the last step
        for node in graph.nodes:
            for subgraph in node.subgraphs.values():
                self._plan(subgraph)
            if not self._make_lazy(node):
                self._append(steps, node, made)
        for index, value in enumerate(graph.outputs):
            if value in self._roots:  # a step must make it a tensor
                graph.outputs[index] = copy = -1 - value
                self._append(steps, Node("Identity", "", DEFINITIONS["Identity"], [value], [copy], {}, {}), made)

        needed = dict.fromkeys(graph.outputs)
        for step in reversed(steps):
            own = dict.fromkeys(value for node in step.nodes for value in node.outputs)
            step.outputs = [value for value in own if value in needed]
            step.inputs = sorted({value for node in step.nodes for value in self._reads(node)} - own.keys())
            step.finished = [value for value in step.inputs if value not in needed]
            step.run = self._runner(step)
            needed = {value: None for value in [*needed, *step.inputs] if value not in own}
        self.steps[graph], self._outer[graph] = steps, [value for value in needed if value not in graph.inputs]

    def _append(self, steps: list[Step], node: Node, made: set[int]) -> None:
        is_captured = self._can_capture(node, made)
        if not (is_captured and steps and steps[-1].is_captured):
            steps.append(Step([], is_captured))
            made.clear()
        steps[-1].nodes.append(node)
        made.update(node.outputs if is_captured else ())

    def _make_lazy(self, node: Node) -> bool:
        typed = READS_TYPE_OF.get(node.operator)
        valued = [value for index, value in enumerate(node.inputs) if value is not None and index != typed]
        depth = 1 + max((self._depths.get(value, 0) for value in node.inputs if value is not None), default=0)
        if node.definition.kind in (Kind.TENSORS_ONLY, Kind.DYNAMIC) or depth > MAX_LAZY_DEPTH:
            return False
        if not all(value in self._roots for value in valued):
            return False
        self._roots.update(dict.fromkeys(node.outputs, frozenset(self._reads(node))))
        self._depths.update(dict.fromkeys(node.outputs, depth))
        self.known.lazy.update(dict.fromkeys(node.outputs, node))
        return True

    def _reads(self, node: Node) -> set[int]:
        """The tensors that running `node` takes."""
        own = {root for value in node.inputs if value is not None for root in self._roots.get(value, [value])}
        return own.union(*(self._outer[subgraph] for subgraph in node.subgraphs.values()))

    def _can_capture(self, node: Node, made: set[int]) -> bool:
        for index, value in enumerate(node.inputs):
            form = node.definition.form(index)
            if value is not None and form in (Form.NUMBER, Form.LIST) and value not in self._roots:
                return False
            if form is Form.SEQUENCE and value not in made:  # it would be compiled anew for each length
                return False
        inner = [step for subgraph in node.subgraphs.values() for step in self.steps[subgraph]]
        return node.definition.kind is not Kind.DYNAMIC and all(step.is_captured for step in inner)

    def _runner(self, step: Step) -> Callable[..., Any]:
        def captured(device: torch.device, training: bool, *inputs: Any) -> tuple[Any, ...]:
            evaluator = Evaluator(self.known, dict(zip(step.inputs, inputs)), device, training, self._run_inline)
            return tuple(evaluator.run(step.nodes, step.outputs))

        @driver
        def direct(device: torch.device, training: bool, *inputs: Any) -> list[Any]:
            graph_break()  # for a wrapper around a larger model, which traces into this one
            evaluator = Evaluator(self.known, dict(zip(step.inputs, inputs)), device, training, self._run_subgraph)
            return evaluator.run(step.nodes, step.outputs)

        return one_graph(captured) if step.is_captured else direct

    def _run_inline(self, graph: Graph, outer: Evaluator) -> list[Any]:
        return outer.run([node for step in self.steps[graph] for node in step.nodes], graph.outputs)

    @driver
    def _run_subgraph(self, graph: Graph, outer: Evaluator, *inputs: Any) -> list[Any]:
        values = outer.values | dict(zip(graph.inputs, inputs, strict=True))
        return run_steps(self.steps[graph], values, graph.outputs, outer.device, outer.training)


@driver
def run_steps(
    steps: list[Step], values: dict[int, Any], outputs: list[int], device: torch.device, training: bool
) -> Any:
    for step in steps:
        values.update(zip(step.outputs, step.run(device, training, *[values[value] for value in step.inputs])))
        for value in step.finished:
            del values[value]
    return [values[value] for value in outputs]
