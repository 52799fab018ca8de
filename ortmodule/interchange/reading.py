"""From a file that nobody vouches for to a checked, flat model of opset 13 or later, and its weights as tensors."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import version_converter
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from ortmodule.graph.values import FLOATS, name_of
from ortmodule.interchange.definitions.table import DTYPES

OLDEST_OPSET = 13
MAX_NODES = 1_000_000  # after functions are inlined
SMALL = 256  # the most elements of a constant that is kept as Python numbers
UNLISTED = "unlisted"  # hides from ONNX's checker an operator that claims the standard domain, as onnxruntime's do

# From this input on, floats configure the operator. They are not weights.
_FIRST_SETTING = {"Resize": 1, "Upsample": 1, "Dropout": 1, "Range": 0, "OneHot": 1, "Clip": 1, "Pad": 1}
_FIRST_SETTING |= {"QuantizeLinear": 1, "DequantizeLinear": 1}
# Nor is a vector of one element here: optimizers store constants so.
_FIRST_SCALAR = _FIRST_SETTING | {"Where": 1, "Pow": 1, "Equal": 0, "Less": 0, "Greater": 0}


@dataclass
class File:
    model: onnx.ModelProto  # the weights are its last inputs
    weights: dict[str, Tensor]  # each a Parameter, or a plain tensor for a buffer


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Protobuf, ONNX's checker and NumPy each have their own ways to fail on a damaged file."""
    try:
        yield
    except NotImplementedError as error:
        raise NotImplementedError(f"cannot load {path}: {error}") from None
    except Exception as error:
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        raise ValueError(f"{path} is not a valid ONNX model: {str(error).strip()[:1000] or repr(error)}") from None


def read(data: bytes, folder: Path, frozen: Collection[str]) -> File:
    model = ir.from_proto(onnx.load_model_from_string(data))
    if not model.graph.outputs:
        raise ValueError("it has no outputs")
    _check_size(model)
    passes.InlinePass()(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    model.graph.sort()
    _read_external_data(model, folder.resolve())
    weights = _take_weights(model.graph, frozen)
    return File(_checked(model), weights)


def to_torch(tensor: Any) -> Tensor:
    if tensor.dtype not in DTYPES:
        raise NotImplementedError(f"tensors of {tensor.dtype} are not supported")
    array = np.array(tensor.numpy()).reshape(tensor.shape.numpy())
    if tensor.dtype == ir.DataType.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _check_size(model: ir.Model) -> None:
    """Functions that call each other twice can make a few lines stand for more nodes than memory holds."""

    @functools.cache
    def size(identifier: Any) -> int:
        if identifier not in model.functions:
            return 1
        return 1 + sum(size(node.op_identifier()) for node in model.functions[identifier].all_nodes())

    try:
        total = sum(size(node.op_identifier()) for node in model.graph.all_nodes())
    except RecursionError:
        raise ValueError("its functions call each other without end") from None
    if total > MAX_NODES:
        raise NotImplementedError(f"it has {total:,} nodes, and the limit is {MAX_NODES:,}")


def _read_external_data(model: ir.Model, folder: Path) -> None:
    def checked(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        file = (folder / tensor.location).resolve()
        if not file.is_relative_to(folder):
            raise ValueError(f"its external data {str(tensor.location)!r} lies outside its folder")
        if not file.is_file() or (tensor.offset or 0) + tensor.nbytes > file.stat().st_size:
            raise ValueError(f"its external data {str(tensor.location)!r} is missing or truncated")
        tensor.base_dir = folder
        return tensor

    for value in model.graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):
            checked(value.const_value)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, ir.Tensor(np.array(checked(attribute.value).numpy())))


def _take_weights(graph: ir.Graph, frozen: Collection[str]) -> dict[str, Tensor]:
    """Make inputs of all initializers but the small constants."""
    statistics = _own_statistics(graph)
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    weights = {}
    for name, value in list(graph.initializers.items()):
        stored: Any = value.const_value
        x = to_torch(stored)
        value.dtype, value.shape = stored.dtype, ir.Shape(x.shape)
        first = _FIRST_SCALAR if x.numel() == 1 else _FIRST_SETTING
        configures = [index >= first.get(node.op_type, index + 1) for node, index in _uses(value)]
        is_weight = stored.dtype in FLOATS and x.dim() > 0 and not (configures and all(configures))
        if is_weight or x.numel() > SMALL or name in frozen:
            trains = is_weight and name not in frozen and value not in statistics
            weights[name] = nn.Parameter(x) if trains else x
            graph.inputs.append(graph.initializers.pop(name))
            value.const_value = None
        elif isinstance(stored, ir.ExternalTensor):
            value.const_value = ir.Tensor(np.array(stored.numpy()), name=name)
        if isinstance(stored, ir.ExternalTensor):
            stored.release()
    return weights


def _uses(value: ir.Value) -> list[Any]:
    return [
        use
        for node, index in value.uses()
        for use in (_uses(node.outputs[0]) if node.op_type == "Identity" else [(node, index)])
    ]


def _own_statistics(graph: ir.Graph) -> set[ir.Value]:
    """Exporters store equal tensors once. Each of batch normalization's statistics gets an initializer to itself."""
    statistics: set[ir.Value] = set()
    for node in [node for node in graph.all_nodes() if node.op_type == "BatchNormalization"]:
        for index, value in enumerate(node.inputs[3:5], 3):
            source: Any = value
            while (producer := source.producer()) is not None and producer.op_type == "Identity":
                source = producer.inputs[0]
            if not source.is_initializer():
                continue
            if len(_uses(source)) > 1:
                name = f"{name_of(value)}_{len(statistics)}"  # type: ignore[arg-type]
                source = ir.Value(name=name, const_value=source.const_value)
                graph.register_initializer(source)
            node.replace_input_with(index, source)
            statistics.add(source)
    return statistics


def _checked(model: ir.Model) -> onnx.ModelProto:
    opset = model.opset_imports.setdefault("", OLDEST_OPSET)
    if opset > onnx.defs.onnx_opset_version():
        raise NotImplementedError(f"its opset {opset} is newer than the installed onnx package")
    model.ir_version = min(max(model.ir_version, 8), onnx.IR_VERSION)
    is_outdated = False
    for node in model.graph.all_nodes():
        if not node.domain and not onnx.defs.has(node.op_type, opset):
            node.domain, model.opset_imports[UNLISTED] = UNLISTED, 1
        elif not node.domain and node.op_type == "Scan" and opset < 9:  # ONNX's converter drops its batch axis
            raise NotImplementedError("Scan is supported from opset 9")
        elif not node.domain and opset < OLDEST_OPSET:
            is_outdated |= onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > opset
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None  # notes that an editing tool may have left stale
    proto = ir.to_proto(model)
    ends = [info.type.tensor_type for info in [*proto.graph.input, *proto.graph.output]]
    unshaped = [end for end in ends if end.elem_type and not end.HasField("shape")]
    for end in unshaped:  # the checker demands a shape, and no runtime does
        end.shape.SetInParent()
    onnx.checker.check_model(proto)
    for end in unshaped:
        end.ClearField("shape")
    proto = onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    if is_outdated:
        try:
            return version_converter.convert_version(proto, OLDEST_OPSET)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise NotImplementedError(f"ONNX cannot convert its opset {opset} to {OLDEST_OPSET}: {error}") from None
    return proto
