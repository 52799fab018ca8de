"""In a graph, each write into a slice would copy the whole buffer, and each slice's gradient fill one with zeros."""

from typing import NamedTuple

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.inference import constant_of
from graph_transformers.passes import remove_dead_nodes
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import Dim, inputs_of, is_private, operator_of, rank_of, shape_of
from ortmodule.operators.aten import aten_name
from ortmodule.settings import Settings


class _Window(NamedTuple):
    axis: int
    start: int
    length: Dim

    def ends_before(self, other: "_Window") -> bool:
        return self.axis == other.axis and isinstance(self.length, int) and self.start + self.length <= other.start

    def is_apart_from(self, other: "_Window") -> bool:
        return self.ends_before(other) or other.ends_before(self)


class _Write(NamedTuple):
    before: ir.Value
    part: ir.Value
    window: _Window


def bypass_writes(graph: ir.Graph, _: Settings) -> None:
    """A slice is read from the write that made it, and writes that fill a buffer become one concatenation."""
    for node in graph:
        if operator_of(node) == "Slice" and len(node.inputs) == 5:
            start, axis, step = (node.inputs[index] for index in (1, 3, 4))
            if window := _window(node.outputs[0], axis, start, step):
                _read(node, window)
        elif node.outputs and (write := _write_of(node.outputs[0])):
            while (earlier := _write_of(write.before)) and earlier.window == write.window:
                write = write._replace(before=earlier.before)
            node.replace_input_with(0, write.before)
    for node in graph:
        if node.outputs and (write := _write_of(whole := node.outputs[0])) and len(parts := _tiles(write)) > 1:
            joined = Builder(graph, before=node).Concat(*parts, axis=write.window.axis, like=whole)
            whole.replace_all_uses_with(joined, replace_graph_outputs=True)
    remove_dead_nodes(graph)


def join_slice_gradients(graph: ir.Graph, _: Settings) -> None:
    """The gradients of slices that tile a tensor are concatenated, and not each padded with zeros and added."""
    changed = False
    for node in reversed(graph):
        if operator_of(node) == "Sum" and (tiling := _tiling(whole := node.outputs[0])):
            axis, parts = tiling
            joined = Builder.beside(node).Concat(*parts, axis=axis, like=whole)
            whole.replace_all_uses_with(joined, replace_graph_outputs=True)
            changed = True
    if changed:
        remove_dead_nodes(graph)


def _tiling(whole: ir.Value) -> tuple[int, list[ir.Value]] | None:
    if is_private(whole) and operator_of(whole.consumers()[0]) == "Sum":  # only the last sum has all the terms
        return None
    terms, parts = [whole], list[tuple[_Window, ir.Value]]()
    while terms:
        node = (term := terms.pop()).producer()
        if node is None or facts(node).contested or shape_of(term) != shape_of(whole):
            return None
        if operator_of(node) == "Sum" and (term is whole or is_private(term)):
            terms += inputs_of(node)
        elif operator_of(node) == "ortmodule::SliceGrad" and len(inputs := inputs_of(node)) == 6:
            part, _, start, _, axes, step = inputs
            if not (window := _window(part, axes, start, step)):
                return None
            parts.append((window, part))
        else:
            return None
    parts.sort(key=lambda each: each[0].start)
    axis, end = parts[0][0].axis, 0
    for window, _ in parts:
        if window[:2] != (axis, end) or not isinstance(window.length, int):
            return None
        end += window.length
    return (axis, [part for _, part in parts]) if end == shape_of(whole)[axis] else None


def _read(node: ir.Node, window: _Window) -> None:
    source, result = inputs_of(node)[0], node.outputs[0]
    while (write := _write_of(source)) and write.window.is_apart_from(window):
        source = write.before
    node.replace_input_with(0, source)
    if write and write.window == window and not result.is_graph_output():
        result.replace_all_uses_with(write.part)


def _tiles(last: _Write) -> list[ir.Value]:
    """The parts that were written into a buffer from its start to its end, if that leaves nothing else in it."""
    parts: list[ir.Value] = []
    write: _Write | None = last
    axis, end = last.window.axis, shape_of(last.before)[last.window.axis]
    while write and isinstance(length := write.window.length, int) and isinstance(end, int):
        if write.window != (axis, end - length, length):
            break
        parts.insert(0, write.part)
        if not (end := end - length):
            return parts
        write = _write_of(write.before)
    return []


def _write_of(value: ir.Value) -> _Write | None:
    node = value.producer()
    if node is None or aten_name(node) != "slice_scatter" or facts(node).contested:
        return None
    before, part, axis, start, _, step = node.inputs
    if before is None or part is None or part.dtype != before.dtype or "differentiable_args" in node.attributes:
        return None
    window = _window(part, axis, start, step)
    return window and _Write(before, part, window)


def _window(part: ir.Value, axis: ir.Value | None, start: ir.Value | None, step: ir.Value | None) -> _Window | None:
    known = [constant_of(value, 1) for value in (axis, start, step) if value is not None]
    numbers = [int(each.item()) for each in known if each is not None]
    if len(numbers) < 3 or numbers[1] < 0 or numbers[2] != 1:
        return None
    return _Window(numbers[0] % rank_of(part), numbers[1], shape_of(part)[numbers[0]])
