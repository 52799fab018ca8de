"""Prepares convolutional networks for the CPU's kernels."""

import json
import re
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import (
    FLOAT,
    HALVES,
    device_of,
    inputs_of,
    operator_of,
    rank_of,
    shape_of,
    type_of,
)
from ortmodule.operators import contests
from ortmodule.operators.aten import aten_name
from ortmodule.operators.pooling import MAX_POOL_WITH_PLACES
from ortmodule.operators.resampling import RESAMPLE, method_of
from ortmodule.settings import Settings
from ortmodule_kernels.convolution.resample import LONGEST_SIDE

_HAS_CORNERS = re.compile("relu|max(?<!softmax)|min|abs|cl[ia]m?p|less|greater|hard|threshold|round|floor|sign|topk")


def keep_places_of_maxima(graph: ir.Graph, _: Settings) -> None:
    for node in graph:
        if operator_of(node) == "MaxPool" and not is_contested(node):
            g, y = Builder.beside(node), type_of(node.outputs[0])
            types = [y, y._replace(dtype=ir.DataType.INT32)]
            replace(node, g.node(MAX_POOL_WITH_PLACES, node.inputs, types, **node.attributes).outputs)


def find_resampling(graph: ir.Graph, _: Settings) -> Iterator[str]:
    for node in graph:
        if (method := method_of(node)) and not is_contested(node):
            g, x, y = Builder.beside(node), inputs_of(node)[0], node.outputs[0]
            is_small = all(side <= LONGEST_SIDE for side in shape_of(x)[2:] + shape_of(y)[2:] if isinstance(side, int))
            if rank_of(x) == 4 and device_of(x) == "cpu" and x.dtype in (FLOAT, *HALVES) and is_small:
                replace(node, [g.op(RESAMPLE, x, shape_of(y)[2:], method=json.dumps(method), like=y)])
                yield "resample"


def mark_smooth_convolutions(graph: ir.Graph, _: Settings) -> None:
    """Behind a corner such as a ReLU's, a last bit can decide between two gradients."""
    sensitive: set[ir.Value] = set()
    for node in reversed(graph):
        if not sensitive.isdisjoint(node.outputs) or _HAS_CORNERS.search((aten_name(node) or node.op_type).lower()):
            sensitive.update(inputs_of(node))
        elif node.op_type == "Conv":
            facts(node).smooth = True


def is_contested(node: ir.Node) -> bool:
    """Whether the user has a kernel for it or for its gradient."""
    return operator_of(node) in contests.CANDIDATES or f"ortmodule::{node.op_type}Grad" in contests.CANDIDATES


def replace(node: ir.Node, results: Sequence[ir.Value]) -> None:
    """The first `results` take over the readers, names and facts of its outputs."""
    for old, new in zip(node.outputs, results):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, old.name = old.name, None
        facts(new).copy_from(old)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
