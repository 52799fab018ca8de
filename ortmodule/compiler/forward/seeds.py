"""On a GPU a draw is a launch, so one draw serves all the seeds of a graph."""

import collections

import onnx_ir as ir

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import HOST, INT64, Type, device_of, operator_of
from ortmodule.operators.random import SEED, SEEDS
from ortmodule.settings import Settings


def draw_seeds_together(graph: ir.Graph, _: Settings) -> None:
    by_device: dict[str, list[ir.Node]] = collections.defaultdict(list)
    for node in graph:
        if operator_of(node) == SEED and (device := device_of(node.outputs[0])) != HOST:
            by_device[device].append(node)
    for device, nodes in by_device.items():
        drawn = Builder(graph, before=nodes[0]).op(SEEDS, count=len(nodes), like=Type(INT64, (len(nodes),), device))
        for index, node in enumerate(nodes):
            node.attributes.add(ir.AttrInt64("index", index))
            node.resize_inputs(1)
            node.replace_input_with(0, drawn)
