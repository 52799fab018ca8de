"""What each layer does to its own small buffers is done for all layers at once."""

import collections
from collections.abc import Iterator

import onnx_ir as ir

from graph_transformers.inference import constant_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import HOST, INT64, device_of, inputs_of, is_gpu, operator_of, shape_of, type_of
from ortmodule.operators.aten import aten_name
from ortmodule.operators.many import ADD_TO_ALL, COPY_ALL
from ortmodule.settings import Settings


def batch_buffer_updates(graph: ir.Graph, _: Settings) -> None:
    _copy_statistics_together(graph)
    _count_together(graph)


def _count_together(graph: ir.Graph) -> None:
    counters = collections.defaultdict(list)
    for node in graph:
        if (step := _counter_step(node)) is not None:
            counters[device_of(node.outputs[0]), step].append(node)
    for (_, step), nodes in counters.items():
        if len(nodes) > 1:
            operands, types = [node.inputs[0] for node in nodes], [type_of(node.outputs[0]) for node in nodes]
            for node, new in zip(
                nodes, Builder.beside(nodes[0]).node(ADD_TO_ALL, operands, types, number=step).outputs
            ):
                node.outputs[0].replace_all_uses_with(new, replace_graph_outputs=True)
            graph.remove(nodes, safe=True)


def _copy_statistics_together(graph: ir.Graph) -> None:
    """An ATen node would copy each input that it changes by itself."""
    uses = list(_running_statistics(graph))
    if len(uses) < 2:
        return
    originals = [value for _, _, value in uses]
    copies = Builder.beside(uses[0][0]).node(COPY_ALL, originals, list(map(type_of, originals))).outputs
    for (node, index, _), copy in zip(uses, copies):
        node.replace_input_with(index, copy)
        node.attributes.add(ir.AttrInt64s("copied_args", [*node.attributes.get_ints("copied_args", ()), index]))


def _running_statistics(graph: ir.Graph) -> Iterator[tuple[ir.Node, int, ir.Value]]:
    for node in graph:
        for index in node.attributes.get_ints("written_args", ()) if aten_name(node) == "batch_norm" else ():
            if (value := node.inputs[index]) is not None and _is_input_on_gpu(value):
                yield node, index, value


def _counter_step(node: ir.Node) -> int | None:
    """The constant that `node` adds to an integer, if that is all it does."""
    if operator_of(node) != "Add" or node.outputs[0].dtype != INT64 or shape_of(node.outputs[0]):
        return None
    counter, step = inputs_of(node)
    is_buffer = counter.is_graph_input() and device_of(counter) != HOST
    return int(known) if is_buffer and (known := constant_of(step)) is not None else None


def _is_input_on_gpu(value: ir.Value) -> bool:
    return value.is_graph_input() and is_gpu(device_of(value))
