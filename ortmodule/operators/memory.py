"""Which values lie in the memory of which."""

import onnx_ir as ir

from ortmodule.graph.values import inputs_of
from ortmodule.operators.table import traits_of
from ortmodule.private import internals


def way_to_owner(value: ir.Value) -> list[ir.Value]:
    """`value`, what it is a view of, and so on up to the value that owns the memory."""
    way = [value]
    while (node := way[-1].producer()) is not None:
        if (first := traits_of(node).marker) is not None:
            way.append(inputs_of(node)[first + node.outputs.index(way[-1])])
        elif traits_of(node).view or _is_aten_view(node):
            way.append(inputs_of(node)[0])
        else:
            break
    return way


def owner_of(value: ir.Value) -> ir.Value:
    return way_to_owner(value)[-1]


def behind_views(value: ir.Value) -> ir.Value:
    """Like `owner_of`, but it stops at markers and ATen nodes."""
    while (node := value.producer()) and traits_of(node).view:
        value = inputs_of(node)[0]
    return value


def _is_aten_view(node: ir.Node) -> bool:
    if node.op_type != "ATen":
        return False
    name, overload = (node.attributes.get_string(key, "") for key in ("operator", "overload_name"))
    return bool(internals.find_operator(name, overload).is_view)
