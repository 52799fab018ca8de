"""Queries, keys and values are often parts of one tensor. Their gradients are then written straight into one."""

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.passes import remove_dead_nodes
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import attributes_of, inputs_of, is_private, operator_of, rank_of, shape_of, type_of
from ortmodule.operators.attention import ATTENTION, STACKED_GRAD
from ortmodule.settings import Settings


def stack_attention_gradients(graph: ir.Graph, _: Settings) -> None:
    """Where the same views lead from each of the three to a `Concat`, they are taken of their stack instead."""
    changed = False
    for join in graph:
        if operator_of(join) != "Concat" or len(join.inputs) != 3 or facts(join).contested:
            continue
        parts, views = inputs_of(join), list[ir.Node]()
        while view := _common_view(parts):
            views.insert(0, view)
            parts = [inputs_of(node)[0] for part in parts if (node := part.producer())]
        if source := _common_attention(parts):
            _stack(source, views, join)
            changed = True
    if changed:
        remove_dead_nodes(graph)


def _are_alike(parts: list[ir.Value]) -> bool:
    return all(is_private(part) and type_of(part) == type_of(parts[0]) for part in parts)


def _common_view(parts: list[ir.Value]) -> ir.Node | None:
    nodes = [node for part in parts if (node := part.producer()) and not facts(node).contested]
    if len(nodes) < len(parts) or operator_of(nodes[0]) not in ("Reshape", "Transpose") or not _are_alike(parts):
        return None
    kind, *others = ((operator_of(node), attributes_of(node)) for node in nodes)
    is_explicit = kind[1].get("allowzero") or "perm" in kind[1]
    return nodes[0] if is_explicit and others == [kind, kind] else None


def _common_attention(parts: list[ir.Value]) -> ir.Node | None:
    node = parts[0].producer()
    if node is None or operator_of(node) != f"{ATTENTION}Grad" or facts(node).contested:
        return None
    return node if parts == list(node.outputs[:3]) and _are_alike(parts) else None


def _stack(source: ir.Node, views: list[ir.Node], join: ir.Node) -> None:
    dq, _, _, *dbias = source.outputs
    types = [type_of(dq)._replace(shape=(3, *shape_of(dq))), *map(type_of, dbias)]
    stack, *new_dbias = Builder.beside(source).node(STACKED_GRAD, source.inputs, types, **attributes_of(source)).outputs
    for old, new in zip(dbias, new_dbias):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    g, whole = Builder.beside(join), join.outputs[0]
    for view in views:
        shape = (3, *shape_of(view.outputs[0]))
        if view.op_type == "Reshape":
            stack = g.op("ortmodule::ReshapeEach", stack, view.inputs[1], shape=shape)
        else:
            stack = g.Transpose(stack, perm=[0, *(axis + 1 for axis in view.attributes["perm"].as_ints())], shape=shape)
    joined = g.op("ortmodule::ConcatStack", stack, axis=join.attributes["axis"].as_int() % rank_of(whole), like=whole)
    whole.replace_all_uses_with(joined, replace_graph_outputs=True)
