"""What the project knows about an ONNX value: its dtype in torch's terms, its shape and its device."""

from typing import NamedTuple

import onnx_ir as ir
import torch

Dim = int | ir.SymbolicDim

HOST = "host"  # the device of sizes, seeds and Python scalars: they are Python numbers when the program runs

BOOL, INT64, FLOAT, DOUBLE = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE
HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
FLOATS = (*HALVES, FLOAT, DOUBLE)

ONNX_DTYPES = {
    torch.bool: BOOL,
    torch.uint8: ir.DataType.UINT8,
    torch.uint16: ir.DataType.UINT16,
    torch.uint32: ir.DataType.UINT32,
    torch.uint64: ir.DataType.UINT64,
    torch.int8: ir.DataType.INT8,
    torch.int16: ir.DataType.INT16,
    torch.int32: ir.DataType.INT32,
    torch.int64: INT64,
    torch.float8_e4m3fn: ir.DataType.FLOAT8E4M3FN,
    torch.float8_e5m2: ir.DataType.FLOAT8E5M2,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
    torch.complex64: ir.DataType.COMPLEX64,
    torch.complex128: ir.DataType.COMPLEX128,
}
TORCH_DTYPES: dict[int, torch.dtype] = {onnx: native for native, onnx in ONNX_DTYPES.items()}


class Type(NamedTuple):
    dtype: ir.DataType
    shape: tuple[Dim, ...]
    device: str


def dtype_of(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None, f"{value.name} has no dtype"
    return value.dtype


def shape_of(value: ir.Value) -> tuple[Dim, ...]:
    assert value.shape is not None, f"{value.name} has no shape"
    return value.shape.dims


def rank_of(value: ir.Value) -> int:
    return len(shape_of(value))


def device_of(value: ir.Value) -> str:
    return value.meta.get("device") or "cpu"


def type_of(value: ir.Value) -> Type:
    return Type(dtype_of(value), shape_of(value), device_of(value))


def new_value(of: Type, name: str | None = None) -> ir.Value:
    value = ir.Value(name=name, type=ir.TensorType(of.dtype), shape=ir.Shape(of.shape))
    value.meta["device"] = of.device
    return value


def name_of(value: ir.Value) -> str:
    assert value.name
    return value.name


def can_have_gradient(value: ir.Value) -> bool:
    dtype = dtype_of(value)
    return (dtype.is_floating_point() or TORCH_DTYPES[dtype].is_complex) and device_of(value) != HOST


def operator_of(node: ir.Node | None) -> str:
    """`Mul` for a standard operator, `domain::Name` for any other, and nothing for no node."""
    if node is None:
        return ""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def attributes_of(node: ir.Node) -> dict:
    return {name: attribute.value for name, attribute in node.attributes.items()}
