"""`export`: a module in eval mode as an ONNX file that holds standard operators only."""

import dataclasses
import os
import tempfile
import warnings
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass
from onnx_ir.tensor_adapters import TorchTensor
from torch import Tensor, nn

from graph_transformers.facts import facts
from graph_transformers.inference import OPSET
from ortmodule.capture.whole import Whole, capture_whole, restored
from ortmodule.compiler.markers import drop_markers
from ortmodule.fallback import Cause, Uncapturable
from ortmodule.graph.cleanup import clean_up
from ortmodule.graph.serialization import IR_VERSION
from ortmodule.graph.values import ONNX_DTYPES, name_of, operator_of
from ortmodule.interchange.decompositions import DECOMPOSITIONS
from ortmodule.interchange.importing import OnnxModule
from ortmodule.interchange.standard_forms import translations_for_export
from ortmodule.private import internals
from ortmodule.session.calls import named_arguments
from ortmodule.wrapper import unwrap

MAX_INLINE_BYTES = 2**31 - 2**27  # of weights; protobuf's limit is 2 GB, and the nodes need room too
MAX_CONSTANT_BYTES = 2**24


def export(model: nn.Module, args: Any, path: str | os.PathLike[str], kwargs: Mapping[str, Any] | None = None) -> None:
    """Write `model` as it computes in eval mode, with its current weights.

    `args` and `kwargs` are an example call. Each size of their tensors stays dynamic unless the model fixes it; their
    other values are built into the file. Weights past 2 GB go to `path` + ".data".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes a torch.nn.Module, not {type(model).__name__}")
    path, module = Path(path), unwrap(model)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(path)!r}: its folder does not exist")
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if isinstance(module, OnnxModule):
        args, kwargs = (), module.named_inputs(args, dict(kwargs or {}))
    _write(_with_new_weights(module) or _trace(module, args, dict(kwargs or {})), path)


def _with_new_weights(module: nn.Module) -> ir.Model | None:
    """A module that came from a standard file goes back into that file's graph, control flow and all."""
    if not isinstance(module, OnnxModule):
        return None
    model, weights = module.as_onnx()
    is_changed = any(value.dtype != ONNX_DTYPES[x.dtype] or value.shape != x.shape for value, x in weights.items())
    is_outdated = model.opset_imports.get("", OPSET) < 7  # onnxruntime no longer runs those
    if is_changed or is_outdated or module._forward_hooks or module._forward_pre_hooks:
        return None
    if not all(onnx.defs.has(node.op_type, domain=node.domain) for node in model.graph.all_nodes()):
        return None
    del model.graph.inputs[len(module.input_names) :]
    for value, x in weights.items():
        value.const_value = _stored(name_of(value), x)
        model.graph.register_initializer(value)
    return model


def _stored(name: str, x: Tensor) -> ir.TensorProtocol:
    if x.is_meta:
        raise ValueError(f"cannot export {name}: it is on the meta device, and has no values")
    return TorchTensor(x.detach(), name=name)


