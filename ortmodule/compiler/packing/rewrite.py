"""Carries out a plan. A packed tensor keeps its axes: its batch has size 1, and its positions are all packed rows."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from graph_transformers.passes import remove_dead_nodes
from ortmodule.compiler.packing.layouts import RESHAPES, Grid, Layout, Mark, Operand, sized
from ortmodule.compiler.packing.plan import Level, Plan, Step, plan_packing, weights_of
from ortmodule.compiler.packing.sources import Sources
from ortmodule.graph.builder import Builder
from ortmodule.graph.copying import ancestors
from ortmodule.graph.sizes import estimated_size, expect, product_of
from ortmodule.graph.values import (
    INT64,
    Dim,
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

_OPTIONS_OF_MASKS = ("causal", "window", "fill", "nan_rows")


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


class _Link(NamedTuple):
    """What decides the keys that an attention's queries reach. Most layers have the same."""

    queries: Grid | None  # if they are packed
    keys: Grid
    query_count: Dim
    masks: tuple[ir.Value | None, ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, attention: ir.Node, step: Step, sources: Sources) -> "_Link":
        queries, keys = step.results.grid if step.results else None, step.operands[1].layout.grid
        options = tuple(item for item in attributes_of(attention).items() if item[0] in _OPTIONS_OF_MASKS)
        return cls(queries, keys, shape_of(attention.outputs[0])[2], sources.early_masks(attention), options)

    def reach(self, g: Builder) -> ir.Value:
        sizes = self.keys.batch, self.query_count, self.keys.length
        result = Type(INT64, (*sizes[:2], 2), g.device)
        return g.node(REACH, [*self.masks, sizes], [result], **dict(self.options)).outputs[0]


def _find_rows(graph: ir.Graph, plan: Plan, device: str) -> dict[Grid, _Rows]:
    """One node for the whole graph, before all products, so that a GPU is waited for once and while it is idle."""
    g, sources = Builder(graph), Sources(graph)
    g.device = device
    grids = list(dict.fromkeys(x.layout.grid for step in plan.steps.values() for x in step.operands.values()))
    reads = [(grids.index(grid), numbers(g)) for grid, each in plan.reads.items() for numbers in each]
    links, work = dict[_Link, None](), collections.Counter[tuple[Grid, Level]]()
    for node, step in plan.steps.items():
        if weights := weights_of(node):
            products = 1 + len(sources.trained & {*node.inputs[:2]})
            work[step.operands[0].layout.grid, step.level] += weights * products
        elif operator_of(node) == ATTENTION and 1 in step.operands:
            links[_Link.of(node, step, sources)] = None
    search = g.node(
        FIND_ROWS,
        [[dim for grid in grids for dim in grid], *(x for _, x in reads), *(link.reach(g) for link in links)],
        [each for number, grid in enumerate(grids) for each in _types_of_rows(g, grid, number)],
        reads=[grid for grid, _ in reads],
        queries=[grids.index(link.queries) if link.queries else -1 for link in links],
        keys=[grids.index(link.keys) for link in links],
        span_work=[work[grid, Level.SPANS] for grid in grids],
        read_work=[work[grid, Level.READ] for grid in grids],
    )
    needed = ancestors(search.outputs)
    graph.insert_before(next(node for node in graph if node not in needed), [node for node in graph if node in needed])
    return {grid: _Rows(*search.outputs[4 * number : 4 * number + 4]) for number, grid in enumerate(grids)}


def _types_of_rows(g: Builder, grid: Grid, number: int) -> list[Type]:
    spans, read = (ir.SymbolicDim(f"{name}_rows{number}") for name in ("packed", "read"))
    for symbol in (spans, read):
        expect(g.graph, str(symbol), estimated_size(grid))
    return [Type(INT64, shape, g.device) for shape in [(spans,), (grid.batch, 3), (read,), (read,)]]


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
