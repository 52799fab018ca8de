"""Views and writes, on a graph that has neither.

Each tensor is an `Alias`: a root that owns memory, or a view of a parent. A write gives the alias a new value and
scatters it up to the root. Other views of that root see that they are stale when next read, and are taken again.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortmodule.capture.recorder import Recorder
from ortmodule.graph.sizes import product_of
from ortmodule.graph.values import INT64, Type, shape_of, type_of
from ortmodule.operators.table import aten
from ortmodule.operators.views import RESHAPES
from ortmodule.private import internals

_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}


@dataclass(frozen=True)
class View:
    """`op(parent, *arguments)[index]`."""

    op: Any
    arguments: list[Any]
    types: list[Type]
    index: int
    detaches: bool


class Alias:
    def __init__(self, value: ir.Value, order: list[int], parent: Alias | None = None, view: View | None = None):
        self.value = value
        self.order = order
        self.parent = parent
        self.view = view
        self.root: Alias = parent.root if parent else self
        self.version: int = parent.root.version if parent else 0
        self.is_data: bool = parent.is_data if parent else False  # from `.data`, so with a version counter of its own
        self.overlaps: bool = parent.overlaps if parent else False  # it, or a parent, shows some memory twice
        self.has_recorded_write = False
        self.has_counted_write = False  # one that eager's version counter sees

    def path(self) -> list[View]:
        """The views that lead from the root to here."""
        return [*self.parent.path(), self.view] if self.parent and self.view else []

    def read(self, recorder: Recorder) -> ir.Value:
        if self.parent and self.view and self.version != self.root.version:
            fresh = _take(recorder, self.view, self.parent.read(recorder), self.view.types)
            self.value = recorder.overwrite(self.value, fresh) if self.view.detaches else fresh
            self.version = self.root.version
        return self.value

    def write(self, recorder: Recorder, new: ir.Value, recorded: bool) -> None:
        """`recorded` says whether autograd sees the write."""
        if self.overlaps:
            raise NotImplementedError("a write to a tensor whose elements share memory")
        if not recorded:
            new = recorder.overwrite(self.read(recorder), new)
        if self.parent and self.view:
            whole = _scatter(recorder, self.view, self.parent.read(recorder), new)
            self.parent.write(recorder, whole, recorded and not self.view.detaches)
        else:
            self.version += 1
            self.has_recorded_write |= recorded and new in recorder.differentiable
        self.value = new
        # A view stays stale: from here on, eager takes its gradient through the root, where the root's hooks see it.
        if self.view and self.view.detaches:
            self.version = self.root.version


def _take(recorder: Recorder, view: View, parent: ir.Value, types: list[Type]) -> ir.Value:
    return recorder.record(view.op, [parent, *view.arguments], types)[view.index]


def _scatter(recorder: Recorder, view: View, parent: ir.Value, new: ir.Value) -> ir.Value:
    """`parent`, with `new` in the elements that `view` shows."""
    g, whole = recorder.g, type_of(parent)
    if new.dtype != whole.dtype:
        raise NotImplementedError(f"a write through {internals.name_of(view.op)[0]}, which changes the dtype")
    if view.op in RESHAPES or (view.op is aten.slice.Tensor and shape_of(new) == whole.shape):
        return recorder.derived(g.reshape(new, whole.shape), [new])
    if view.op in (aten.t.default, aten.transpose.int):  # each undoes itself
        return _take(recorder, view, new, [whole])
    if view.op is aten.permute.default:
        axes = [axis % len(whole.shape) for axis in view.arguments[0]]
        return recorder.record(view.op, [new, [axes.index(axis) for axis in range(len(axes))]], [whole])[0]
    if view.op is aten.select.int and isinstance(index := view.arguments[1], int) and index >= 0:
        axis = view.arguments[0] % len(whole.shape)  # as a slice, so that passes know one kind of write
        row = recorder.derived(g.reshape(new, (*whole.shape[:axis], 1, *whole.shape[axis + 1 :])), [new])
        return recorder.record(aten.slice_scatter.default, [parent, row, axis, index, index + 1, 1], [whole])[0]
    if view.op in _SCATTERS:
        return recorder.record(_SCATTERS[view.op], [parent, new, *view.arguments], [whole])[0]
    # Any other view says where its elements lie when it is applied to their numbers.
    count, shown = product_of(whole.shape), [product_of(shape_of(new))]
    numbers = g.Range(g.size(0), g.size(count), g.size(1), like=Type(INT64, (count,), whole.device))
    places = _take(recorder, view, g.reshape(numbers, whole.shape), [t._replace(dtype=INT64) for t in view.types])
    flat = g.reshape(parent, [count])
    scattered = g.ScatterElements(flat, g.reshape(places, shown), g.reshape(new, shown), like=flat)
    return recorder.derived(g.reshape(scattered, whole.shape), [parent, new])
