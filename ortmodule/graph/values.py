"""What the project knows about an ONNX value: its dtype in torch's terms, its shape and its device."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch

from graph_transformers.facts import HOST, Effect, Role, facts
from graph_transformers.inference import constant_of
from graph_transformers.passes import operator_of

Dim = int | ir.SymbolicDim

YIELD = "com.microsoft::YieldOp"  # where a training graph pauses between forward and backward

BOOL, INT64, FLOAT, DOUBLE = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE
HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
FLOATS = (*HALVES, FLOAT, DOUBLE)
GPU_TYPES = {"cuda"}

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
    return facts(value).device or "cpu"


def is_gpu(device: str) -> bool:
    """There a launch costs more than a small kernel, and the host must not wait for a value."""
    return device.partition(":")[0] in GPU_TYPES


def type_of(value: ir.Value) -> Type:
    return Type(dtype_of(value), shape_of(value), device_of(value))


def new_value(of: Type, name: str | None = None) -> ir.Value:
    value = ir.Value(name=name, type=ir.TensorType(of.dtype), shape=ir.Shape(of.shape))
    facts(value).device = of.device
    return value


def name_of(value: ir.Value) -> str:
    assert value.name
    return value.name


def can_have_gradient(value: ir.Value) -> bool:
    dtype = dtype_of(value)
    return (dtype.is_floating_point() or TORCH_DTYPES[dtype].is_complex) and device_of(value) != HOST


def is_state(value: ir.Value) -> bool:
    return facts(value).role in (Role.PARAMETER, Role.BUFFER)


def is_collective(node: ir.Node) -> bool:
    return facts(node).effect is Effect.COLLECTIVE


def is_private(value: ir.Value) -> bool:
    """Whether one node alone needs it."""
    return len(value.uses()) == 1 and not value.is_graph_output()


def is_zero(value: ir.Value) -> bool:
    while (node := value.producer()) and operator_of(node) in ("Expand", "Slice", "ortmodule::StopGradient"):
        value = inputs_of(node)[0]
    return (known := constant_of(value, 1)) is not None and not known.any()


def is_training(graph: ir.Graph) -> bool:
    return any(facts(value).requires_grad for value in graph.inputs)


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    return {name_of(value): value for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]}


def split_at_yield(graph: ir.Graph) -> tuple[list[ir.Node], ir.Node, list[ir.Node]]:
    """A training graph's forward, its YieldOp and its backward."""
    nodes = list(graph)
    pause = next(index for index, node in enumerate(nodes) if operator_of(node) == YIELD)
    return nodes[:pause], nodes[pause], nodes[pause + 1 :]


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def source_of(value: ir.Value, operator: str) -> ir.Value | None:
    """The first input of the node that makes `value`, if that is an `operator`."""
    node = value.producer()
    return node.inputs[0] if node is not None and operator_of(node) == operator else None


def attributes_of(node: ir.Node) -> dict:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def set_inputs(node: ir.Node, values: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(values))
    for index, value in enumerate(values):
        node.replace_input_with(index, value)
