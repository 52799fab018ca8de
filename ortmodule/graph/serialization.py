"""Graphs as ONNX models, and a `Compiled` as an archive of such models and one JSON file."""

import dataclasses
import hashlib
import io
import json
import zipfile
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass

from graph_transformers import attach_functions
from graph_transformers.facts import HOST, facts
from graph_transformers.inference import array_key, attributes_key, subgraphs_of
from ortmodule.graph import compiled
from ortmodule.graph.compiled import Compiled, Lowered

IR_VERSION = 11

_INDEX = "compiled.json"
_CLASSES = {name: kind for name, kind in vars(compiled).items() if dataclasses.is_dataclass(kind)}


def to_proto(graph: ir.Graph) -> onnx.ModelProto:
    """For any runtime: our own operators come with function bodies."""
    model = ir.Model(graph.clone(), ir_version=IR_VERSION, producer_name="ortmodule")
    attach_functions(model)
    return ir.to_proto(model)


def digest_of(graph: ir.Graph, names_inputs: bool = True) -> str:
    """Equal for two graphs that differ at most in the sizes of their first calls."""
    tensors = (value for value in graph.inputs if facts(value).device != HOST)  # a number's name is a symbol
    numbers = {} if names_inputs else {value: number for number, value in enumerate(tensors)}

    def key_of(value: ir.Value) -> Any:
        return numbers.get(value, value.name), int(value.dtype or 0), str(value.shape), value.metadata_props

    digest = hashlib.sha256(repr((facts(graph).module, facts(graph).mode, dict(graph.opset_imports))).encode())
    for value in graph.initializers.values():
        digest.update(repr((value.name, array_key(value.const_value.numpy()))).encode())  # type: ignore[union-attr]
    digest.update(repr([list(map(key_of, values)) for values in (graph.inputs, graph.outputs)]).encode())
    for node in graph:
        inputs, outputs = [x and numbers.get(x, x.name) for x in node.inputs], list(map(key_of, node.outputs))
        attributes = list(map(digest_of, subgraphs_of(node))) or attributes_key(node)
        digest.update(repr((node.domain, node.op_type, inputs, outputs, attributes, node.metadata_props)).encode())
    return digest.hexdigest()


def dumps(value: Compiled | Lowered) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_INDEX, json.dumps(_encode(value, archive)))
    return file.getvalue()


def loads(data: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return json.loads(archive.read(_INDEX), object_hook=lambda tagged: _decode(tagged, archive))


def _encode(x: Any, archive: zipfile.ZipFile) -> Any:
    """What JSON lacks becomes an object with one key, which names its kind."""
    match x:
        case None | bool() | int() | float() | str():
            return x
        case list():
            return [_encode(item, archive) for item in x]
        case tuple():
            return {"tuple": _encode(list(x), archive)}
        case dict():
            return {"dict": _encode(list(map(list, x.items())), archive)}
        case torch.dtype() | torch.memory_format():
            return {"torch": str(x).removeprefix("torch.")}
        case Lowered(graph):  # in which a node may repeat the name of a value that is fed in its place
            names = [value.name for node in graph for value in node.outputs]
            if len({*names, *(value.name for value in graph.inputs)}) < len(names) + len(graph.inputs):
                NameFixPass()(ir.Model(graph, ir_version=IR_VERSION))
        case ir.Graph():
            for node in x.all_nodes():
                floats = {name: a.value for name, a in node.attributes.items() if a.type == ir.AttributeType.FLOAT}
                facts(node).exact = floats or None
            model = ir.to_proto(ir.Model(x, ir_version=IR_VERSION))
            archive.writestr(file := f"{len(archive.filelist)}.onnx", model.SerializeToString())
            return {"graph": file}
    if type(x) not in _CLASSES.values():
        raise TypeError(f"a {type(x).__name__} cannot be stored with a graph")
    return {type(x).__name__: _encode(list(vars(x).values()), archive)}


def _decode(tagged: dict[str, Any], archive: zipfile.ZipFile) -> Any:
    match tagged.popitem():
        case "tuple", items:
            return tuple(items)
        case "dict", items:
            return dict(items)
        case "torch", name:
            return getattr(torch, name)
        case "graph", file:
            graph = ir.from_proto(onnx.load_model_from_string(archive.read(file))).graph
            for node in graph.all_nodes():
                node.attributes.update({name: ir.AttrFloat32(name, x) for name, x in (facts(node).exact or {}).items()})
            return graph
        case name, fields:
            return _CLASSES[name](*fields)  # type: ignore[operator]
