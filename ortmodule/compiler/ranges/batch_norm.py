"""The residual and the ReLU after a batch normalization go into it, and into its gradient."""

from collections.abc import Container

import onnx_ir as ir

from graph_transformers.inference import constant_of
from ortmodule.graph.neighbours import added_to, only_user, replace
from ortmodule.graph.values import attributes_of, device_of, inputs_of, operator_of, shape_of, type_of


def fold_batch_norm(node: ir.Node, computed: Container[ir.Value]) -> ir.Node | None:
    (result, *statistics), attributes, residual = node.outputs, attributes_of(node), None
    if device_of(result) != "cpu" or (attributes.pop("momentum", 0.9) and attributes.get("training_mode")):
        return None
    found = added_to(result, computed)
    if found and shape_of(found[0]) == shape_of(result):
        residual, result = found
    relu = only_user(result, "Relu")
    results = [relu.outputs[0] if relu else result, *statistics]
    operands = [*node.inputs, residual]
    return replace(node, "ortmodule::FusedBatchNorm", operands, results, relu=int(bool(relu)), **attributes)


def fold_batch_norm_gradient(node: ir.Node, computed: Container[ir.Value]) -> ir.Node | None:
    """A residual branch that needs the gradient behind the ReLU gets it as a fourth result."""
    grad, *others = inputs_of(node)
    if device_of(grad) != "cpu":
        return None
    operands, results = [grad, *others], list(node.outputs)
    is_first_user = not any(value in computed for user in grad.consumers() for value in user.outputs)
    if is_first_user and (found := _relu_gradient(grad)):
        operands = [found[0], *others, found[1]]
        results += [] if only_user(grad, operator_of(node)) else [grad]
    return replace(node, "ortmodule::FusedBatchNormGrad", operands, results, **attributes_of(node))


def _relu_gradient(grad: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """`dy` and `y`, if `grad` is `Where(y <= 0, 0, dy)`."""
    where = grad.producer()
    if where is None or operator_of(where) != "Where":
        return None
    condition, zero, dy = inputs_of(where)
    comparison = condition.producer()
    if comparison is None or operator_of(comparison) != "LessOrEqual":
        return None
    y, bound = inputs_of(comparison)
    zeros = all((data := constant_of(value, 1)) is not None and not data.any() for value in (zero, bound))
    return (dy, y) if zeros and type_of(dy) == type_of(y) == type_of(grad) else None
