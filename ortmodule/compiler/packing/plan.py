"""Decides which nodes run on packed rows: those of whose results no more than some rows are read."""

import collections
import enum
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from graph_transformers.passes import effect_of
from ortmodule.compiler.packing.layouts import Grid, Layout, Mark, Operand, operands_of, result_layout, same_size
from ortmodule.compiler.packing.readers import Numbers, Readers, row_numbers
from ortmodule.compiler.packing.sources import Sources, masks_of
from ortmodule.graph.sizes import symbols_of
from ortmodule.graph.values import device_of, inputs_of, is_gpu, operator_of, rank_of, shape_of
from ortmodule.operators.attention import ATTENTION, options_of
from ortmodule.operators.projected_loss import PROJECTED_LOSS
from ortmodule.settings import Settings
from ortmodule_kernels.rows.search import HIDDEN

# Of the weights that multiply a grid's rows. With fewer, finding and moving the rows costs 2% of a step or more.
LEAST_WEIGHTS, LEAST_WEIGHTS_ON_GPU = 1 << 20, 1 << 24
LEAST_SHARE = 0.55  # keys and values alone, which are half at most, are not worth it

_LOSS_MATRICES, _LOSS_VECTORS = (0, 5, 8), (3, 7)  # x, the logits and the targets; the labels and `needed`


class Level(enum.IntEnum):
    READ = 0  # after the last attention: just the rows that are read
    SPANS = 1  # before it: one span of each sequence


@dataclass
class Step:
    """How one node is packed."""

    level: Level
    results: Layout | None  # of the first; the others have the same rows
    operands: dict[int, Operand]


@dataclass
class Plan:
    steps: dict[ir.Node, Step] = field(default_factory=dict)
    reads: dict[Grid, list[Numbers]] = field(default_factory=lambda: collections.defaultdict(list))


def plan_packing(graph: ir.Graph, settings: Settings) -> Plan:
    if not (layouts := find_layouts(graph)):
        return Plan()
    planner = _Planner(graph, layouts, settings)
    given = set(symbols_of(dim for value in graph.inputs for dim in shape_of(value)))
    grids = {grid for grid in {layout.grid for layout in layouts.values()} if given.issuperset(symbols_of(grid))}
    while True:
        plan = planner.plan(grids)
        if grids == (worthwhile := {grid for grid in grids if _is_worthwhile(graph, plan, grid)}):
            return plan
        grids = worthwhile


def find_layouts(nodes: Iterable[ir.Node]) -> dict[ir.Value, Layout]:
    """Of the values whose rows are the queries of an earlier attention."""
    layouts: dict[ir.Value, Layout] = {}
    for node in nodes:
        if operator_of(node) == ATTENTION:
            found = Layout.of_heads(node.outputs[0]) if shape_of(node.outputs[0])[2] != 1 else None
        else:
            known = [(index, layouts[x]) for index, x in enumerate(node.inputs) if x in layouts]
            found = result_layout(node, *known[0]) if known else None
        if found:
            layouts.update((value, found.on(shape_of(value))) for value in node.outputs)
    return layouts


def weights_of(node: ir.Node) -> int:
    """The multiplications for each row."""
    if operator_of(node) not in ("MatMul", PROJECTED_LOSS) or rank_of(weight := inputs_of(node)[1]) != 2:
        return 0
    return math.prod(dim if isinstance(dim, int) else 0 for dim in shape_of(weight))


def _is_worthwhile(graph: ir.Graph, plan: Plan, grid: Grid) -> bool:
    """The loss skips rows by itself, so it does not count."""
    products = [x for x in graph if x.op_type == "MatMul" and same_size(shape_of(x.outputs[0])[:-1], grid)]
    packed = [node for node in products if node in plan.steps]
    some, every = sum(map(weights_of, packed)), sum(map(weights_of, products))
    on_gpu = any(is_gpu(device_of(node.outputs[0])) for node in packed)
    return some >= max(LEAST_SHARE * every, LEAST_WEIGHTS_ON_GPU if on_gpu else LEAST_WEIGHTS)


