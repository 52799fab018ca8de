"""The setting `zero_padding`: a result is zero in each row that all of its self-attentions hide from all queries."""

import functools
from collections.abc import Iterator

import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.compiler.packing.layouts import Grid, Layout, Operand, along_rows, operands_of
from ortmodule.compiler.packing.plan import find_layouts
from ortmodule.compiler.packing.sources import Sources
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import FLOAT, dtype_of, inputs_of, operator_of, rank_of, shape_of
from ortmodule.operators.attention import ATTENTION
from ortmodule.settings import Settings

Masks = tuple[ir.Value | None, ...]  # a bias and a `keep`

_MASKED = -1e4 + 32  # a bias this low is meant as a mask; bfloat16 rounds -10,000 to -9,984


def zero_padding(graph: ir.Graph, _: Settings) -> Iterator[str]:
    if not (results := [x for x in graph.outputs if facts(x).is_result]):
        return
    g, layouts, sources = Builder(graph), find_layouts(graph), Sources(graph)
    for x in results:
        if (layout := layouts.get(x)) and layout.has_bare_rows and (masks := _padding_masks(x, layout, sources)):
            is_real = functools.reduce(g.Or, (_is_seen(g, each, layout.grid) for each in masks))
            _return_instead(graph, x, g.Where(along_rows(g, is_real, x, layout), x, g.cast(0, dtype_of(x))))
            yield "zeroed_padding"


def _return_instead(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    """The graph's own nodes go on reading `old`."""
    facts(new).copy_from(old)
    facts(old).order, facts(old).changeable, facts(old).is_result = None, False, False
    old.name, new.name = f"{old.name}_with_padding", old.name
    graph.outputs[graph.outputs.index(old)] = new


def _padding_masks(result: ir.Value, layout: Layout, sources: Sources) -> list[Masks]:
    """Those of the self-attentions among its own rows, unless one has none. Equal sizes alone tell nothing."""
    rows, found = dict.fromkeys(_same_rows(result, layout)), list[Masks]()
    for node in (node for x in rows if (node := x.producer()) and operator_of(node) == ATTENTION):
        keys, masks = inputs_of(node)[1], sources.early_masks(node)
        if masks in found or (heads := Layout.of_heads(keys)).grid != layout.grid:
            continue
        # Two sequences may share a table of positions, but no data.
        if any(x in rows and x in sources.from_batch for x in _same_rows(keys, heads)):
            found.append(masks)
    return [] if (None, None) in found else found


def _same_rows(start: ir.Value, layout: Layout) -> Iterator[ir.Value]:
    """The values from which `start` is computed row by row, or through the queries of an attention. Nearest first."""
    found, pending = {start}, [(start, layout)]
    for value, layout in pending:
        yield value
        if (node := value.producer()) is None:
            continue
        if operator_of(node) == ATTENTION:
            is_queries = layout == Layout.of_heads(value)
            operands = {0: Operand(Layout.of_heads(inputs_of(node)[0]))} if is_queries else None
        else:
            operands = operands_of(node, layout.on(shape_of(node.outputs[0])))
        for index, operand in (operands or {}).items():
            if (x := node.inputs[index]) is not None and not operand.is_broadcast and x not in found:
                found.add(x)
                pending.append((x, operand.layout))


def _is_seen(g: Builder, masks: Masks, grid: Grid) -> ir.Value:
    """[B, N]: whether any query of any head may see a key."""
    parts = []
    for mask, least in zip(masks, (_MASKED, 0)):
        if mask is not None:
            mask = g.reshape(g.op("ortmodule::StopGradient", mask), (1,) * (4 - rank_of(mask)) + shape_of(mask))
            parts.append(g.Greater(g.reduce("ReduceMax", g.cast(mask, FLOAT), [1, 2]), least))
    return g.expand(functools.reduce(g.And, parts), grid)
