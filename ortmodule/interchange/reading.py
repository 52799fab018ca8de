"""From a file that nobody vouches for to a checked, flat model, and its weights as tensors."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from ortmodule.graph.values import FLOATS
from ortmodule.interchange import roles
from ortmodule.interchange.definitions.table import DTYPES

MAX_NODES = 1_000_000  # after functions are inlined
SMALL = 256  # the most elements of a constant that is kept as Python numbers
UNLISTED = "unlisted"  # hides from ONNX's checker an operator that claims the standard domain, as onnxruntime's do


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


def read(data: bytes, path: Path, frozen: Collection[str], trainable: Collection[str]) -> File:
    model = ir.from_proto(onnx.load_model_from_string(data))
    if not model.graph.outputs:
        raise ValueError("it has no outputs")
    _check_size(model)
    passes.InlinePass()(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    model.graph.sort()
    _read_external_data(model, path)
    weights = _take_weights(model.graph, frozen, trainable)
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


def _read_external_data(model: ir.Model, path: Path) -> None:
    """It lies in the model's folder. Links may lead to the real model's folder, or to its cache's blobs."""
    folder, real_folder = path.parent.resolve(), path.resolve().parent
    # A Hugging Face cache has `blobs` beside a repository's `snapshots`, and beside the repositories.
    blobs = [above / "blobs" for each in folder.parents if each.name == "snapshots" for above in each.parents[:2]]

    def checked(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        named = folder / tensor.location
        file = (named if os.path.lexists(named) else real_folder / tensor.location).resolve()
        is_named_inside = Path(os.path.normpath(named)).is_relative_to(folder)
        if not (is_named_inside and any(map(file.is_relative_to, [folder, real_folder, *blobs]))):
            raise ValueError(f"its external data {str(tensor.location)!r} lies outside its folder")
        if not file.is_file() or (tensor.offset or 0) + tensor.nbytes > file.stat().st_size:
            raise ValueError(f"its external data {str(tensor.location)!r} is missing or truncated")
        place = file.name, tensor.offset, tensor.length
        return ir.ExternalTensor(*place, tensor.dtype, shape=tensor.shape, name=tensor.name or "", base_dir=file.parent)

    for value in model.graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = checked(value.const_value)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, ir.Tensor(np.array(checked(attribute.value).numpy())))


def _take_weights(graph: ir.Graph, frozen: Collection[str], trainable: Collection[str]) -> dict[str, Tensor]:
    """Make inputs of all initializers but the small constants."""
    statistics = roles.own_statistics(graph)
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    weights = {}
    for name, value in list(graph.initializers.items()):
        stored: Any = value.const_value
        x = to_torch(stored)
        value.dtype, value.shape = stored.dtype, ir.Shape(x.shape)
        is_asked = name in trainable and stored.dtype in FLOATS
        is_weight = stored.dtype in FLOATS and x.dim() > 0 and not roles.is_setting(value, x)
        if is_weight or is_asked or x.numel() > SMALL or name in frozen:
            may_train = name not in frozen and value not in statistics
            trains = may_train and (is_asked or (is_weight and not roles.is_fixed(value, x)))
            weights[name] = nn.Parameter(x) if trains else x
            graph.inputs.append(graph.initializers.pop(name))
            value.const_value = None
        elif isinstance(stored, ir.ExternalTensor):
            value.const_value = ir.Tensor(np.array(stored.numpy()), name=name)
        if isinstance(stored, ir.ExternalTensor):
            stored.release()
    return weights


def _opset_of(model: ir.Model) -> int:
    """The opsets come last in a file. One that has lost them still parses, and its operators may mean other things."""
    opsets = model.opset_imports
    if "ai.onnx" in opsets:
        opsets.setdefault("", opsets.pop("ai.onnx"))
    if not opsets and 0 < model.ir_version < 3:  # from before there were opsets
        opsets[""] = 1
    if opsets and all(node.domain for node in model.graph.all_nodes()):
        opsets.setdefault("", 13)  # any will do
    if (opset := opsets.get("", 0)) < 1:
        raise ValueError("it names no opset, and may be truncated")
    if opset > onnx.defs.onnx_opset_version():
        raise NotImplementedError(f"its opset {opset} is newer than the installed onnx package")
    return opset


def _checked(model: ir.Model) -> onnx.ModelProto:
    opset = _opset_of(model)
    model.ir_version = min(max(model.ir_version, 8), onnx.IR_VERSION)
    for node in model.graph.all_nodes():
        if not node.domain and not onnx.defs.has(node.op_type, opset):
            node.domain, model.opset_imports[UNLISTED] = UNLISTED, 1
        elif not node.domain and node.op_type == "Scan" and opset < 9:  # it had a batch axis
            raise NotImplementedError("Scan is supported from opset 9")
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
    return onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