class _Planner:
    def __init__(self, graph: ir.Graph, layouts: dict[ir.Value, Layout], settings: Settings) -> None:
        sources = Sources(graph)
        self._graph, self._layouts, self._late = graph, layouts, sources.late
        self._readers = Readers(sources, settings)
        self._packs_attention = settings.enable_embedding_sparse_optimizer

    def plan(self, grids: Container[Grid]) -> Plan:
        """From the results backwards, so that a node's readers are decided before it."""
        self._plan, self._grids = Plan(), grids
        for node in reversed(self._graph):
            if node.outputs and node.outputs[0] in self._late:
                decide = {ATTENTION: self._attention, PROJECTED_LOSS: self._loss}.get(operator_of(node), self._row_wise)
                if step := decide(node):
                    self._plan.steps[node] = step
        return self._plan

    def _row_wise(self, node: ir.Node) -> Step | None:
        if effect_of(node) or not (demand := self._demand(node)):
            return None
        level, layout, reads = demand
        if (operands := operands_of(node, layout)) is None:
            return None
        self._plan.reads[layout.grid] += reads
        return Step(level, layout, operands)

    def _attention(self, node: ir.Node) -> Step | None:
        q, k, v, *_ = inputs_of(node)
        if not self._packs_attention or not shape_of(q)[0] == shape_of(k)[0] == shape_of(v)[0]:
            return None
        step = Step(Level.SPANS, None, {})
        if (demand := self._demand(node)) and demand[1] == Layout.of_heads(node.outputs[0]):
            _, step.results, reads = demand
            step.operands[0] = Operand(Layout.of_heads(q))
            self._plan.reads[step.results.grid] += reads
        if Layout.of_heads(k).grid in self._grids and self._hides_keys(node, packs_queries=bool(step.results)):
            step.operands |= {1: Operand(Layout.of_heads(k)), 2: Operand(Layout.of_heads(v))}
        return step if step.operands else None

    def _hides_keys(self, attention: ir.Node, packs_queries: bool) -> bool:
        (bias, keep), options = masks_of(attention), options_of(attention)
        if bias in self._late and options.fill == -math.inf and not options.nan_rows:
            bias = None  # it cannot show a key that the rest hides
        has_band = options.causal or options.window
        if bias in self._late or keep in self._late or (options.fill >= HIDDEN and (has_band or keep is not None)):
            return False
        return bias is not None or keep is not None or bool(has_band and packs_queries)

    def _loss(self, node: ir.Node) -> Step | None:
        x = inputs_of(node)[0]
        layout = self._layouts.get(x)
        if not layout or layout.grid not in self._grids or layout.row_axes != {0}:
            return None
        if not (numbers := row_numbers(x, layout)) or not (reads := self._readers.labelled(node, numbers)):
            return None
        self._plan.reads[layout.grid] += reads
        vector = Layout(layout.grid, layout.axes[:1])
        operands = {i: Operand(layout.on(shape_of(y))) for i, y in enumerate(node.inputs) if y and i in _LOSS_MATRICES}
        operands |= {i: Operand(vector) for i in _LOSS_VECTORS if node.inputs[i] is not None}
        return Step(Level.READ, vector if rank_of(node.outputs[0]) else None, operands)

    def _demand(self, node: ir.Node) -> tuple[Level, Layout, list[Numbers]] | None:
        """What is asked of a node's results: by packed nodes, and by others that provably read only some rows."""
        first, asked, others = node.outputs[0], list[tuple[Level, Layout]](), list[tuple[ir.Node, int]]()
        if any(value.is_graph_output() or rank_of(value) != rank_of(first) for value in node.outputs):
            return None
        for use in (use for value in node.outputs for use in value.uses()):
            step = self._plan.steps.get(use.node)
            if step and (operand := step.operands.get(use.idx)) and not operand.is_broadcast:
                asked.append((step.level, operand.layout.on(shape_of(first))))
            else:
                others.append(use)
        layout = asked[0][1] if asked else self._layouts.get(first)
        if not layout or layout.grid not in self._grids or Mark.POSITION not in layout.factors:
            return None
        if any(other != layout for _, other in asked):
            return None
        reads: list[Numbers] = []
        for reader, index in others:
            x = reader.inputs[index]
            assert x is not None
            if reader in self._plan.steps or (found := self._readers.of(reader, index, layout.on(shape_of(x)))) is None:
                return None
            reads += found
        return max((level for level, _ in asked), default=Level.READ), layout, reads
