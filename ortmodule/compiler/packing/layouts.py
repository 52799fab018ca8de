"""Where a batch's rows lie in a tensor, and how that carries through the nodes that treat each row by itself."""

import ast
import enum
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir
import sympy

from graph_transformers.inference import constant_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.sizes import product_of
from ortmodule.graph.values import Dim, inputs_of, operator_of, rank_of, shape_of
from ortmodule.operators.random import KEEP_MASK
from ortmodule.operators.table import traits_of

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
PASSING = ("Identity", "Cast", "ortmodule::Copy", "ortmodule::StopGradient")


class Grid(NamedTuple):
    """A row for each position of each sequence. Tensors whose grids have the same sizes are packed alike."""

    batch: Dim
    length: Dim


class Mark(enum.Enum):
    BATCH = 0
    POSITION = 1


Factors = tuple[Dim | Mark, ...]


@dataclass(frozen=True)
class Layout:
    """Each axis as the factors of its size, slowest first: [B * 12, S, 64] is (BATCH, 12), (POSITION,), (64,).

    A batch of one has no mark. The other factors of an axis with a mark are plain numbers.
    """

    grid: Grid
    axes: tuple[Factors, ...]

    @classmethod
    def of_heads(cls, x: ir.Value) -> "Layout":
        batch, heads, length, size = shape_of(x)
        return cls(Grid(batch, length), ((1 if batch == 1 else Mark.BATCH,), (heads,), (Mark.POSITION,), (size,)))

    @functools.cached_property
    def row_axes(self) -> frozenset[int]:
        return frozenset(axis for axis, factors in enumerate(self.axes) if any(isinstance(x, Mark) for x in factors))

    @property
    def factors(self) -> Factors:
        return tuple(itertools.chain(*self.axes))

    @property
    def has_bare_rows(self) -> bool:
        """Whether the axes of its rows have no other factor, such as heads."""
        return all(isinstance(factor, Mark) for axis in self.row_axes for factor in self.axes[axis])

    def shape(self, grid: Grid) -> tuple[Dim, ...]:
        """With the rows of `grid` in place of its own."""
        return tuple(product_of(sized(factors, grid)) for factors in self.axes)

    def on(self, shape: Sequence[Dim]) -> "Layout":
        """The same rows in a tensor that differs along other axes. Axes are matched from the last."""
        shift = len(self.axes) - len(shape)
        axes = (self.axes[axis] if axis in self.row_axes else (dim,) for axis, dim in enumerate(shape, shift))
        return Layout(self.grid, tuple(axes))

    def permuted(self, perm: Iterable[int]) -> "Layout":
        return Layout(self.grid, tuple(self.axes[axis] for axis in perm))

    def reshaped(self, shape: Sequence[Dim]) -> "Layout | None":
        """None if the new axes cut through the batch or the positions."""
        strides, stride = {}, 1
        for factor, size in zip(reversed(self.factors), reversed(sized(self.factors, self.grid))):
            if isinstance(factor, Mark):
                strides[factor] = stride
            stride *= _number(size)
        if not stride or stride != math.prod(map(_number, shape)):
            return None
        axes, stride = list[Factors](), 1
        for dim in reversed(shape):
            end, factors = stride * _number(dim), list[Dim | Mark]()
            for mark in [mark for mark, start in strides.items() if start < end]:
                start = strides.pop(mark)
                factors += [_ratio(start, stride), mark]
                stride = start * _number(self.grid[mark.value])
            if factors and 0 in (factors := [*factors, _ratio(end, stride)]):
                return None
            axes.append(tuple(factor for factor in reversed(factors) if factor != 1) or (dim,))
            stride = end
        return Layout(self.grid, tuple(reversed(axes)))


def sized(factors: Factors, grid: Grid) -> list[Dim]:
    return [grid[factor.value] if isinstance(factor, Mark) else factor for factor in factors]


def along_rows(g: Builder, each: ir.Value, x: ir.Value, layout: Layout) -> ir.Value:
    """One number for each row of the grid, in the shape of `x` but for a size of 1 along its other axes."""
    if [factor for factor in layout.factors if isinstance(factor, Mark)] == [Mark.POSITION, Mark.BATCH]:
        each = g.transpose(g.reshape(each, layout.grid), [1, 0])
    return g.reshape(each, [dim if axis in layout.row_axes else 1 for axis, dim in enumerate(shape_of(x))])


