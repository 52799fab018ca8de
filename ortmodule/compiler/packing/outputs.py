"""The setting `zero_padding`: a result is zero at each position that every self-attention hides from all queries."""

import collections
import functools
from collections.abc import Iterator

import onnx_ir as ir

from ortmodule.compiler.packing.layouts import Grid, Layout, Mark, operands_of
from ortmodule.compiler.packing.plan import find_layouts, late_values, masks_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import FLOAT, dtype_of, inputs_of, operator_of, rank_of, shape_of
from ortmodule.operators.attention import ATTENTION
from ortmodule.operators.packing import PER_POSITION
from ortmodule.settings import Settings

Masks = tuple[ir.Value | None, ...]  # a bias and a `keep`

_MASKED = -1e4 + 32  # a bias this low is meant as a mask; bfloat16 rounds -10,000 to -9,984


def zero_padding(graph: ir.Graph, _: Settings) -> Iterator[str]:
    if not (marked := [node for node in graph if operator_of(node) == PER_POSITION]):
        return
    layouts, masks = find_layouts(graph), _padding_masks(graph)
    for node in marked:
        g, x = Builder.beside(node), inputs_of(node)[0]
        layout = layouts.get(x)
        if layout and layout.grid in masks and all(len(layout.axes[axis]) == 1 for axis in layout.row_axes):
            is_real = functools.reduce(g.Or, (_is_seen(g, each, layout.grid) for each in masks[layout.grid]))
            if [factor for factor in layout.factors if isinstance(factor, Mark)] == [Mark.POSITION, Mark.BATCH]:
                is_real = g.transpose(is_real, [1, 0])
            shape = [dim if axis in layout.row_axes else 1 for axis, dim in enumerate(shape_of(x))]
            x = g.Where(g.reshape(is_real, shape), x, g.cast(0, dtype_of(x)))
            yield "zeroed_padding"
        node.outputs[0].replace_all_uses_with(x)
        graph.remove(node, safe=True)


def _padding_masks(graph: ir.Graph) -> dict[Grid, list[Masks]]:
    """Those of each self-attention, for the grids in which none is without any."""
    late, attentions = late_values(graph), dict[tuple[Grid, Masks], ir.Node]()
    for node in graph:
        if operator_of(node) == ATTENTION:
            masks = tuple(None if mask in late else mask for mask in masks_of(node))
            attentions.setdefault((Layout.of_heads(inputs_of(node)[1]).grid, masks), node)
    found = collections.defaultdict[Grid, list[Masks]](list)
    for (grid, masks), node in attentions.items():
        if _same_rows(inputs_of(node)[0]) & _same_rows(inputs_of(node)[1]):
            found[grid].append(masks)
    return {grid: each for grid, each in found.items() if (None, None) not in each}


def _same_rows(heads: ir.Value) -> set[ir.Value]:
    """The values from which queries or keys are computed row by row."""
    found, pending = {heads}, [(heads, Layout.of_heads(heads))]
    while pending:
        value, layout = pending.pop()
        if (node := value.producer()) is not None:
            for index, operand in (operands_of(node, layout.on(shape_of(node.outputs[0]))) or {}).items():
                if (x := node.inputs[index]) is not None and not operand.is_broadcast and x not in found:
                    found.add(x)
                    pending.append((x, operand.layout))
    return found


def _is_seen(g: Builder, masks: Masks, grid: Grid) -> ir.Value:
    """[B, N]: whether any query of any head may see a key."""
    parts = []
    for mask, least in zip(masks, (_MASKED, 0)):
        if mask is not None:
            mask = g.reshape(g.op("ortmodule::StopGradient", mask), (1,) * (4 - rank_of(mask)) + shape_of(mask))
            parts.append(g.Greater(g.reduce("ReduceMax", g.cast(mask, FLOAT), [1, 2]), least))
    return g.expand(functools.reduce(g.And, parts), grid)
