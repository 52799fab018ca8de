"""Which values lie in the memory of which."""

import onnx_ir as ir

from ortmodule.capture import internals
from ortmodule.graph.values import inputs_of, operator_of

# Operators that only steer gradients, and the first of the inputs that they pass on.
MARKERS = {
    "ortmodule::StopGradient": 0,
    "ortmodule::After": 0,
    "ortmodule::CustomGradient": 0,
    "ortmodule::Assign": 1,
    "ortmodule::Overwrite": 1,
}
_VIEWS = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Expand")


def way_to_owner(value: ir.Value) -> list[ir.Value]:
    """`value`, what it is a view of, and so on up to the value that owns the memory."""
    way = [value]
    while (node := way[-1].producer()) is not None:
        if operator_of(node) in MARKERS:
            way.append(inputs_of(node)[MARKERS[operator_of(node)] + node.outputs.index(way[-1])])
        elif operator_of(node) in _VIEWS or _is_aten_view(node):
            way.append(inputs_of(node)[0])
        else:
            break
    return way


def owner_of(value: ir.Value) -> ir.Value:
    return way_to_owner(value)[-1]


def _is_aten_view(node: ir.Node) -> bool:
    if node.op_type != "ATen":
        return False
    name, overload = (node.attributes.get_string(key, "") for key in ("operator", "overload_name"))
    return bool(internals.find_operator(name, overload).is_view)
