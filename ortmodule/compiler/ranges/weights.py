"""Fewer launches on a GPU under autocast, which copies every weight on every step.

Since they are copied anyway, the weights of products that share their input are stacked for nothing. On a CPU
they are not: that would cost a copy in each step, and one such product already runs as fast as a larger one.
"""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.passes import remove_dead_nodes
from ortmodule.graph.builder import Builder
from ortmodule.graph.sizes import estimated_size
from ortmodule.graph.values import (
    FLOAT,
    HALVES,
    Type,
    attributes_of,
    device_of,
    inputs_of,
    is_gpu,
    is_state,
    operator_of,
    shape_of,
    source_of,
    type_of,
)
from ortmodule.operators.casts import CASTS
from ortmodule.operators.table import traits_of
from ortmodule.settings import Settings

MOST_CAST_AT_ONCE = 32 << 20  # elements. Each copy is made before it is needed, and this bounds what that costs.
_ALIGNMENT = 16  # of a part's width, so that the kernels that read it still load vectors


def merge_sibling_products(graph: ir.Graph, _: Settings) -> Iterator[str]:
    """Query, key and value; gate and up; the adapters beside them. Their results become columns of one."""
    families: dict[Hashable, list[ir.Node]] = collections.defaultdict(list)
    for node in graph:
        if kinship := _kinship(node):
            families[kinship].append(node)
    for siblings in families.values():
        columns = list(zip(*(inputs_of(node)[1:] for node in siblings)))  # the weights, then any biases
        if len(siblings) > 1 and all(map(_can_stack, columns)):
            g, results = Builder.beside(siblings[0]), [node.outputs[0] for node in siblings]
            operands = [siblings[0].inputs[0], *(_stacked(graph, parts) for parts in columns), None][:3]
            whole = g.op("ortmodule::Product", *operands, like=_joined(results, -1), **attributes_of(siblings[0]))
            _replace_by_parts(g, results, whole, -1)
            yield "sibling_products"
    if families:
        remove_dead_nodes(graph)


def gather_casts(graph: ir.Graph, _: Settings) -> Iterator[str]:
    """The snapshots that backward needs of weights are gathered too."""
    batches: dict[Hashable, list[list[ir.Node]]] = collections.defaultdict(list)
    room: dict[Hashable, int] = collections.defaultdict(int)
    for node in graph:
        if operator_of(node) == CASTS or _is_snapshot(node) or any(map(_is_cast_weight, node.outputs)):
            dtype, shape, device = type_of(node.outputs[0])
            kind, size = (inputs_of(node)[0].dtype, dtype, device), estimated_size(shape)
            if room[kind] < size or not batches[kind]:
                batches[kind].append([])
                room[kind] = MOST_CAST_AT_ONCE
            batches[kind][-1].append(node)
            room[kind] -= size
    for nodes in (batch for own in batches.values() for batch in own if len(batch) > 1):
        weights, results = [x for node in nodes for x in node.inputs], [node.outputs[0] for node in nodes]
        g, stacked = Builder(graph, before=nodes[0]), [len(node.inputs) for node in nodes]
        _replace(results, g.node(CASTS, weights, list(map(type_of, results)), stacked=stacked))
        yield "gathered_casts"


def _is_weight_on_gpu(value: ir.Value) -> bool:
    return is_gpu(device_of(value)) and is_state(value) and all(isinstance(dim, int) for dim in shape_of(value))


def _is_snapshot(node: ir.Node) -> bool:
    is_plain_copy = operator_of(node) == "ortmodule::Copy" and not node.attributes and not facts(node).contested
    return is_plain_copy and _is_weight_on_gpu(inputs_of(node)[0])


def _is_cast_weight(value: ir.Value) -> bool:
    cast, source = value.producer(), source_of(value, "Cast")
    if cast is None or source is None or facts(cast).contested:
        return False
    return source.dtype == FLOAT and value.dtype in HALVES and _is_weight_on_gpu(source)


def _kinship(node: ir.Node) -> Hashable:
    """Equal for the products that can be merged, and None for one that cannot."""
    if operator_of(node) != "ortmodule::Product" or facts(node).contested:
        return None
    (x, weight, *bias), result, options = inputs_of(node), node.outputs[0], attributes_of(node)
    if options["transA"] or not options["transB"] or len(shape_of(weight)) != 2 or _is_returned(result):
        return None
    if not all(_is_cast_weight(each) and each.dtype == result.dtype for each in (weight, *bias)):
        return None
    width, depth = _sizes(weight)
    if not width or width % _ALIGNMENT or any(shape_of(each) != (width,) for each in bias):
        return None
    # Backward saves an adapter's narrow result, which must not keep a wide one alive.
    return x, result.dtype, len(bias), 8 * width < depth


def _is_returned(value: ir.Value) -> bool:
    """The caller may write to a result, so it must share its memory with nothing else that backward reads."""
    views = (y for user in value.consumers() if traits_of(user).view for y in user.outputs)
    return (value.is_graph_output() and facts(value).order is not None) or any(map(_is_returned, views))


def _can_stack(parts: Sequence[ir.Value]) -> bool:
    return _stack_of(parts) is not None or (len(set(parts)) == len(parts) and all(map(_is_cast_weight, parts)))


def _stack_of(parts: Sequence[ir.Value]) -> ir.Value | None:
    """A layer that runs twice finds its weights stacked already."""
    split = parts[0].producer()
    return split.inputs[0] if split and operator_of(split) == "Split" and tuple(split.outputs) == parts else None


def _stacked(graph: ir.Graph, parts: Sequence[ir.Value]) -> ir.Value:
    if stack := _stack_of(parts):
        return stack
    casts: list[Any] = [part.producer() for part in parts]
    g = Builder(graph, before=next(node for node in graph if node in casts))
    stack = g.op(CASTS, *(cast.inputs[0] for cast in casts), stacked=[len(parts)], like=_joined(parts, 0))
    _replace_by_parts(g, parts, stack, 0)
    return stack


def _sizes(value: ir.Value) -> tuple[Any, ...]:
    """For the axes that are known to be numbers."""
    return shape_of(value)


def _joined(parts: Sequence[ir.Value], axis: int) -> Type:
    shape = list(shape_of(parts[0]))
    shape[axis] = sum(_sizes(part)[axis] for part in parts)
    return type_of(parts[0])._replace(shape=tuple(shape))


def _replace_by_parts(g: Builder, parts: Sequence[ir.Value], whole: ir.Value, axis: int) -> None:
    sizes = [shape_of(part)[axis] for part in parts]
    _replace(parts, g.node("Split", [whole, sizes], list(map(type_of, parts)), axis=axis))


def _replace(values: Sequence[ir.Value], node: ir.Node) -> None:
    """The outputs of `node` take over, and the nodes that made `values` go."""
    for old, new in zip(values, node.outputs, strict=True):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        facts(new).copy_from(old)
        new.name, maker = old.name, old.producer()
        assert maker and maker.graph
        maker.graph.remove(maker, safe=True)
