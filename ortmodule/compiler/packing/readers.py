"""Proves that a node reads only some rows of a tensor, and gives the nodes that tell which.

The rows' numbers take the way that the tensor takes, through slices and gathers. Where a mask or an ignored label
discards a row, its number becomes -1. The numbers that arrive are the rows that are read.
"""

from collections.abc import Callable, Container

import onnx_ir as ir

from ortmodule.compiler.packing.layouts import PASSING, Layout, along_rows, axes_of
from ortmodule.compiler.packing.sources import Sources
from ortmodule.graph.builder import Builder
from ortmodule.graph.sizes import product_of
from ortmodule.graph.values import (
    INT64,
    Dim,
    Type,
    attributes_of,
    device_of,
    inputs_of,
    operator_of,
    rank_of,
    shape_of,
)
from ortmodule.operators.aten import aten_name
from ortmodule.operators.projected_loss import PROJECTED_LOSS
from ortmodule.settings import Settings

Numbers = Callable[[Builder], ir.Value]  # builds them, should the rows be packed after all


def row_numbers(x: ir.Value, layout: Layout) -> Numbers | None:
    """In the shape of `x`, but for a size of 1 along its other axes."""

    def build(g: Builder) -> ir.Value:
        count = product_of(layout.grid)
        numbers = g.Range(g.size(0), g.size(count), g.size(1), like=Type(INT64, (count,), device_of(x)))
        return along_rows(g, numbers, x, layout)

    return build if layout.has_bare_rows else None


class Readers:
    def __init__(self, sources: Sources, settings: Settings) -> None:
        self._sources, self._late = sources, sources.late
        self._heeds_labels = settings.enable_label_sparse_optimizer
        self._heeds_padding = settings.enable_embedding_sparse_optimizer

    def of(self, node: ir.Node, index: int, layout: Layout) -> list[Numbers] | None:
        """None if the node may read every row of that operand."""
        x = node.inputs[index]
        assert x is not None
        if (numbers := row_numbers(x, layout)) is None:
            return None
        others = [dim for axis, dim in enumerate(shape_of(x)[:-1]) if axis not in layout.row_axes]
        if rank_of(x) - 1 not in layout.row_axes and all(dim == 1 for dim in others):
            return self._follow(node, index, numbers)
        return self._masked(node, index, numbers, layout.row_axes)

    def labelled(self, loss: ir.Node, numbers: Numbers) -> list[Numbers] | None:
        is_projected = operator_of(loss) == PROJECTED_LOSS
        labels, needed = (loss.inputs[3], loss.inputs[7]) if is_projected else (loss.inputs[1], None)
        if not self._heeds_labels or labels is None or labels in self._late:
            return None

        def build(g: Builder) -> ir.Value:
            is_used = g.Not(g.Equal(labels, loss.attributes.get_int("ignore_index", -100)))
            if needed is not None and self._sources.can_choose_rows(needed):
                # A label out of range has to raise its error.
                classes = shape_of(inputs_of(loss)[1])[0]
                is_used = g.And(is_used, g.Or(needed, g.Or(g.Less(labels, 0), g.GreaterOrEqual(labels, classes))))
            return g.Where(is_used, g.reshape(numbers(g), shape_of(labels)), g.size(-1))

        return [build]

    def _follow(self, node: ir.Node, index: int, numbers: Numbers) -> list[Numbers] | None:
        """The operand's rows run along its last axis."""
        kind, x = operator_of(node), node.inputs[index]
        assert x is not None
        if found := self._masked(node, index, numbers, range(rank_of(x) - 1)):
            return found
        if index or not node.outputs:
            return None
        result, *others = node.outputs
        if kind == "SoftmaxCrossEntropyLoss" and rank_of(x) == 2:
            is_all = any(value.uses() or value.is_graph_output() for value in others)
            return None if is_all else self.labelled(node, numbers)
        if any(value in self._late for value in inputs_of(node)[1:]):
            return None
        if kind in PASSING:
            return self._onwards(result, numbers)
        if kind == "Reshape" and shape_of(result)[-1:] == shape_of(x)[-1:]:
            return self._onwards(result, lambda g: g.reshape(numbers(g), _one_wide(result)))
        if not self._heeds_padding or not _picks_rows(node):
            return None
        if kind == "GatherElements":
            return [lambda g: _again(g, node, g.expand(numbers(g), shape_of(x)), shape_of(result))]

        def picked(g: Builder) -> ir.Value:
            return _again(g, node, numbers(g), _one_wide(result))

        return self._onwards(result, picked) or ([picked] if _picks_few(node) else None)

    def _onwards(self, x: ir.Value, numbers: Numbers) -> list[Numbers] | None:
        found = [self._follow(node, index, numbers) for node, index in x.uses()]
        if x.is_graph_output() or None in found:
            return None
        return [each for some in found for each in some or ()]

    def _masked(self, node: ir.Node, index: int, numbers: Numbers, row_axes: Container[int]) -> list[Numbers] | None:
        """For a product with one number for each row, or a choice by one condition for each."""
        kind, x = operator_of(node), node.inputs[index]
        if not self._heeds_padding or not (kind == "Mul" or (kind == "Where" and index)):
            return None
        operands = inputs_of(node)
        mask = _behind(operands[1 - index], ("Expand", "Cast")) if kind == "Mul" else _behind(operands[0], ("Expand",))
        assert x is not None
        if not self._sources.can_choose_rows(mask) or rank_of(mask) > rank_of(x):
            return None
        varies = [axis for axis, dim in enumerate(shape_of(mask), rank_of(x) - rank_of(mask)) if dim != 1]
        if not varies or any(axis not in row_axes for axis in varies):
            return None
        if mask not in self._sources.from_batch:  # a factor that follows from the positions is hardly ever zero
            return None

        def build(g: Builder) -> ir.Value:
            condition = g.Equal(mask, 0) if kind == "Mul" else mask
            branches = [numbers(g), g.size(-1)]
            return g.Where(condition, *(branches if kind == "Where" and index == 1 else reversed(branches)))

        return [build]


def _picks_rows(node: ir.Node) -> bool:
    kind, last = operator_of(node), rank_of(inputs_of(node)[0]) - 1
    if kind == "Slice":
        return bool(axes := axes_of(node)) and last not in axes
    if kind in ("Gather", "GatherElements"):
        return node.attributes.get_int("axis", 0) % (last + 1) != last
    if aten_name(node) == "index":
        return len(node.inputs) - 1 <= last and all(index.dtype == INT64 for index in inputs_of(node)[1:])
    return False


def _picks_few(node: ir.Node) -> bool:
    """A shift by one position is no reason to pack."""
    whole, part = shape_of(inputs_of(node)[0]), shape_of(node.outputs[0])
    if node.op_type != "Slice":
        return True
    return any(not isinstance(a, int) or 2 * b <= a for a, b in zip(whole, part) if isinstance(b, int))


def _again(g: Builder, node: ir.Node, numbers: ir.Value, shape: tuple[Dim, ...]) -> ir.Value:
    result = Type(INT64, shape, device_of(node.outputs[0]))
    return g.node(operator_of(node), [numbers, *node.inputs[1:]], [result], **attributes_of(node)).outputs[0]


def _one_wide(x: ir.Value) -> tuple[Dim, ...]:
    return (*shape_of(x)[:-1], 1)


def _behind(x: ir.Value, operators: Container[str]) -> ir.Value:
    while operator_of(node := x.producer()) in operators and node is not None:
        x = inputs_of(node)[0]
    return x
