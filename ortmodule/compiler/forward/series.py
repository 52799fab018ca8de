"""The values that one line of an unrolled loop has made, and the one node that makes them all at once."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graph_transformers.inference import constant_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import attributes_of, inputs_of, operator_of, rank_of, shape_of, type_of
from ortmodule.operators.table import traits_of

_WITH_AXES = {"Slice": 3, "ReduceSum": 1, "ReduceMean": 1, "ReduceMax": 1}  # the input that lists them
_FROM_THE_END = ("Softmax", "LogSoftmax")


@dataclass(eq=False)
class Series:
    whole: ir.Value  # the steps, along a new first axis
    steps: list[ir.Value]

    def stretch(self, g: Builder, first: int, count: int) -> ir.Value:
        if count == len(self.steps):
            return self.whole
        return g.Slice(self.whole, [first], [first + count], [0], [1], shape=(count, *shape_of(self.whole)[1:]))

    def take_out(self, g: Builder, indices: list[int]) -> list[ir.Value]:
        """Many steps come from one `Split`, whose gradient is one tensor. Each slice's would be as large."""
        step, count = type_of(self.steps[0]), len(self.steps)
        if len(indices) > 2:
            parts = g.node("Split", [self.whole, [1] * count], [step._replace(shape=(1, *step.shape))] * count, axis=0)
            return [g.reshape(parts.outputs[index], step.shape) for index in indices]
        return [g.reshape(self.stretch(g, index, 1), step.shape) for index in indices]

    def joined(self, g: Builder, first: int, count: int, axis: int) -> ir.Value:
        """Some steps, one after the other along their own `axis`."""
        shape, (own, *others) = shape_of(self.steps[0]), range(rank_of(self.whole))
        beside = g.transpose(self.stretch(g, first, count), [*others[:axis], own, *others[axis:]])
        return g.reshape(beside, (*shape[:axis], shape[axis] * count, *shape[axis + 1 :]))


def from_slices(g: Builder, x: ir.Value, axis: int, first: int, steps: list[ir.Value]) -> Series:
    """`steps` are neighbouring slices of `x`, each one element thick."""
    shape = (*shape_of(x)[:axis], len(steps), *shape_of(x)[axis + 1 :])
    x = x if shape == shape_of(x) else g.Slice(x, [first], [first + len(steps)], [axis], [1], shape=shape)
    in_front = g.transpose(x, [axis, *(other for other in range(len(shape)) if other != axis)])
    return Series(g.reshape(in_front, (len(steps), *shape_of(steps[0]))), steps)


def with_rank(g: Builder, whole: ir.Value, rank: int) -> ir.Value:
    """So that its steps broadcast against tensors of that rank."""
    count, *shape = shape_of(whole)
    return g.reshape(whole, (count, *[1] * (rank - len(shape)), *shape))


def can_stack(node: ir.Node, varies: list[bool]) -> bool:
    """`varies` says of each input whether the next step has another."""
    operator = operator_of(node)
    if operator == "MatMul":  # a weight in any other place would get a gradient for each step
        return all(varies) or (varies[0] and rank_of(inputs_of(node)[1]) == 2)
    if operator == "Gather":
        return not varies[0] and node.attributes.get_int("axis", 0) == 0
    if operator == "ortmodule::Assign" or traits_of(node).elementwise:
        return operator != "Dropout"
    if operator in _WITH_AXES:
        is_known = constant_of([*node.inputs, None, None, None][_WITH_AXES[operator]]) is not None
    else:
        is_known = operator in ("Reshape", "Expand", "Transpose", "Split", *_FROM_THE_END)
    return is_known and not any(varies[1:])


def stack(g: Builder, node: ir.Node, wholes: dict[int, ir.Value], count: int) -> list[ir.Value]:
    """What `node` gives in each of `count` steps. `wholes` has the inputs that vary, by position."""
    operator, attributes, rank = operator_of(node), attributes_of(node), rank_of(node.outputs[0])
    types = [type_of(y)._replace(shape=(count, *shape_of(y))) for y in node.outputs]
    operands: list[Any] = [wholes.get(position, x) for position, x in enumerate(node.inputs)]
    own_rank = rank_of(inputs_of(node)[0])
    if operator == "Reshape":
        return [g.reshape(operands[0], types[0].shape)]
    if operator == "Expand":
        return [g.expand(with_rank(g, operands[0], rank), types[0].shape)]
    if operator == "Transpose":
        return [g.transpose(operands[0], [0, *(axis + 1 for axis in attributes.get("perm", range(rank)[::-1]))])]
    if operator in _WITH_AXES:
        axes: Any = constant_of(operands[_WITH_AXES[operator]])
        operands[_WITH_AXES[operator]] = [int(axis) % own_rank + 1 for axis in axes]
    elif operator == "Split":
        attributes["axis"] = attributes.get("axis", 0) % rank + 1
    elif operator in _FROM_THE_END:
        attributes["axis"] = attributes.get("axis", -1) % rank - rank
    elif operator != "Gather":
        operands = [with_rank(g, x, rank) if position in wholes else x for position, x in enumerate(operands)]
    return list(g.node(operator, operands, types, **attributes).outputs)
