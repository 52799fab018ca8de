"""Rolls an unrolled loop over time up again.

Slices `x[:, t]` for neighbouring `t` are a series. So are the results of a line that reads only series and values from
outside the loop, and one node then computes all its steps. A state `h = a * h + b` becomes a `LinearScan`. The rest of
the loop stays unrolled, and takes its steps out of the series.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.inference import attributes_key, constant_of
from graph_transformers.passes import effect_of, remove_dead_nodes
from ortmodule.compiler.flow import gradient_sources
from ortmodule.compiler.forward.series import Series, can_stack, from_slices, stack, with_rank
from ortmodule.compiler.windows import bypass_writes
from ortmodule.graph.builder import Builder
from ortmodule.graph.sizes import estimated_size
from ortmodule.graph.values import (
    FLOAT,
    HOST,
    device_of,
    inputs_of,
    is_private,
    is_training,
    operator_of,
    rank_of,
    set_inputs,
    shape_of,
    type_of,
)
from ortmodule.operators.aten import aten_name
from ortmodule.operators.scan import add_scan
from ortmodule.settings import Settings

_LEAST_STEPS = 8
_WAYS = 1, -1  # in which a loop may go through a series
_MOST_ELEMENTS = 1 << 26  # of a series that is larger than what it reads: the loop may be there to save memory


def roll_loops(graph: ir.Graph, settings: Settings) -> list[str]:
    """Only in training, where backward keeps most steps anyway."""
    if not is_training(graph):
        return []
    if sum(aten_name(node) == "slice_scatter" for node in graph) >= _LEAST_STEPS and _can_bypass(graph, settings):
        bypass_writes(graph, settings)
    roller = _Roller(graph)
    for node in list(graph):
        if node in roller.pending:
            roller.visit(node)
    if roller.all_series:
        roller.hand_out_steps()
        remove_dead_nodes(graph)
    return roller.fired


def _can_bypass(graph: ir.Graph, settings: Settings) -> bool:
    """What is written and never read still gets a gradient in eager, of zeros."""
    bypass_writes(trial := graph.clone(), settings)
    before, after = gradient_sources(graph), gradient_sources(trial)
    return all(before[x] == after[twin] for x, twin in zip(graph.inputs, trial.inputs, strict=True))


def _is_movable(node: ir.Node) -> bool:
    is_inner = all(not y.is_graph_output() and device_of(y) != HOST for y in node.outputs)
    return is_inner and not (effect_of(node) or facts(node).recompute)


def _unit_slice(node: ir.Node) -> tuple[ir.Value, int, int] | None:
    """The tensor, the axis and the index."""
    bounds: list[Any] = [constant_of(x, 1) for x in node.inputs[1:]] if operator_of(node) == "Slice" else []
    if len(bounds) != 4 or any(bound is None for bound in bounds):
        return None
    x, (start, end, axis, step) = inputs_of(node)[0], (int(bound.item()) for bound in bounds)
    is_unit = start >= 0 and end == start + 1 and step == 1 and shape_of(node.outputs[0])[axis] == 1
    return (x, axis % rank_of(x), start) if is_unit else None


class _Roller:
    """Visits nodes in order, so a series is made before the first of its steps, and after all that it reads."""

    def __init__(self, graph: ir.Graph) -> None:
        self.pending = set(filter(_is_movable, graph))
        self.all_series: list[Series] = []
        self.fired: list[str] = []
        self._graph, self._replaced = graph, set[ir.Node]()
        self._sources = gradient_sources(graph)
        self._places: dict[ir.Value, tuple[Series, int]] = {}
        self._slices = {found: node for node in graph if (found := _unit_slice(node))}

    def visit(self, node: ir.Node) -> None:
        if any(x in self._places for x in node.inputs) and operator_of(node) != "Concat":
            for roll, way in itertools.product((self._roll_line, self._roll_state), _WAYS):
                if roll(node, way):
                    break
        elif found := _unit_slice(node):
            for way in _WAYS:
                if self._start_at_slice(node, way, *found):
                    break
        elif operator_of(node) == "Split" and len(node.outputs) >= _LEAST_STEPS:
            x, axis = inputs_of(node)[0], node.attributes.get_int("axis", 0)
            if all(shape_of(y)[axis] == 1 for y in node.outputs):
                self._add([node], from_slices(Builder.beside(node), x, axis % rank_of(x), 0, list(node.outputs)))
        self.pending.discard(node)

    def _start_at_slice(self, node: ir.Node, way: int, x: ir.Value, axis: int, index: int) -> bool:
        if nodes := self._run(node, way, lambda _, distance: self._slices.get((x, axis, index + distance))):
            first, steps = min(index, index + way * (len(nodes) - 1)), [each.outputs[0] for each in nodes]
            self._add(nodes, from_slices(Builder.beside(node), x, axis, first, steps))
        return bool(nodes)

    def _roll_line(self, node: ir.Node, way: int) -> bool:
        varies = [x in self._places for x in node.inputs]
        if not can_stack(node, varies):
            return False
        kind = operator_of(node), attributes_key(node), list(map(type_of, node.outputs))

        def twin(_: ir.Node, distance: int) -> ir.Node | None:
            inputs = [self._moved(x, distance) for x in node.inputs]
            readers = step.consumers() if (step := inputs[varies.index(True)]) else ()
            alike = (x for x in readers if (operator_of(x), attributes_key(x), list(map(type_of, x.outputs))) == kind)
            return next((x for x in alike if list(x.inputs) == inputs), None)

        nodes, size = self._run(node, way, twin), estimated_size(shape_of(node.outputs[0]))
        largest = max(estimated_size(shape_of(x)) for x in inputs_of(node) if x in self._places)
        if not nodes or (size > largest and size * len(nodes) > _MOST_ELEMENTS):
            return False
        g = Builder.beside(node)
        wholes = {i: self._whole(g, x, way, len(nodes)) for i, x in enumerate(node.inputs) if x in self._places}
        for position, whole in enumerate(stack(g, node, wholes, len(nodes))):
            self._add(nodes, Series(whole, [each.outputs[position] for each in nodes]))
        self.fired.append("rolled_line")
        return True

    def _roll_state(self, node: ir.Node, way: int) -> bool:
        if operator_of(node) != "Add" or node.outputs[0].dtype != FLOAT:
            return False
        for kept, b in itertools.permutations(inputs_of(node)):
            product = kept.producer()
            if b in self._places and product and operator_of(product) == "Mul" and is_private(kept):
                for a, start in itertools.permutations(inputs_of(product)):
                    if nodes := self._run(node, way, functools.partial(self._next_state, a, b)):
                        self._add_scan(Builder.beside(node), nodes, way, a, b, start)
                        return True
        return False

    def _next_state(self, a: ir.Value, b: ir.Value, last: ir.Node, distance: int) -> ir.Node | None:
        product = self._reader("Mul", state := last.outputs[0], self._moved(a, distance))
        if product is None or not is_private(kept := product.outputs[0]):
            return None
        total = self._reader("Add", kept, self._moved(b, distance))
        return total if total and type_of(total.outputs[0]) == type_of(state) else None

    def _reader(self, operator: str, x: ir.Value, other: Any) -> ir.Node | None:
        readers = (node for node in x.consumers() if node in self.pending and operator_of(node) == operator)
        return next((node for node in readers if tuple(node.inputs) in ((x, other), (other, x))), None)

    def _add_scan(self, g: Builder, nodes: list[ir.Node], way: int, a: ir.Value, b: ir.Value, start: ir.Value) -> None:
        count, shape = len(nodes), shape_of(nodes[0].outputs[0])
        a, b = (with_rank(g, self._whole(g, x, way, count), len(shape)) if x in self._places else x for x in (a, b))
        whole = add_scan(g, a, g.expand(b, (count, *shape)), start, reverse=way < 0)
        products = [x.producer() for node in nodes for x in inputs_of(node) if x not in self._places]
        self._add([*nodes, *filter(None, products)], Series(whole, [node.outputs[0] for node in nodes]))
        self.fired.append("linear_scan")

    def _run(self, first: ir.Node, way: int, following: Callable[[ir.Node, int], ir.Node | None]) -> list[ir.Node]:
        """The nodes of one line, in the order of the series, or none if they are few.

        They get their gradients from the same results. A step that eager's backward leaves out would get zeros, which
        an infinite slope turns into NaN, and two losses could not go backward one after the other.
        """
        nodes, sources = [first], self._sources[first]
        while (node := following(nodes[-1], way * len(nodes))) in self.pending and self._sources[node] == sources:
            nodes.append(node)
        return nodes[::way] if len(nodes) >= _LEAST_STEPS else []

    def _moved(self, x: Any, distance: int) -> Any:
        """The same value some steps on: itself if it is from outside the loop, and False past the end of its series."""
        if x not in self._places:
            return x
        series, index = self._places[x]
        return 0 <= index + distance < len(series.steps) and series.steps[index + distance]

    def _whole(self, g: Builder, x: Any, way: int, count: int) -> ir.Value:
        series, index = self._places[x]
        return series.stretch(g, min(index, index + way * (count - 1)), count)

    def _add(self, nodes: list[ir.Node], series: Series) -> None:
        self.all_series.append(series)
        self._places.update((step, (series, index)) for index, step in enumerate(series.steps))
        self._replaced.update(nodes)
        self.pending.difference_update(nodes)

    def hand_out_steps(self) -> None:
        for node in self._graph:
            if operator_of(node) == "Concat" and any(x in self._places for x in node.inputs):
                set_inputs(node, list(self._joined(node)))
        for series in self.all_series:
            read = [i for i, step in enumerate(series.steps) if not self._replaced.issuperset(step.consumers())]
            g = Builder.beside(cast(ir.Node, series.steps[0].producer()))
            with g.right_after(series.whole):
                for index, new in zip(read, series.take_out(g, read)):
                    series.steps[index].replace_all_uses_with(new)

    def _joined(self, concat: ir.Node) -> Iterator[ir.Value]:
        """Its inputs, with one for each run of neighbouring steps. The node stays, as its result is new memory."""

        def run_of(part: tuple[int, ir.Value]) -> Any:
            series, index = self._places.get(part[1], (None, 0))
            return series, index - part[0]

        g, axis = Builder.beside(concat), concat.attributes["axis"].as_int() % rank_of(concat.outputs[0])
        for (series, _), run in itertools.groupby(enumerate(inputs_of(concat)), run_of):
            first, *others = (part for _, part in run)
            yield series.joined(g, self._places[first][1], 1 + len(others), axis) if others else first