class Operand(NamedTuple):
    layout: Layout
    is_broadcast: bool = False  # over the sequences or over the positions, so its own shape is smaller


def result_layout(node: ir.Node, index: int, layout: Layout) -> Layout | None:
    """Of the first result, from that of an operand. None unless each row of it comes from that row alone."""
    if not node.outputs:
        return None
    kind, shape = operator_of(node), shape_of(node.outputs[0])
    if kind in RESHAPES:
        return None if index else layout.reshaped(shape)
    if kind == "Transpose":
        return layout.permuted(node.attributes["perm"].as_ints())
    if (aligned := _alignment(node)) is None or index not in aligned.operands:
        return None
    return None if (result := layout.on(shape)).row_axes & aligned.mixed else result


def operands_of(node: ir.Node, layout: Layout) -> dict[int, Operand] | None:
    """Those that differ from row to row, given the first result's layout. None if the node mixes those rows."""
    kind = operator_of(node)
    if kind in RESHAPES:
        source = layout.reshaped(shape_of(inputs_of(node)[0]))
        return {0: Operand(source)} if source else None
    if kind == "Transpose":
        perm = node.attributes["perm"].as_ints()
        return {0: Operand(layout.permuted(map(perm.index, range(len(perm)))))}
    if (aligned := _alignment(node)) is None or layout.row_axes & aligned.mixed:
        return None
    found = {}
    for index in aligned.operands:
        if (x := node.inputs[index]) is not None:
            shape = (1,) * (len(layout.axes) - rank_of(x)) + shape_of(x)
            varies = [shape[axis] != 1 for axis in layout.row_axes]
            if any(varies):
                found[index] = Operand(layout.on(shape_of(x) if all(varies) else shape), not all(varies))
    return found


class _Alignment(NamedTuple):
    operands: Sequence[int]  # whose axes are the result's, as in broadcasting
    mixed: set[int]  # the result's axes that the node works along


def _alignment(node: ir.Node) -> _Alignment | None:
    kind, rank, everything = operator_of(node), rank_of(node.outputs[0]), range(len(node.inputs))
    if traits_of(node).elementwise or kind in PASSING:
        return _Alignment(everything, set())
    if kind in ("Expand", KEEP_MASK):
        return _Alignment([0], set())
    if not rank:
        return None
    if kind == "MatMul":
        return _Alignment([0], {rank - 1}) if rank_of(inputs_of(node)[1]) == 2 else None
    if kind == "LayerNormalization":
        return _Alignment(everything, set(range(node.attributes.get_int("axis", -1) % rank, rank)))
    if kind in ("Softmax", "LogSoftmax", "Concat", "Split"):
        axis = node.attributes.get_int("axis", 0 if kind == "Split" else -1)
        return _Alignment(everything if kind == "Concat" else [0], {axis % rank})
    if kind == "Slice" or (kind.startswith("Reduce") and node.attributes.get_int("keepdims") != 0):
        axes = axes_of(node)
        return _Alignment([0], axes) if axes else None
    return None


def axes_of(node: ir.Node) -> set[int]:
    """That a slice or a reduction names; none if they are not constant."""
    axes = constant_of([*node.inputs, None, None, None][3 if node.op_type == "Slice" else 1])
    return set() if axes is None else {int(axis) % rank_of(inputs_of(node)[0]) for axis in axes}


# Sizes are compared as numbers, with a prime of its own for each symbol. These are larger than any real size.
_LEAST_PRIME = 1 << 61
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_spacing = itertools.count(1)


def same_size(a: Iterable[Dim], b: Iterable[Dim]) -> bool:
    return math.prod(map(_number, a)) == math.prod(map(_number, b))


def _number(dim: Dim) -> int:
    return dim if isinstance(dim, int) else _value_of(str(dim))


@functools.cache
def _value_of(text: str) -> int:
    match ast.parse(text, mode="eval").body:
        case ast.Constant(int(number)):
            return number
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return int(_ARITHMETIC[type(op)](_value_of(ast.unparse(left)), _value_of(ast.unparse(right))))
    return int(sympy.nextprime(_LEAST_PRIME * next(_spacing) ** 2))


def _ratio(a: int, b: int) -> int:
    """0 unless it is a plain number."""
    return a // b if a % b == 0 and a // b < _LEAST_PRIME // 2 else 0
