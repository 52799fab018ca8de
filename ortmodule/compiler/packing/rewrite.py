"""Carries out a plan. A packed tensor keeps its axes: its batch has size 1, and its positions are all packed rows."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from graph_transformers.passes import remove_dead_nodes
from ortmodule.compiler.packing.layouts import RESHAPES, Grid, Layout, Mark, Operand, sized
from ortmodule.compiler.packing.plan import (
    Level,
    Plan,
    Step,
    late_values,
    masks_of,
    plan_packing,
    trained_values,
    weights_of,
)
from ortmodule.graph.builder import Builder
from ortmodule.graph.copying import ancestors
from ortmodule.graph.sizes import estimated_size, expect, product_of
from ortmodule.graph.values import (
    INT64,
    Type,
    attributes_of,
    device_of,
    is_gpu,
    operator_of,
    set_inputs,
    shape_of,
    type_of,
)
from ortmodule.operators.attention import ATTENTION
from ortmodule.operators.packing import FIND_ROWS, REACH
from ortmodule.operators.projected_loss import PROJECTED_LOSS
from ortmodule.operators.random import KEEP_MASK
from ortmodule.settings import Settings


class _Rows(NamedTuple):
    """The results of FindRows for one grid."""

    spans: ir.Value
    table: ir.Value
    read: ir.Value
    picks: ir.Value

    def at(self, level: Level) -> ir.Value:
        return self.spans if level is Level.SPANS else self.read


def pack_rows(graph: ir.Graph, settings: Settings) -> Iterator[str]:
    if not settings.enable_compute_optimizer or not (plan := plan_packing(graph, settings)).steps:
        return
    devices = {device_of(node.outputs[0]) for node in plan.steps}
    on_gpu = any(map(is_gpu, devices))
    if len(devices) > 1 or (on_gpu and settings.cuda_graphs):  # which needs shapes that repeat
        return
    nodes = list(graph)
    rows = _find_rows(graph, plan, devices.pop())
    packer = _Packer(plan, rows)
    for node in nodes:
        if node in plan.steps:
            packer.pack(node)
        if on_gpu and operator_of(node) == PROJECTED_LOSS:  # the host has waited once
            node.attributes.add(ir.AttrInt64("skips_rows", 0))
    remove_dead_nodes(graph)
    yield from ["packed_rows"] * len(rows)


def _find_rows(graph: ir.Graph, plan: Plan, device: str) -> dict[Grid, _Rows]:
    """One node for the whole graph, before all products, so that a GPU is waited for once and while it is idle."""
    g, late, trained = Builder(graph), late_values(graph), trained_values(graph)
    g.device = device
    layouts = [x for step in plan.steps.values() for x in (step.results, *(y.layout for y in step.operands.values()))]
    grids = list(dict.fromkeys(layout.grid for layout in layouts if layout))
    reads = [(grids.index(grid), numbers(g)) for grid, each in plan.reads.items() for numbers in each]
    links: dict[tuple[object, ...], tuple[int, int, ir.Value]] = {}
    work = collections.Counter[tuple[Grid, Level]]()
    for node, step in plan.steps.items():
        if weights := weights_of(node):
            work[step.operands[0].layout.grid, step.level] += weights * (1 + len(trained & {*node.inputs[:2]}))
        elif operator_of(node) == ATTENTION and 1 in step.operands:
            masks = [None if mask in late else mask for mask in masks_of(node)]
            options = {name: value for name, value in attributes_of(node).items() if name in _OPTIONS_OF_MASKS}
            sides = grids.index(step.results.grid) if step.results else -1, grids.index(step.operands[1].layout.grid)
            batch, _, queries, _ = shape_of(node.outputs[0])
            if (key := (*sides, queries, *masks, *options.items())) not in links:
                sizes = batch, queries, grids[sides[1]].length
                found = g.node(REACH, [*masks, sizes], [Type(INT64, (batch, queries, 2), device)], **options)
                links[key] = (*sides, found.outputs[0])
    types = []
    for number, grid in enumerate(grids):
        spans, read = (ir.SymbolicDim(f"{name}_rows{number}") for name in ("packed", "read"))
        types += [Type(INT64, shape, device) for shape in [(spans,), (grid.batch, 3), (read,), (read,)]]
        for symbol in (spans, read):
            expect(graph, str(symbol), estimated_size(grid))
    evidence = [*(numbers for _, numbers in reads), *(reach for *_, reach in links.values())]
    search = g.node(
        FIND_ROWS,
        [[dim for grid in grids for dim in grid], *evidence],
        types,
        reads=[grid for grid, _ in reads],
        queries=[link[0] for link in links.values()],
        keys=[link[1] for link in links.values()],
        span_work=[work[grid, Level.SPANS] for grid in grids],
        read_work=[work[grid, Level.READ] for grid in grids],
    )
    needed = ancestors(search.outputs)
    graph.insert_before(next(node for node in graph if node not in needed), [node for node in graph if node in needed])
    return {grid: _Rows(*search.outputs[4 * number : 4 * number + 4]) for number, grid in enumerate(grids)}


_OPTIONS_OF_MASKS = ("causal", "window", "fill", "nan_rows")


class _Packer:
    """Takes the nodes in the graph's order, and changes them in place."""

    def __init__(self, plan: Plan, rows: dict[Grid, _Rows]) -> None:
        self._plan, self._rows = plan, rows
        self._levels: dict[ir.Value, Level] = {}  # of the values that are packed by now
        self._gathered: dict[tuple[ir.Value, Operand, Level], ir.Value] = {}

    def pack(self, node: ir.Node) -> None:
        g, step = Builder.beside(node), self._plan.steps[node]
        for index, operand in step.operands.items():
            x = node.inputs[index]
            assert x is not None
            if self._levels.get(x) is not step.level:
                if (key := (x, operand, step.level)) not in self._gathered:
                    self._gathered[key] = self._gather(g, x, operand, step.level)
                node.replace_input_with(index, self._gathered[key])
        if operator_of(node) == ATTENTION:
            self._give_spans(g, node, step)
        if step.results:
            for value in node.outputs[:1] if operator_of(node) == PROJECTED_LOSS else node.outputs:
                self._narrow(node, value, step.results.on(shape_of(value)), step.level)
            if node.op_type in RESHAPES:
                node.op_type = "Reshape"
                node.attributes.add(ir.AttrInt64("allowzero", 1))
            if operator_of(node) in ("Reshape", "Expand", KEEP_MASK):
                set_inputs(node, [node.inputs[0], g.sizes(shape_of(node.outputs[0]))])

    def _grid_at(self, grid: Grid, level: Level) -> Grid:
        return Grid(1, shape_of(self._rows[grid].at(level))[0])

    def _gather(self, g: Builder, x: ir.Value, operand: Operand, level: Level) -> ir.Value:
        layout, grid = operand.layout, operand.layout.grid
        if x in self._levels:
            matrix, index = _to_rows(g, x, layout, self._grid_at(grid, Level.SPANS)), self._rows[grid].picks
        else:
            whole = g.expand(x, layout.shape(grid)) if operand.is_broadcast else x
            matrix, index = _to_rows(g, whole, layout, grid), self._rows[grid].at(level)
        few = g.Gather(matrix, index, like=type_of(matrix)._replace(shape=(*shape_of(index), *shape_of(matrix)[1:])))
        return _from_rows(g, few, layout, self._grid_at(grid, level))

    def _narrow(self, node: ir.Node, value: ir.Value, layout: Layout, level: Level) -> None:
        """Readers that are not packed get the whole tensor, with zeros in the rows that they do not look at."""
        steps, whole, packed = self._plan.steps, shape_of(value), self._grid_at(layout.grid, level)
        others = [use for use in value.uses() if use.node not in steps or operator_of(node) == PROJECTED_LOSS]
        value.shape = ir.Shape(layout.shape(packed))
        self._levels[value] = level
        if not others:
            return
        with (g := Builder.beside(node)).right_after(value):
            few = _to_rows(g, value, layout, packed)
            shape = (product_of(layout.grid), *shape_of(few)[1:])
            matrix = g.op("ortmodule::GatherGrad", few, self._rows[layout.grid].at(level), shape, axis=0, shape=shape)
            unpacked = g.reshape(_from_rows(g, matrix, layout, layout.grid), whole)
        for reader, index in others:
            reader.replace_input_with(index, unpacked)

    def _give_spans(self, g: Builder, node: ir.Node, step: Step) -> None:
        operands = [*node.inputs, None, None, None][:6]
        for side in map(step.operands.get, (0, 1)):
            operands += [self._rows[side.layout.grid].table, g.size(side.layout.grid.length)] if side else [None, None]
        set_inputs(node, operands)


def _rows_first(layout: Layout) -> list[int]:
    """The order of its factors in which the batch and the positions come first."""
    ranks = [factor.value if isinstance(factor, Mark) else len(Mark) for factor in layout.factors]
    return sorted(range(len(ranks)), key=ranks.__getitem__)


def _to_rows(g: Builder, x: ir.Value, layout: Layout, grid: Grid) -> ir.Value:
    """With one first axis for the rows of `grid`, which are those that `x` has."""
    others = [factor for factor in layout.factors if not isinstance(factor, Mark) and factor != 1]
    apart = g.reshape(x, sized(layout.factors, grid))
    return g.reshape(g.transpose(apart, _rows_first(layout)), (product_of(grid), *others))


def _from_rows(g: Builder, x: ir.Value, layout: Layout, grid: Grid) -> ir.Value:
    order, sizes = _rows_first(layout), sized(layout.factors, grid)
    apart = g.transpose(g.reshape(x, [sizes[index] for index in order]), list(map(order.index, range(len(order)))))
    return g.reshape(apart, layout.shape(grid))
