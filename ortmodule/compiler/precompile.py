"""Starts the compiler on the hand-written kernels that a graph will ask for, while Python is busy with its passes."""

from collections.abc import Iterator

import onnx_ir as ir

from ortmodule.graph.values import TORCH_DTYPES, device_of, dtype_of, inputs_of, is_training, shape_of
from ortmodule.settings import Settings
from ortmodule_kernels import toolchain
from ortmodule_kernels.convolution import winograd
from ortmodule_kernels.convolution.native import cpp_source
from ortmodule_kernels.matmul import native

_FILES = {"BatchNormalization": "batch_norm.cpp", "MaxPool": "max_pool.cpp", "Conv": "unfold.cpp"}


def start_compiling(graph: ir.Graph, _: Settings) -> None:
    """A guess, and only about time: a kernel that is missed here is compiled on first use."""
    trains = is_training(graph)
    on_cpu = (node for node in graph if node.op_type in (*_FILES, "MatMul") and device_of(node.outputs[0]) == "cpu")
    toolchain.start(dict.fromkeys(source for node in on_cpu for source in _sources(node, trains)))


def _sources(node: ir.Node, trains: bool) -> Iterator[str]:
    dtype = TORCH_DTYPES[dtype_of(node.outputs[0])]
    if dtype not in toolchain.CPP_TYPES:
        return
    if node.op_type == "MatMul":
        yield native.source(dtype)
    elif node.attributes.get_int("group", 1) > 1:
        yield cpp_source("depthwise.cpp", dtype)
    elif node.op_type == "Conv" and shape_of(inputs_of(node)[1])[2:] == (3, 3) and _has_unit_strides(node):
        yield from (winograd.source(dtype, side) for side in ((2, 4) if trains else (2,)))
    else:
        yield cpp_source(_FILES[node.op_type], dtype)


def _has_unit_strides(node: ir.Node) -> bool:
    return set(node.attributes.get_ints("strides", [1])) == {1}
