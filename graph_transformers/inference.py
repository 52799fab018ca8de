"""What is known about a value before the graph runs: its type, its shape and, for a constant, its contents."""

from __future__ import annotations

import functools
from collections.abc import Hashable

import numpy as np
import onnx
import onnx_ir as ir

OPSET = 23
SMALL = 64  # constants of up to this many elements may be shapes, axes or scalars, so their contents matter

_LITERAL_DTYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_BODIES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
_MEMO_SIZE = 20_000
_memo: dict[Hashable, list[tuple[ir.DataType | None, ir.Shape | None]]] = {}


class InferenceError(ValueError):
    """A node does not fit its operator's schema."""


def constant_of(value: ir.Value | None, max_size: int | None = None) -> np.ndarray | None:
    """The contents of an initializer or a Constant node. None for anything else, or above `max_size` elements."""
    if value is None or value.is_graph_input():  # an input's initializer is only a default
        return None
    tensor = value.const_value
    if tensor is None:
        node = value.producer()
        if node is None or node.op_type != "Constant" or node.domain or len(node.attributes) != 1:
            return None
        (attribute,) = node.attributes.values()
        if attribute.is_ref():
            return None
        if attribute.name in _LITERAL_DTYPES:
            tensor = ir.tensor(np.array(attribute.value, _LITERAL_DTYPES[attribute.name]))
        elif attribute.name == "value":
            tensor = attribute.as_tensor()
        else:
            return None
    return tensor.numpy() if max_size is None or tensor.size <= max_size else None


@functools.cache
def schema_of(op_type: str, opset: int = OPSET) -> onnx.defs.OpSchema | None:
    """The schema of a standard operator, or None if `opset` has no such operator."""
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


def standard_operators() -> set[str]:
    return {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}


def infer_types(node: ir.Node, opset: int = OPSET) -> None:
    """Fill in the missing dtypes and shapes of a standard node's outputs. Sizes that ONNX cannot derive are None."""
    schema = None if node.domain else schema_of(node.op_type, opset)
    if schema is None or all(v.dtype is not None and v.shape is not None for v in node.outputs):
        return
    if any(v is not None and not isinstance(v.type, ir.TensorType) for v in node.inputs) or subgraphs_of(node):
        return
    key = (schema.name, opset, len(node.outputs), attributes_key(node), *map(_input_key, node.inputs))
    if key not in _memo:
        if len(_memo) >= _MEMO_SIZE:
            _memo.clear()
        _memo[key] = _ask_onnx(schema, node, opset)
    for value, (dtype, shape) in zip(node.outputs, _memo[key]):
        if value.type is None and dtype is not None:
            value.dtype = dtype
        if value.shape is None and shape is not None:
            value.shape = shape.copy()


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """The bodies of an If, Loop or Scan."""
    graphs: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type in _BODIES and not attribute.is_ref():
            graphs += [attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value
    return graphs


def attributes_key(node: ir.Node) -> Hashable:
    """Equal for two nodes exactly when their attributes are; -0.0 and 0.0 differ, and NaN equals NaN."""
    return tuple((name, a.ref_attr_name, _attribute_key(a)) for name, a in sorted(node.attributes.data.items()))


def array_key(array: np.ndarray) -> Hashable:
    return array.dtype, array.shape, tuple(array.flat) if array.dtype.hasobject else array.tobytes()


def _attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.type in (ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.STRING):
        return attribute.value
    if attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS) or attribute.is_ref():
        return repr(attribute.value)
    if attribute.type == ir.AttributeType.TENSOR:
        return array_key(attribute.value.numpy())
    return ir.serde.serialize_attribute(attribute).SerializeToString()


def _input_key(value: ir.Value | None) -> Hashable:
    if value is None:
        return None
    data = constant_of(value, SMALL)
    return value.dtype, None if value.shape is None else value.shape.dims, None if data is None else array_key(data)


def _ask_onnx(
    schema: onnx.defs.OpSchema, node: ir.Node, opset: int
) -> list[tuple[ir.DataType | None, ir.Shape | None]]:
    inputs = ["" if value is None else f"in{i}" for i, value in enumerate(node.inputs)]
    proto = onnx.helper.make_node(node.op_type, inputs, [f"out{i}" for i in range(len(node.outputs))])
    proto.attribute.extend(ir.serde.serialize_attribute(a) for a in node.attributes.values())
    types, contents = {}, {}
    for name, value in zip(inputs, node.inputs):
        if value is not None and value.dtype is not None:
            dims = None if value.shape is None else [d if isinstance(d, int) else d.value for d in value.shape]
            types[name] = onnx.helper.make_tensor_type_proto(value.dtype, dims)
            if (data := constant_of(value, SMALL)) is not None:
                contents[name] = ir.serde.serialize_tensor(ir.tensor(data, name=name))
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, proto, types, contents, opset_imports=[onnx.helper.make_opsetid("", opset)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        operands = ", ".join("None" if v is None else f"{v.dtype}{v.shape}" for v in node.inputs)
        raise InferenceError(f"{node.op_type}({operands}): {error}") from None
    return [
        (ir.DataType(t.tensor_type.elem_type), ir.serde.deserialize_type_proto_for_shape(t))
        if (t := found.get(name)) is not None and t.tensor_type.elem_type
        else (None, None)
        for name in proto.output
    ]
