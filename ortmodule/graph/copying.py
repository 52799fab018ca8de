"""Copies of nodes and of parts of graphs."""

from collections.abc import Container, Iterable, Sequence

import onnx_ir as ir

from ortmodule.graph.builder import Builder, new_graph
from ortmodule.graph.values import inputs_of


def copy_value(value: ir.Value, name: str | None) -> ir.Value:
    return ir.Value(name=name, type=value.type, shape=value.shape, metadata_props=dict(value.metadata_props))


def _copy_attribute(attribute: ir.Attr) -> ir.Attr:
    if attribute.type != ir.AttributeType.GRAPH:
        return attribute
    body = attribute.as_graph()
    return ir.AttrGraph(attribute.name, extract(body.name or "body", list(body), body.inputs, body.outputs))


def copy_nodes(
    g: Builder, nodes: Iterable[ir.Node], copies: dict[ir.Value, ir.Value], keep_names: bool
) -> list[ir.Node]:
    """Add copies of `nodes`, which read `copies[v]` for each `v` that has one. Their outputs join `copies`."""

    def stand_in(value: ir.Value | None) -> ir.Value | None:
        if value is not None and value not in copies and value.const_value is not None and value.graph is not g.graph:
            copies[value] = g.constant(value.const_value.numpy())
        return None if value is None else copies.get(value, value)

    made = []
    for node in nodes:
        outputs = [copy_value(value, value.name if keep_names else None) for value in node.outputs]
        copy = ir.Node(
            node.domain,
            node.op_type,
            [stand_in(value) for value in node.inputs],
            [_copy_attribute(attribute) for attribute in node.attributes.values()],
            outputs=outputs,
            metadata_props=dict(node.metadata_props),
        )
        g.place(copy)
        copies.update(zip(node.outputs, outputs))
        made.append(copy)
    return made


def ancestors(values: Iterable[ir.Value], stop_at: Container[ir.Value] = ()) -> set[ir.Node]:
    """The nodes that compute `values` from `stop_at`, constants and the graph's inputs."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in stop_at and (node := value.producer()) is not None and node not in found:
            found.add(node)
            pending.extend(inputs_of(node))
    return found


def extract(name: str, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
    """A graph of its own with copies of `nodes`."""
    g = Builder(new_graph(name))
    copies = {value: copy_value(value, value.name) for value in inputs}
    g.graph.inputs.extend(copies.values())
    fed = dict(copies)
    for node in nodes:
        copy_nodes(g, [node], copies, keep_names=True)
        copies.update((value, fed[value]) for value in node.outputs if value in fed)
    for value in outputs:
        constant = value.const_value if value not in copies else None
        g.graph.outputs.append(copies[value] if constant is None else g.Identity(g.constant(constant.numpy())))
    return g.graph


def move_contents(source: ir.Graph, target: ir.Graph) -> None:
    """`target` loses all that it has, and takes all that `source` has."""
    nodes, inputs, outputs, constants = [*source], [*source.inputs], [*source.outputs], [*source.initializers.values()]
    for graph in (source, target):
        for part in (graph.inputs, graph.outputs, graph.initializers):
            part.clear()
        graph.remove(list(graph))
    target.inputs.extend(inputs)
    for value in constants:
        target.register_initializer(value)
    target.extend(nodes)
    target.outputs.extend(outputs)
