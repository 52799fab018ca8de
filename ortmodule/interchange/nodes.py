"""A checked model as plain nodes over numbered values, each with a definition. What has none is refused here."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.interchange.definitions.reductions import GUARDED_SOFTMAX
from ortmodule.interchange.definitions.table import DTYPES, Definition, definition_of
from ortmodule.interchange.numbers import Numbers
from ortmodule.interchange.reading import SMALL, UNLISTED, to_torch

# Attributes of the first opsets. The module's mode takes the place of `is_test`, and the others change no value.
_HINTS = {"broadcast", "consumed_inputs", "output_sequence", "is_test"}


@dataclass(eq=False)
class Node:
    operator: str
    name: str
    definition: Definition
    inputs: list[Any]  # None for one that is absent
    outputs: list[int]
    attributes: dict[str, Any]
    subgraphs: dict[str, "Graph"]


@dataclass(eq=False)
class Graph:
    inputs: list[int]
    outputs: list[int] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    output_types: list[tuple[torch.dtype, list[int]]] = field(default_factory=list)  # as far as the file tells


class Translator:
    """Numbers each value of a model once, whatever its scope, and collects the constants."""

    def __init__(self, model: ir.Model) -> None:
        self.constants: dict[int, Numbers] = {}
        self.large_constants: dict[int, Tensor] = {}
        self._opsets = {"": onnx.defs.onnx_opset_version(), **model.opset_imports}
        self._numbers: dict[ir.Value, Any] = {}
        self._counter = itertools.count()
        self._refused: dict[str, None] = {}
        self.graph = self._graph(model.graph, {})
        if self._refused:
            raise NotImplementedError(f"unsupported operators and types: {', '.join(self._refused)}")

    def _graph(self, source: ir.Graph, bindings: Mapping[str, ir.Attr]) -> Graph:
        graph = Graph([self._new(value) for value in source.inputs])
        for value in source.initializers.values():
            self._constant(value, to_torch(value.const_value))
        graph.nodes = [new for node in source for new in self._nodes(node, bindings)]
        self._guard_softmaxes(graph.nodes)
        for value in source.outputs:
            graph.outputs.append(self._numbers[value])
            shape = [size if isinstance(size, int) else 0 for size in value.shape or ()]
            graph.output_types.append((DTYPES.get(value.dtype or 0, torch.float32), shape))
        return graph

    def _guard_softmaxes(self, nodes: list[Node]) -> None:
        """Exporters turn the NaNs of a fully masked row into zeros after the softmax, where its gradient stays NaN."""
        makers = {value: node for node in nodes for value in node.outputs}
        for node in nodes:
            if node.operator != "Where":
                continue
            test, zero, softmax = (
                makers.get(node.inputs[0]),
                self.constants.get(node.inputs[1]),
                makers.get(node.inputs[2]),
            )
            if not (test and zero and softmax) or (test.operator, softmax.operator) != ("IsNaN", "Softmax"):
                continue
            if test.inputs == softmax.outputs and zero.items == (0,) and len(zero.shape) <= 1:
                node.operator, node.definition = "Softmax", definition_of(GUARDED_SOFTMAX, self._opsets[""])  # type: ignore[assignment]
                node.inputs, node.attributes = softmax.inputs, softmax.attributes

    def _new(self, value: ir.Value) -> int:
        if value.dtype and value.dtype not in DTYPES:
            self._refused[f"tensors of {value.dtype}"] = None
        number = self._numbers[value] = next(self._counter)
        return number

    def _number_of(self, value: ir.Value) -> int | None:
        """A body that was made from a node's subgraph knows the scopes around that node only by name."""
        if value not in self._numbers:
            value = next(known for known in reversed(self._numbers) if known.name == value.name)
        return self._numbers[value]

    def _constant(self, value: ir.Value, x: Tensor) -> None:
        if x.numel() > SMALL:
            self.large_constants[self._new(value)] = x
        else:
            self.constants[self._new(value)] = Numbers.of(x)

    def _nodes(self, node: ir.Node, bindings: Mapping[str, ir.Attr]) -> Iterator[Node]:
        """`bindings` are the attributes of the call whose function body holds `node`."""
        operator = node.op_type if node.domain in ("", UNLISTED) else f"{node.domain}::{node.op_type}"
        known = onnx.defs.has(node.op_type, self._opsets.get(node.domain, 0), node.domain)
        schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain) if known else None
        given = {name: bindings.get(a.ref_attr_name) if a.ref_attr_name else a for name, a in node.attributes.items()}
        hints = _HINTS.intersection(schema.attributes) if schema else ()
        attributes = {name: a for name, a in given.items() if a is not None and name not in hints}
        inputs = _trimmed([None if value is None else self._number_of(value) for value in node.inputs])
        outputs = node.outputs[: len(_trimmed([value.name or None for value in node.outputs]))]
        if operator == "Identity":
            self._numbers[outputs[0]] = inputs[0]
            return
        if operator == "Constant":
            (attribute,) = attributes.values()
            self._constant(outputs[0], _constant_of(attribute))
            return

        objection, defaults = "", _defaults_of(schema)
        if definition := definition_of(operator, self._opsets[""]):
            graphs = {name: a.as_graph() for name, a in attributes.items() if a.type == ir.AttributeType.GRAPH}
            values = {
                name: _plain(attribute)
                for name, attribute in attributes.items()
                if definition.reads(name) or name not in defaults or defaults[name].value != attribute.value
            }
            if not (objection := definition.objection(len(inputs), len(outputs), values) or ""):
                subgraphs = {name: self._graph(graph, bindings) for name, graph in graphs.items()}
                values = {name: value for name, value in values.items() if name not in graphs}
                yield Node(
                    operator, node.name or "", definition, inputs, list(map(self._new, outputs)), values, subgraphs
                )
                return
        if schema and (body := _body_of(node, schema, self._opsets[node.domain])):
            self._numbers.update(zip(body.inputs, itertools.chain(inputs, itertools.repeat(None))))
            for inner in body:
                yield from self._nodes(inner, defaults | attributes)
            self._numbers.update((value, self._numbers.get(result)) for value, result in zip(outputs, body.outputs))
            return
        self._refused[f"{operator} ({objection})" if objection else operator] = None
        for value in outputs:
            self._new(value)
        for attribute in attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                self._graph(attribute.as_graph(), bindings)  # for the sake of a complete list


