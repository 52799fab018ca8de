"""Looking along a chain of nodes, and replacing it."""

from collections.abc import Container, Sequence
from typing import Any

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.passes import disconnect
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import device_of, inputs_of, is_private, operator_of, type_of


def only_user(value: ir.Value, *operators: str) -> ir.Node | None:
    """The one node that needs `value`, if it is one of `operators`."""
    user = value.consumers()[0] if is_private(value) else None
    return user if user and operator_of(user) in operators and not facts(user).contested else None


def source_of(value: ir.Value, operator: str) -> ir.Value | None:
    """The first input of the node that makes `value`, if that is an `operator`."""
    node = value.producer()
    return inputs_of(node)[0] if node is not None and operator_of(node) == operator else None


def added_to(value: ir.Value, computed: Container[ir.Value]) -> tuple[ir.Value, ir.Value] | None:
    """If `value` is needed only for a sum of its own type, with a tensor that exists already: that, and the sum."""
    node = only_user(value, "Add", "Sum")
    if node is None or len(node.inputs) != 2 or type_of(node.outputs[0]) != type_of(value):
        return None
    (other,) = (term for term in inputs_of(node) if term is not value)
    fits = other in computed and device_of(other) == device_of(value) and not facts(other).sparse
    return (other, node.outputs[0]) if fits else None


def replace(
    anchor: ir.Node, operator: str, operands: Sequence[ir.Value | None], results: Sequence[ir.Value], **attributes: Any
) -> ir.Node:
    """Put a node that computes `results` before `anchor`, and remove the nodes that computed them."""
    graph = anchor.graph
    assert isinstance(graph, ir.Graph)
    node = Builder.beside(anchor).node(operator, operands, [type_of(result) for result in results], **attributes)
    replaced = {producer for result in results if (producer := result.producer())}
    for old, new in zip(results, node.outputs):
        facts(new).copy_from(old)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name = old.name
    for old_node in replaced:
        disconnect(old_node)
    graph.remove(replaced)
    return node
