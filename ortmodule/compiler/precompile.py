"""Starts the compiler on the hand-written kernels that will be asked for, while Python is busy with other things.

These are guesses, and only about time: a kernel that is missed here is compiled on first use.
"""

import functools
from collections.abc import Iterable
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from graph_transformers.facts import facts
from ortmodule.graph.values import TORCH_DTYPES, device_of, dtype_of, inputs_of, shape_of
from ortmodule.operators.aten import aten_name
from ortmodule.operators.resampling import method_of
from ortmodule.settings import Settings
from ortmodule_kernels import recurrent, toolchain
from ortmodule_kernels.attention import cpp as attention
from ortmodule_kernels.convolution import depthwise, winograd
from ortmodule_kernels.convolution.native import cpp_source
from ortmodule_kernels.generated.cpp import DRIVER
from ortmodule_kernels.grouped import cpp as grouped
from ortmodule_kernels.matmul import native

_FILES = {
    "BatchNormalization": "norms.cpp",
    "group_norm": "norms.cpp",
    "MaxPool": "max_pool.cpp",
    "Resample": "resample.cpp",
}


def start_for_module(module: nn.Module) -> None:
    """From its weights. Where there is a GPU, a module on the CPU is probably on its way there."""
    try:
        weights = [x for x in nn.Module.parameters(module) if not nn.parameter.is_lazy(x) and x.is_cpu and x.dim() > 1]
    except AttributeError:  # a copy, which gets its state later
        return
    if weights and not torch.cuda.is_available() and toolchain.compiler():
        dtype = _autocast(weights[0].dtype)
        kinds = {
            "MatMul" if x.dim() == 2 else "Winograd" if x.shape[1] > 3 and x.shape[2:] == (3, 3) else ""
            for x in weights
        }
        _start(sorted(kinds), dtype, torch.is_grad_enabled(), DRIVER)


def start_for_call(target: Any, arguments: Any) -> None:
    """From a call that Dynamo is tracing."""
    is_recurrent = any(target is getattr(torch, cell) for cell in recurrent.GATES) and arguments
    if is_recurrent and (x := arguments[0].node.meta["example_value"]).is_cpu:
        _start([target.__name__], _autocast(x.dtype), trains=False)
    is_attention = target is nn.functional.scaled_dot_product_attention and arguments
    if is_attention and (query := arguments[0].node.meta["example_value"]).is_cpu:
        _start(["Attention"], _autocast(query.dtype), trains=False)


def start_compiling(graph: ir.Graph, _: Settings) -> None:
    trains = facts(graph).mode == "training"
    for node in graph:
        kind, convolves = _kind_of(node), node.op_type in ("Conv", "ConvTranspose")
        if (kind or convolves) and device_of(node.outputs[0]) == "cpu":
            dtype = TORCH_DTYPES[dtype_of(node.outputs[0])]
            is_ours = convolves and dtype in toolchain.CPP_TYPES
            _start([kind or ""], dtype, trains, *(_convolution_sources(node, dtype, trains) if is_ours else ()))


def _autocast(dtype: torch.dtype) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else dtype


def _kind_of(node: ir.Node) -> str | None:
    name = aten_name(node) or node.op_type
    name = "Resample" if method_of(node) else name
    return name if name in (*_FILES, "MatMul", "Attention", "GroupedProduct") else None


def _convolution_sources(node: ir.Node, dtype: torch.dtype, trains: bool) -> list[str]:
    (_, channels, *taps), strides = shape_of(inputs_of(node)[1]), node.attributes.get_ints("strides", [1])
    if len(taps) > 2 or not isinstance(taps[-1], int):
        return []
    if channels == 1 and node.attributes.get_int("group", 1) > 1:
        return [depthwise.source(dtype, taps[-1], strides[-1])] if depthwise.fits(taps[-1], strides[-1]) else []
    general = [
        cpp_source(name, dtype) for name in ("interleave.cpp", "direct.cpp" if dtype == torch.float32 else "unfold.cpp")
    ]
    return general + (_sources("Winograd", dtype, trains) if taps == [3, 3] and set(strides) == {1} else [])


def _start(kinds: Iterable[str], dtype: torch.dtype, trains: bool, *first: str) -> None:
    if dtype in toolchain.CPP_TYPES:
        toolchain.start([*first, *(source for kind in kinds if kind for source in _sources(kind, dtype, trains))])


@functools.cache
def _sources(kind: str, dtype: torch.dtype, trains: bool) -> list[str]:
    if kind in recurrent.GATES:
        return [recurrent.source(kind, dtype)]
    if kind == "Winograd":
        return [winograd.source(dtype, side) for side in ((2, 4) if trains else (2,))]
    return [
        cpp_source(_FILES[kind], dtype)
        if kind in _FILES
        else {"MatMul": native, "Attention": attention, "GroupedProduct": grouped}[kind].source(dtype)
    ]
