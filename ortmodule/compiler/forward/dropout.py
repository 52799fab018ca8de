"""A dropout becomes a pure function of a seed, so that it can be fused and computed again."""

import onnx_ir as ir

from graph_transformers.inference import constant_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import BOOL, Type, device_of, dtype_of, inputs_of, operator_of, shape_of
from ortmodule.operators.random import new_seed
from ortmodule.settings import Settings


def seed_dropouts(graph: ir.Graph, _: Settings) -> None:
    """Turn each Dropout that the rules left into a product with a seeded mask."""
    for node in graph:
        if operator_of(node) != "Dropout":
            continue
        g, (x, *options) = Builder.beside(node), inputs_of(node)
        rate, training = ([constant_of(option) for option in options] + [None, None])[:2]
        y = x
        if training and rate:
            mask = Type(BOOL, shape_of(x), device_of(x))
            keep = g.op("ortmodule::KeepMask", new_seed(g, mask.device), mask.shape, rate=float(rate), like=mask)
            wide = g.widen(x)
            y = g.cast(g.Mul(wide, g.Where(keep, g.constant(1 / (1 - rate), dtype_of(wide)), 0)), dtype_of(x))
        node.outputs[0].replace_all_uses_with(y)
        graph.remove(node, safe=True)
