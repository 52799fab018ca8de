"""On the CPU, takes batch, group and instance normalization apart for generated kernels."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from graph_transformers.inference import constant_of
from ortmodule.compiler.forward.images import is_contested, replace
from ortmodule.compiler.fusion.roles import can_fuse, generates_kernels
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import (
    FLOAT,
    Type,
    device_of,
    dtype_of,
    inputs_of,
    operator_of,
    rank_of,
    shape_of,
    source_of,
    type_of,
)
from ortmodule.operators.aten import aten_name
from ortmodule.operators.channels import NORMALIZATION, STATISTICS
from ortmodule.settings import Settings


def open_norms(graph: ir.Graph, settings: Settings) -> Iterator[str]:
    """Batch and group normalization become nodes whose gradient is mostly elementwise."""
    for node in graph:
        rewrite = _NORMS.get(aten_name(node) or operator_of(node))
        if rewrite and _can_open(node, settings) and (results := rewrite(Builder.beside(node), node, *node.inputs)):
            replace(node, results)
            yield "norm_in_parts"


def split_norms(graph: ir.Graph, settings: Settings) -> None:
    """Once it has its gradient, a normalization is its statistics and elementwise work, which backward may repeat."""
    for node in graph:
        if operator_of(node) == NORMALIZATION:
            g, types = Builder.beside(node), list(map(type_of, node.outputs[1:]))
            mean, variance, scale, shift = g.node(STATISTICS, node.inputs, types, **node.attributes).outputs
            replace(node, [_scaled(g, inputs_of(node)[0], mean, scale, shift), mean, variance, scale, shift])
        elif operator_of(node) == "BatchNormalization" and len(node.outputs) == 1 and _can_open(node, settings):
            g, (x, weight, bias, mean, variance) = Builder.beside(node), inputs_of(node)
            scale = g.Div(weight, g.Sqrt(g.Add(variance, node.attributes.get_float("epsilon", 1e-5)), like=variance))
            replace(node, [_scaled(g, x, *(g.reshape(v, _by_channel(x, 1).shape) for v in (mean, scale, bias)))])


def _can_open(node: ir.Node, settings: Settings) -> bool:
    x = inputs_of(node)[0]
    return generates_kernels(settings) and not is_contested(node) and device_of(x) == "cpu" and can_fuse(x)


def _batch_norm(g: Builder, node: ir.Node, x: ir.Value, weight: ir.Value, bias: ir.Value, *_: ir.Value) -> Any:
    if not node.attributes.get_int("training_mode") or node.attributes.get_float("momentum", 0.9) != 0:
        return None
    *operands, groups = _of_instances(g, x, weight, bias) or (x, weight, bias, 0)
    y, mean, variance, *_rest = _normalize(g, operands, groups, node.attributes.get_float("epsilon", 1e-5))
    for reader in node.outputs[0].consumers() if groups else ():
        if operator_of(reader) == "Reshape" and shape_of(reader.outputs[0]) == shape_of(y):
            replace(reader, [g.Identity(y, like=y)])
    return [g.reshape(new, shape_of(old)) for old, new in zip(node.outputs, (y, mean, variance))]


def _of_instances(g: Builder, x: ir.Value, *vectors: ir.Value) -> Any:
    """Torch writes an instance norm as the batch norm of one sample with the channels of all. It is a group norm."""
    images = source_of(x, "Reshape")
    if images is None or rank_of(x) < 3 or (1, *shape_of(images)[2:]) != shape_of(x)[:1] + shape_of(x)[2:]:
        return None
    channels = shape_of(images)[1]
    weight, bias = (_repeated_part(g, vector, channels) for vector in vectors)
    return (images, weight, bias, channels) if weight and bias and isinstance(channels, int) else None


def _repeated_part(g: Builder, vector: ir.Value, size: Any) -> ir.Value | None:
    vector = source_of(vector, "Cast") or vector
    if (source := vector.producer()) is None:
        return None
    part = inputs_of(source)[0]
    if aten_name(source) == "repeat" and shape_of(part) == (size,):
        return g.cast(part, FLOAT)
    return g.expand(g.cast(part, FLOAT), (size,)) if operator_of(source) == "Expand" and not rank_of(part) else None


def _group_norm(g: Builder, node: ir.Node, x: ir.Value, *arguments: ir.Value | None) -> Any:
    groups, weight, bias, epsilon, _ = arguments
    if (count := constant_of(groups)) is None or (small := constant_of(epsilon)) is None:
        return None
    vector = Type(FLOAT, shape_of(x)[1:2], "cpu")
    vectors = [g.cast(given, FLOAT) if given else g.full(vector, fill) for given, fill in ((weight, 1), (bias, 0))]
    return _normalize(g, [x, *vectors], int(count), float(small))


_NORMS: dict[str, Any] = {"BatchNormalization": _batch_norm, "group_norm": _group_norm}


def _normalize(g: Builder, operands: Sequence[ir.Value], groups: int, epsilon: float) -> Any:
    x = operands[0]
    types = [type_of(x), *[_by_channel(x, shape_of(x)[0] if groups else 1)] * 4]
    return g.node(NORMALIZATION, operands, types, groups=groups, epsilon=epsilon).outputs


def _by_channel(x: ir.Value, samples: Any) -> Type:
    return Type(FLOAT, (samples, shape_of(x)[1], *[1] * (rank_of(x) - 2)), "cpu")


def _scaled(g: Builder, x: ir.Value, mean: ir.Value, scale: ir.Value, shift: ir.Value) -> ir.Value:
    return g.cast(g.Add(g.Mul(g.Sub(g.widen(x), mean), scale), shift), dtype_of(x))
