"""Prepares convolutional networks for the CPU's kernels."""

import re
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.inference import constant_of
from graph_transformers.passes import remove_dead_nodes
from ortmodule.compiler.fusion.roles import can_fuse, generates_kernels
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import FLOAT, Type, device_of, dtype_of, inputs_of, operator_of, rank_of, shape_of, type_of
from ortmodule.operators import contests
from ortmodule.operators.aten import aten_name
from ortmodule.operators.channels import NORMALIZATION, STATISTICS
from ortmodule.settings import Settings

_HAS_CORNERS = re.compile("relu|max(?<!softmax)|min|abs|cl[ia]m?p|less|greater|hard|threshold|round|floor|sign|topk")


def open_norms(graph: ir.Graph, settings: Settings) -> Iterator[str]:
    """Batch and group normalization become nodes whose gradient is mostly elementwise."""
    for node in graph if generates_kernels(settings) else ():
        name, operator = aten_name(node) or operator_of(node), operator_of(node)
        if name not in _NORMS or not contests.CANDIDATES.keys().isdisjoint([operator, f"ortmodule::{operator}Grad"]):
            continue
        if device_of(x := inputs_of(node)[0]) == "cpu" and can_fuse(x):
            g = Builder.beside(node)
            if results := _NORMS[name](g, node, *node.inputs):
                for old, new in zip(node.outputs, results):
                    _replace(old, new)
                graph.remove(node, safe=True)
                yield "norm_in_parts"


def split_norms(graph: ir.Graph, _: Settings) -> None:
    """Once it has its gradient, a normalization is its statistics and elementwise work, which backward may repeat."""
    for node in graph:
        if operator_of(node) == NORMALIZATION:
            g, (y, *old) = Builder.beside(node), node.outputs
            new = g.node(STATISTICS, node.inputs, list(map(type_of, old)), **node.attributes).outputs
            mean, _variance, scale, shift = new
            for before, after in zip([y, *old], [_scaled(g, inputs_of(node)[0], mean, scale, shift), *new]):
                _replace(before, after)
            graph.remove(node, safe=True)
    remove_dead_nodes(graph)


def mark_smooth_convolutions(graph: ir.Graph, _: Settings) -> None:
    """Behind a corner such as a ReLU's, a last bit can decide between two gradients."""
    sensitive: set[ir.Value] = set()
    for node in reversed(graph):
        if not sensitive.isdisjoint(node.outputs) or _HAS_CORNERS.search((aten_name(node) or node.op_type).lower()):
            sensitive.update(inputs_of(node))
        elif node.op_type == "Conv":
            facts(node).smooth = True


def _batch_norm(g: Builder, node: ir.Node, x: ir.Value, weight: ir.Value, bias: ir.Value, *running: ir.Value) -> Any:
    epsilon, (mean, variance) = node.attributes.get_float("epsilon", 1e-5), running
    if not node.attributes.get_int("training_mode"):
        scale = g.Div(weight, g.Sqrt(g.Add(variance, epsilon), like=variance))
        return [_scaled(g, x, *(g.reshape(each, _by_channel(x, 1).shape) for each in (mean, scale, bias)))]
    if node.attributes.get_float("momentum", 0.9):
        return None
    y, *statistics = _normalize(g, x, weight, bias, 0, epsilon)
    return [y, *(g.reshape(each, shape_of(mean)) for each in statistics)]


def _group_norm(g: Builder, node: ir.Node, x: ir.Value, *arguments: ir.Value | None) -> Any:
    groups, weight, bias, epsilon, _ = arguments
    if (count := constant_of(groups)) is None or (small := constant_of(epsilon)) is None:
        return None
    vector = Type(FLOAT, shape_of(x)[1:2], "cpu")
    weight, bias = g.cast(weight, FLOAT) if weight else g.full(vector, 1), g.cast(bias, FLOAT) if bias else g.full(vector, 0)
    return _normalize(g, x, weight, bias, int(count), float(small))


_NORMS: dict[str, Any] = {"BatchNormalization": _batch_norm, "group_norm": _group_norm}


def _normalize(g: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value, groups: int, epsilon: float) -> Any:
    types = [type_of(x), *[_by_channel(x, shape_of(x)[0] if groups else 1)] * 4]
    return g.node(NORMALIZATION, [x, weight, bias], types, groups=groups, epsilon=epsilon).outputs


def _by_channel(x: ir.Value, samples: Any) -> Type:
    return Type(FLOAT, (samples, shape_of(x)[1], *[1] * (rank_of(x) - 2)), "cpu")


def _scaled(g: Builder, x: ir.Value, mean: ir.Value, scale: ir.Value, shift: ir.Value) -> ir.Value:
    return g.cast(g.Add(g.Mul(g.Sub(g.widen(x), mean), scale), shift), dtype_of(x))


def _replace(old: ir.Value, new: ir.Value) -> None:
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    new.name, old.name = old.name, None
    facts(new).copy_from(old)