def _trimmed(items: list[Any]) -> list[Any]:
    while items and items[-1] is None:
        items.pop()
    return items


def _plain(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return Numbers.of(to_torch(attribute.value))
    return list(attribute.value) if isinstance(attribute.value, tuple | list) else attribute.value


def _constant_of(attribute: ir.Attr) -> Tensor:
    if attribute.type == ir.AttributeType.TENSOR:
        return to_torch(attribute.value)
    if attribute.type in (ir.AttributeType.INT, ir.AttributeType.INTS):
        return torch.tensor(attribute.value, dtype=torch.int64, device="cpu")
    if attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
        return torch.tensor(attribute.value, dtype=torch.float32, device="cpu")
    raise NotImplementedError(f"a Constant of {attribute.type} is not supported")


def _defaults_of(schema: Any) -> dict[str, ir.Attr]:
    protos = [attribute.default_value for attribute in (schema.attributes.values() if schema else ())]
    return {proto.name: ir.serde.deserialize_attribute(proto) for proto in protos if proto.name}


def _body_of(node: ir.Node, schema: Any, opset: int) -> ir.Function | None:
    """The standard's own definition of `node` in simpler operators. Some depend on types, which bodies do not state."""
    text = b""
    is_complete = all(v is None or v.type for v in node.inputs) and not any(
        a.is_ref() for a in node.attributes.values()
    )
    if schema.has_function:
        text = schema.get_function_with_opset_version(_latest(schema.function_opset_versions, opset))
    elif schema.has_context_dependent_function and is_complete:
        types = [onnx.TypeProto() if v is None else ir.serde.serialize_value(v).type for v in node.inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            _latest(schema.context_dependent_function_opset_versions, opset),
            ir.serde.serialize_node(node).SerializeToString(),
            [of.SerializeToString() for of in types],
        )
    body = onnx.FunctionProto.FromString(text)
    made = {*body.input, *(name for inner in body.node for name in inner.output)}
    body.input.extend(name for name in body.output if name not in made)  # outputs that nobody asked for: absent
    return ir.serde.deserialize_function(body) if body.node else None


def _latest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
