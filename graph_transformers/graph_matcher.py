"""The original ORTModule's helpers for rules that are written in Python and edit a `GraphProto` in place."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
from onnx import GraphProto, NodeProto, helper, numpy_helper

Edge = tuple[int, int, int]  # (earlier entry, output index, input index)
Entry = tuple[str, bool, Sequence[Edge]]  # (op type, whether this node feeds the earlier one, edges)


class GraphMatcher:
    """Looks up nodes, constants and types in a graph as it was when the matcher was made."""

    def __init__(self, graph: GraphProto) -> None:
        self._nodes = list(graph.node)
        self._producers = {name: node for node in self._nodes for name in node.output if name}
        self._consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self._nodes:
            for name in dict.fromkeys(node.input):
                self._consumers[name].append(node)
        self._readers = Counter(name for node in self._nodes for name in _names_read(node))
        overridable = {value.name for value in graph.input}
        self._initializers = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in overridable}
        self._types = {info.name: info.type.tensor_type for info in (*graph.value_info, *graph.output, *graph.input)}

    def get_consumer_count(self, arg: str) -> int:
        """The number of nodes that read `arg`, themselves or in a body."""
        return self._readers[arg]

    def get_constant_value(self, arg: str) -> Any:
        """A constant as a Python scalar or list; None for any other value."""
        found = self._initializers.get(arg)
        node = self._producers.get(arg)
        if node is not None and node.op_type == "Constant":
            found = helper.get_attribute_value(node.attribute[0])
        return numpy_helper.to_array(found).tolist() if isinstance(found, onnx.TensorProto) else found

    def get_type_and_shape(self, arg: str) -> tuple[int | None, list[int | str] | None]:
        """The element type and the sizes, with symbolic ones as text; `(None, None)` if they are unknown."""
        if arg in self._initializers:
            return self._initializers[arg].data_type, list(self._initializers[arg].dims)
        if (tensor := self._types.get(arg)) is None:
            return None, None
        dims = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in tensor.shape.dim]
        return tensor.elem_type, dims if tensor.HasField("shape") else None

    def match_pattern(self, pattern: Sequence[Entry]) -> Iterator[list[NodeProto]]:
        """Yield a list of nodes, in the pattern's order, for each node that can be its first entry."""
        for position, (op_type, _, edges) in enumerate(pattern):
            if bool(edges) != bool(position) or not all(0 <= edge[0] < position for edge in edges):
                raise ValueError(
                    f"Entry {position} ({op_type}) of the pattern: the first entry has no edges, "
                    "and each other has at least one, all to earlier entries."
                )
        for node in self._nodes:
            if pattern and node.op_type == pattern[0][0] and (nodes := self._extend([node], pattern)):
                yield nodes

    def _extend(self, nodes: list[NodeProto], pattern: Sequence[Entry]) -> list[NodeProto] | None:
        if len(nodes) == len(pattern):
            return nodes
        op_type, is_producer, edges = pattern[len(nodes)]
        earlier, output_index, input_index = edges[0]
        if is_producer:
            candidates = [self._producers[n] for n in _slots(nodes[earlier].input, input_index) if n in self._producers]
        else:
            candidates = [user for n in _slots(nodes[earlier].output, output_index) for user in self._consumers[n]]
        for candidate in candidates:
            ends = [(candidate, nodes[edge[0]]) if is_producer else (nodes[edge[0]], candidate) for edge in edges]
            joined = all(_feeds(source, sink, *edge[1:]) for (source, sink), edge in zip(ends, edges))
            if candidate.op_type == op_type and joined and (found := self._extend([*nodes, candidate], pattern)):
                return found
        return None


def _slots(names: Sequence[str], index: int) -> list[str]:
    return [name for name in (names if index == -1 else names[index : index + 1]) if name]


def _feeds(producer: NodeProto, consumer: NodeProto, output_index: int, input_index: int) -> bool:
    return not set(_slots(producer.output, output_index)).isdisjoint(_slots(consumer.input, input_index))


def _names_read(node: NodeProto) -> set[str]:
    bodies = [body for attribute in node.attribute for body in (attribute.g, *attribute.graphs)]
    return set(node.input).union(*(_names_read(inner) for body in bodies for inner in body.node))


def check_attribute_value(node: NodeProto, attr_name: str, expected_value: Any) -> bool:
    """Whether `node` has this attribute, with this value."""
    for attribute in node.attribute:
        if attribute.name == attr_name:
            found = helper.get_attribute_value(attribute)
            if isinstance(found, onnx.TensorProto):
                found = numpy_helper.to_array(found).tolist()
            if isinstance(expected_value, str):
                expected_value = expected_value.encode()
            return bool(found == (list(expected_value) if isinstance(expected_value, tuple) else expected_value))
    return False


def make_constant_node(name: str, dtype: int, dims: Sequence[int], vals: Any) -> NodeProto:
    """A Constant node whose output is `name`."""
    return helper.make_node("Constant", [], [name], value=helper.make_tensor(name, dtype, dims, vals))


def update_graph(
    graph: GraphProto,
    nodes_to_remove: Iterable[NodeProto],
    nodes_to_add: Iterable[NodeProto],
    new_value_infos: Iterable[onnx.ValueInfoProto] = (),
) -> None:
    """Remove and append nodes. The order of the nodes is left to whoever reads the graph next."""
    doomed = {(node.op_type, *node.output) for node in nodes_to_remove}
    added = list(nodes_to_add)
    for index in reversed(range(len(graph.node))):
        if (graph.node[index].op_type, *graph.node[index].output) in doomed:
            del graph.node[index]
    graph.node.extend(added)
    graph.value_info.extend(new_value_infos)
