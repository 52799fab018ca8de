"""Transposes, casts, biases and running sums go into matrix products; weight casts go into convolutions too."""

from collections.abc import Container

import onnx_ir as ir

from ortmodule.capture.export import PARAMETER_PREFIX
from ortmodule.folding.neighbours import added_to, only_user, replace, source_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import (
    FLOAT,
    HALVES,
    attributes_of,
    device_of,
    dtype_of,
    inputs_of,
    name_of,
    operator_of,
    rank_of,
    shape_of,
)

_CASTING_READERS = ("Transpose", "MatMul", "Product", "Conv", "ConvInputGrad", "ConvWeightGrad")
_MOST_READERS = 4  # a weight that is read more often, as in a recurrent layer, is better cast once


def fold_product(node: ir.Node, computed: Container[ir.Value]) -> ir.Node:
    (a, transpose_a), (b, transpose_b) = map(_untransposed, inputs_of(node))
    result, addend = node.outputs[0], None
    if result.meta.get("is_gradient"):
        result = _widened(result)
    found = added_to(result, computed)
    if found and shape_of(found[0])[-1:] == shape_of(result)[-1:]:
        addend, result = _uncast(found[0]), found[1]
    options = {"transA": int(transpose_a), "transB": int(transpose_b), "precision": int(dtype_of(node.outputs[0]))}
    return replace(node, "ortmodule::Product", [a, _uncast(b), addend], [result], **options)


def fold_convolution(node: ir.Node, _: Container[ir.Value]) -> ir.Node | None:
    operands, position = inputs_of(node), 1 if node.op_type == "Conv" else 2
    weight, result = _uncast(operands[position]), node.outputs[0]
    if node.op_type == "ConvWeightGrad":  # whose result has the type of the weight that it is given
        result = _widened(result)
        if result.dtype != weight.dtype:
            return None
    if weight is operands[position] or rank_of(weight) != 4:
        return None
    operands[position] = weight
    return replace(node, operator_of(node), operands, [result], **attributes_of(node))


def recast_weights_in_backward(graph: ir.Graph) -> None:
    """Where kernels cast a weight as they read it, have backward read the weight itself, so that no copy is saved."""
    nodes = list(graph)
    pause = next(index for index, node in enumerate(nodes) if node.op_type == "YieldOp")
    forward = set(nodes[:pause])
    copies: dict[ir.Value, ir.Value] = {}
    for node in nodes[pause + 1 :]:
        for index, value in enumerate(node.inputs):
            if value is not None and value not in copies and value.producer() in forward:
                weight = _uncast(value)
                if weight is not value and rank_of(weight) > 1 and name_of(weight).startswith(PARAMETER_PREFIX):
                    copies[value] = Builder(graph, before=node).cast(weight, dtype_of(value))
            if value in copies:
                node.replace_input_with(index, copies[value])


def _untransposed(x: ir.Value) -> tuple[ir.Value, bool]:
    node, rank = x.producer(), rank_of(x)
    swap = [*range(rank - 2), rank - 1, rank - 2]
    if node is not None and operator_of(node) == "Transpose" and list(attributes_of(node).get("perm", ())) == swap:
        return inputs_of(node)[0], True
    return x, False


def _uncast(x: ir.Value) -> ir.Value:
    """The float32 input that `x` is a 16-bit copy of, if the kernels had better read that; otherwise `x`."""
    source = source_of(x, "Cast")
    if source is None or (source.dtype, device_of(source)) != (FLOAT, "cpu") or x.dtype not in HALVES:
        return x
    readers = [
        *x.consumers(),
        *(n for t in x.consumers() if t.op_type == "Transpose" for n in t.outputs[0].consumers()),
    ]
    suits = rank_of(x) == 1 or all(reader.op_type in _CASTING_READERS for reader in readers)
    return source if source.is_graph_input() and suits and len(readers) <= _MOST_READERS else x


def _widened(result: ir.Value) -> ir.Value:
    """The float32 copy that is all a 16-bit result is needed for, or else the result."""
    cast = only_user(result, "Cast") if result.dtype in HALVES and device_of(result) == "cpu" else None
    return cast.outputs[0] if cast and cast.outputs[0].dtype == FLOAT else result
