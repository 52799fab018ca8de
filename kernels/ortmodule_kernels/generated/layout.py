"""Maps tensors of any sizes and strides onto rows that are contiguous, with as few axes between them as possible."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .group import Group

Shape = tuple[int, ...]


class Result(NamedTuple):
    shape: Shape
    strides: Shape


class Layout(NamedTuple):
    """Operands are the input tensors, then the results that are not summed. Strides count elements."""

    leading: Shape  # at least one axis; rows are numbered through them in order
    columns: int
    strides: list[Shape]  # of each operand, along the leading axes
    wide: tuple[bool, ...]  # whether each input changes along a row
    copies: dict[int, Shape]  # inputs whose rows are not contiguous, and the strides to copy them to
    results: list[Result]
    samples: int = 1  # equal runs of rows, if a sum is taken over each

    @property
    def rows(self) -> int:
        return math.prod(self.leading)


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> Shape:
    """As `torch.broadcast_shapes`, which is several times slower."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                if result[axis] not in (1, size):
                    raise ValueError(f"the shapes {', '.join(str(tuple(s)) for s in shapes)} do not broadcast")
                result[axis] = size
    return tuple(result)


def plan_layout(group: Group, shapes: Sequence[Shape], input_strides: Sequence[Shape]) -> Layout:
    whole = broadcast_shape(shapes)
    sizes = whole or (1,)
    pointwise = group.is_pointwise
    declared = tuple(group.steps[index].op == "wide_input" for index in group.tensors)
    strides = [_broadcast_strides(shape, own, len(sizes)) for shape, own in zip(shapes, input_strides)]
    if any(own[-1] and not wide for own, wide in zip(strides, declared)):
        raise ValueError("an input that was declared narrow changes along its rows")
    order = _axis_order(group, sizes, strides)
    column_axis = order[-1]

    copies = {}
    for position, shape in enumerate(shapes):
        if strides[position][column_axis] > 1:
            dense = _dense_strides((1,) * (len(sizes) - len(shape)) + tuple(shape), order)
            copies[position] = dense[len(sizes) - len(shape) :]
            strides[position] = _broadcast_strides(shape, copies[position], len(sizes))
    wide = declared if sizes[column_axis] == 1 else tuple(own[column_axis] != 0 for own in strides)

    results = []
    for output in group.outputs:
        if output.by_channel:
            shape = tuple(1 if axis in output.pixel_axes(len(sizes)) else size for axis, size in enumerate(sizes))
            results.append(Result(shape, _dense_strides(shape, range(len(shape)))))
        elif output.summed:
            results.append(Result(whole[-1:], (1,)) if output.wide and whole else Result((), ()))
        else:
            shape = (*sizes[:-1], sizes[-1] * len(output.parts) if output.wide else 1)
            strides.append(_dense_strides(shape, order))
            results.append(Result(shape, strides[-1]) if whole else Result((), ()))

    axes = _merge_axes([axis for axis in order if sizes[axis] > 1 or axis == column_axis], sizes, strides, pointwise)
    *leading, (columns, _) = axes
    # Triton loads vectors only if every row is aligned, as far as the strides tell. So a lone row has stride 0.
    leading_strides = [tuple(own[axis] for _, axis in leading) or (0,) for own in strides]
    samples = sizes[0] if any(output.by_sample for output in group.outputs) else 1
    return Layout(tuple(size for size, _ in leading) or (1,), columns, leading_strides, wide, copies, results, samples)


def _broadcast_strides(shape: Shape, strides: Shape, rank: int) -> Shape:
    return (0,) * (rank - len(shape)) + tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides))


def _dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _axis_order(group: Group, sizes: Shape, strides: Sequence[Shape]) -> list[int]:
    """Outermost axis first. As in eager, results are laid out like the first input that is not broadcast."""
    order = list(range(len(sizes)))
    if group.sums_pixels:
        return [0, *order[2:], 1]
    long_axes = [axis for axis in order if sizes[axis] > 1]
    model = next((own for own in strides if all(own[axis] for axis in long_axes)), None)
    pointwise = group.is_pointwise
    if model and not group.is_random:  # the mask is drawn in index order
        movable = [axis for axis in long_axes if pointwise or axis != order[-1]]
        for place, axis in zip(movable, sorted(movable, key=lambda axis: -model[axis])):
            order[place] = axis
    if pointwise and long_axes and sizes[-1] == 1:
        order.sort(key=lambda axis: sizes[axis] > 1)
    return order


def _merge_axes(axes: list[int], sizes: Shape, strides: Sequence[Shape], into_row: bool) -> list[tuple[int, int]]:
    """Joins neighbours that every operand steps through evenly. Gives each run's size and innermost axis."""
    runs = [(sizes[axes[-1]], axes[-1])]
    for axis in reversed(axes[:-1]):
        size, inner = runs[0]
        if (into_row or len(runs) > 1) and all(own[axis] == own[inner] * size for own in strides):
            runs[0] = (size * sizes[axis], inner)
        else:
            runs.insert(0, (sizes[axis], axis))
    return runs