def _trace(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ir.Model:
    title = type(module).__name__
    args, kwargs = internals.map_tensors(Tensor.detach, (args, kwargs))  # a tensor that is passed twice is two inputs
    inputs: dict[str, Tensor] = {}
    for name, x in named_arguments(module.forward, args, kwargs):
        if isinstance(x, Tensor):
            inputs[_unused(name, inputs)] = x

    def call(stand_ins: list[Tensor]) -> dict[str, Tensor]:
        by_id = dict(zip(map(id, inputs.values()), stand_ins))
        positional, keywords = internals.map_tensors(lambda x: by_id[id(x)], (args, kwargs))
        outputs: dict[str, Tensor] = {}
        result = module(*positional, **keywords)
        if isinstance(module, OnnxModule):
            result = dict(zip(module.output_names, result if isinstance(result, tuple) else [result]))
        for name, y in _named_tensors(result, ""):
            outputs[_unused(name or "output", {*inputs, *outputs})] = y
        if not outputs:
            raise ValueError(f"cannot export {title}: it returns no tensor")
        return outputs

    try:
        with restored(module):
            for part in list(module.modules()):
                part._modules.update({name: unwrap(child) for name, child in part._modules.items()})
            module.eval()
            whole = capture_whole(module, inputs, call, translations_for_export(), DECOMPOSITIONS)
    except Uncapturable as error:
        raise NotImplementedError(f"cannot export {title}: {Cause(error.reason, error.place)}") from error
    _keep_standard_operators(whole.graph, title)
    _store_state(whole)
    if whole.conditions:
        whole.graph.doc_string = f"Holds for sizes with {' and '.join(whole.conditions)}."
        warnings.warn(f"the export of {title} {whole.graph.doc_string.replace('H', 'h', 1)}", stacklevel=3)
    return ir.Model(whole.graph, ir_version=IR_VERSION, producer_name="ortmodule")


def _named_tensors(result: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Keys and field names stay; positions are numbered. Anything else, such as a cache object, is left out."""
    children: list[tuple[Any, Any]] = []
    if isinstance(result, Tensor):
        yield name, result
    elif isinstance(result, Mapping):
        children = list(result.items())
    elif dataclasses.is_dataclass(result):
        children = [(field.name, getattr(result, field.name)) for field in dataclasses.fields(result)]
    elif isinstance(result, tuple | list):
        numbered = [index if name else f"output_{index}" for index in range(len(result))]
        children = list(zip(getattr(result, "_fields", numbered), result))
    for key, child in children:
        yield from _named_tensors(child, f"{name}_{key}" if name else str(key))


def _unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _keep_standard_operators(graph: ir.Graph, title: str) -> None:
    names = [value.name for value in graph.outputs]
    for node in graph:
        facts(node).effect = None  # a check or a draw that no output reads is not exported
        if operator_of(node) in ("ortmodule::Copy", "ortmodule::Memcpy"):
            node.domain, node.op_type = "", "Identity"
            node.attributes.clear()
    drop_markers(graph)
    clean_up(graph)
    if foreign := {facts(node).operator: facts(node).source for node in graph if node.domain}:
        listed = ", ".join(str(Cause(operator, place)) for operator, place in foreign.items())
        raise NotImplementedError(f"cannot export {title}: ONNX has no standard form for {listed}")
    graph.opset_imports.clear()
    graph.opset_imports[""] = OPSET
    for value, name in zip(graph.outputs, names):
        value.name = name
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None  # written before the run had shown which sizes are equal
    for each in (*graph.inputs, *graph, *(value for node in graph for value in node.outputs)):
        each.metadata_props.clear()  # facts hold this machine's paths and devices


def _store_state(whole: Whole) -> None:
    """Parameters become initializers. Buffers become constants, so that whoever trains the file leaves them alone."""
    graph = whole.graph
    del graph.inputs[len(graph.inputs) - len(whole.state) :]
    taken = set(map(name_of, [*graph.inputs, *graph.outputs]))
    for value, x in whole.state.items():
        if not value.uses():
            continue
        value.name = _unused(name_of(value), taken)
        tensor = _stored(value.name, x)
        is_statistic = any(node.op_type == "BatchNormalization" for node in value.consumers())
        if isinstance(x, nn.Parameter) or is_statistic or tensor.nbytes > MAX_CONSTANT_BYTES:
            value.const_value = tensor
            graph.register_initializer(value)
        else:
            _make_constant(graph, value, tensor)
    for value in [value for value in graph.initializers.values() if value not in whole.state]:
        del graph.initializers[name_of(value)]
        _make_constant(graph, value, value.const_value)
    NameFixPass()(ir.Model(graph, ir_version=IR_VERSION))


def _make_constant(graph: ir.Graph, value: ir.Value, tensor: Any) -> None:
    constant = ir.node("Constant", [], {"value": tensor}, outputs=[ir.Value(name=value.name)])
    graph.insert_before(graph[0], constant)
    value.replace_all_uses_with(constant.outputs[0])


def _write(model: ir.Model, path: Path) -> None:
    """The files take their places only when both are complete. Weights are written from where they lie, one by one."""
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)
    data = f"{path.name}.data" if size > MAX_INLINE_BYTES else None
    with tempfile.TemporaryDirectory(prefix=".export", dir=path.parent) as folder:
        ir.save(model, Path(folder, path.name), format="protobuf", external_data=data, size_threshold_bytes=1024)
        for name in filter(None, (data, path.name)):
            os.replace(Path(folder, name), path.with_name(name))
