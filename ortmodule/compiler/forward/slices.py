"""Moves a slice of a few rows, such as a class token's, up past the nodes that treat each row by itself.

Attention is one of them for its queries.
"""

from collections.abc import Iterator

import onnx_ir as ir

from graph_transformers.inference import constant_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import Dim, inputs_of, operator_of, rank_of, shape_of, type_of
from ortmodule.operators.attention import ATTENTION
from ortmodule.operators.table import traits_of
from ortmodule.settings import Settings


def hoist_slices(graph: ir.Graph, settings: Settings) -> Iterator[str]:
    """The graph's dropouts must have no masks yet."""
    nodes = list(graph) if settings.enable_compute_optimizer and settings.enable_embedding_sparse_optimizer else []
    for position, node in enumerate(nodes):
        if (axis := _axis_of_few_rows(node)) is not None:
            cone = _cone(node, nodes[:position], axis)
            if any(member.op_type == "MatMul" for member in cone):
                _narrow(graph, node, cone, axis)
                yield "hoisted_slice"


def _axis_of_few_rows(node: ir.Node) -> int | None:
    """Counted from the end, as broadcasting counts."""
    axes = constant_of(node.inputs[3]) if operator_of(node) == "Slice" and len(node.inputs) == 5 else None
    if axes is None or len(axes) != 1 or any(constant_of(bound) is None for bound in node.inputs[1:]):
        return None
    whole, part = shape_of(inputs_of(node)[0]), shape_of(node.outputs[0])
    axis = int(axes[0]) % len(whole) - len(whole)
    before, after = whole[axis], part[axis]
    is_few = isinstance(after, int) and after > 0 and (not isinstance(before, int) or 2 * after <= before)
    return axis if is_few and axis < -1 else None


def _cone(end: ir.Node, earlier: list[ir.Node], axis: int) -> dict[ir.Node, int]:
    """The nodes of which nothing but the sliced rows is read, last one first, each with the axis of those rows."""
    cone = {}
    narrowed = {(end, 0): axis}  # the uses that read only those rows
    for node in reversed(earlier):
        if not node.outputs:
            continue
        result, *others = node.outputs
        axes = {narrowed.get(use, 0) for use in result.uses()}
        if len(axes) != 1 or 0 in axes or result.is_graph_output():
            continue
        operands = _operands_with_rows(node, *axes)
        if operands is not None and not any(value.uses() or value.is_graph_output() for value in others):
            (cone[node],) = axes
            narrowed.update(((node, index), own) for index, own in operands.items())
    return cone


def _operands_with_rows(node: ir.Node, axis: int) -> dict[int, int] | None:
    """The axis of the rows in each operand that has them. None if a row of the result reads other rows too."""
    operator, shape = operator_of(node), shape_of(node.outputs[0])
    if operator == "Transpose" and (perm := node.attributes.get_ints("perm")):
        return {0: perm[axis] - len(perm)}
    if operator == "Reshape" and node.attributes.get_int("allowzero"):
        source, leading = shape_of(inputs_of(node)[0]), len(shape) + axis + 1
        return {0: leading - 1 - len(source)} if source[:leading] == shape[:leading] else None
    if operator == ATTENTION:  # a band is placed by the number of its query
        if axis != -2 or node.attributes.get_int("causal") or node.attributes.get_int("window"):
            return None
        indices = [0, 3, 4]
    elif traits_of(node).elementwise or (axis < -1 and _works_along_rows(node)):
        indices = [0] if operator == "MatMul" else [*range(len(node.inputs))]
    else:
        return None
    operands = ((index, node.inputs[index]) for index in indices)
    return {index: axis for index, x in operands if x is not None and rank_of(x) >= -axis and shape_of(x)[axis] != 1}


def _works_along_rows(node: ir.Node) -> bool:
    operator, last = operator_of(node), (-1, rank_of(node.outputs[0]) - 1)
    if operator == "MatMul":
        return rank_of(inputs_of(node)[1]) == 2
    if operator == "LayerNormalization":
        return node.attributes.get_int("axis", -1) in last
    if operator in ("ReduceMean", "ReduceSum") and (axes := constant_of([*node.inputs, None][1])) is not None:
        return bool(node.attributes.get_int("keepdims", 1)) and len(axes) == 1 and axes[0] in last
    return False


def _narrow(graph: ir.Graph, end: ir.Node, cone: dict[ir.Node, int], axis: int) -> None:
    source, starts, ends, _, steps = inputs_of(end)
    few = shape_of(end.outputs[0])[axis]

    def narrowed(value: ir.Value, axis: int) -> tuple[Dim, ...]:
        return (*shape_of(value)[:axis], few, *shape_of(value)[axis:][1:])

    for node, result_axis in cone.items():  # readers first, so that each operand still has its whole shape
        g = Builder.beside(node)
        for index, own in (_operands_with_rows(node, result_axis) or {}).items():
            if (x := node.inputs[index]) is not None and x.producer() not in cone:
                like = type_of(x)._replace(shape=narrowed(x, own))
                node.replace_input_with(index, g.Slice(x, starts, ends, [rank_of(x) + own], steps, like=like))
        for value in node.outputs:
            value.shape = ir.Shape(narrowed(value, result_axis))
        if node.op_type == "Reshape":
            node.replace_input_with(1, g.sizes(shape_of(node.outputs[0])))
    end.outputs[0].replace_all_uses_with(source)
    graph.remove(end, safe=True)
