"""Starts the compiler on the hand-written kernels that will be asked for, while Python is busy with other things.

These are guesses, and only about time: a kernel that is missed here is compiled on first use.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn

from graph_transformers.facts import facts
from ortmodule.compiler.ranges.zero_rows import LEAST_WEIGHT
from ortmodule.graph.sizes import estimated_size
from ortmodule.graph.values import TORCH_DTYPES, device_of, dtype_of, inputs_of, shape_of
from ortmodule.operators.aten import aten_name
from ortmodule.operators.resampling import method_of
from ortmodule.settings import Settings
from ortmodule_kernels import recurrent, rows, toolchain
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
_CALLS = {
    **{cell: cell for cell in recurrent.GATES},
    "scaled_dot_product_attention": "Attention",
    "conv1d": "Conv",
    "conv2d": "Conv",
    "batch_norm": "BatchNormalization",
    "group_norm": "group_norm",
    "max_pool2d": "MaxPool",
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


def start_for_call(target: Any, arguments: Sequence[Any]) -> None:
    """From a call that Dynamo is tracing."""
    name = str(getattr(target, "__name__", ""))
    if name not in _CALLS or not arguments:
        return
    x, *others = (each.node.meta.get("example_value") if isinstance(each, fx.Proxy) else each for each in arguments)
    if isinstance(x, Tensor) and x.is_cpu:
        dtype, trains = _autocast(x.dtype), torch.is_grad_enabled()
        match _CALLS[name], others:
            case "Conv", [Tensor() as weight, _, tuple(strides), _, _, int(groups)]:
                _start([], dtype, trains, *_convolution_sources(weight.shape, strides, groups, dtype, trains))
            case kind, _ if kind != "Conv":
                _start([kind], dtype, trains)


def start_compiling(graph: ir.Graph, _: Settings) -> None:
    trains = facts(graph).mode == "training"
    for node in graph:
        kind, convolves = _kind_of(node), node.op_type in ("Conv", "ConvTranspose")
        if (kind or convolves) and device_of(node.outputs[0]) == "cpu":
            dtype = TORCH_DTYPES[dtype_of(node.outputs[0])]
            _start([kind or ""], dtype, trains)
            if convolves:
                options = node.attributes.get_ints("strides", [1]), node.attributes.get_int("group", 1)
                _start([], dtype, trains, *_convolution_sources(shape_of(inputs_of(node)[1]), *options, dtype, trains))
            elif trains and kind == "MatMul" and estimated_size(shape_of(inputs_of(node)[1])) >= LEAST_WEIGHT:
                rows.prepare()


def _autocast(dtype: torch.dtype) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else dtype


def _kind_of(node: ir.Node) -> str | None:
    name = aten_name(node) or node.op_type
    name = "Resample" if method_of(node) else name
    return name if name in (*_FILES, "MatMul", "Attention", "GroupedProduct") else None


def _convolution_sources(
    weight: Sequence[Any], strides: Sequence[Any], groups: int, dtype: torch.dtype, trains: bool
) -> list[str]:
    channels, taps = weight[1:2], list(weight[2:])
    is_known = all(type(size) is int for size in (*channels, *taps, *strides))
    if not (is_known and strides and len(taps) in (1, 2) and dtype in toolchain.CPP_TYPES):
        return []
    if channels[0] == 1 and groups > 1:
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
