"""Layer and batch normalization. Both are computed in float32 at least, as torch does."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.sizes import product_of
from ortmodule.graph.values import FLOAT, Dim, Type, attributes_of, dtype_of, inputs_of, type_of
from ortmodule.operators.table import ATEN_ON_GPU, aten, gradient, kernel, translation


def _or_filled(g: Builder, value: ir.Value | None, x: ir.Value, shape: tuple[Dim, ...], fill: int) -> ir.Value:
    return g.full(type_of(x)._replace(shape=shape), fill) if value is None else g.cast(value, dtype_of(x))


@translation(aten.layer_norm.default)
def _layer_norm(
    g: Builder, out: Type, x: ir.Value, row: list[Any], weight: Any, bias: Any, epsilon: Any, _: bool
) -> ir.Value | None:
    x, axis = g.widen(x), -len(row)
    operands = [x, _or_filled(g, weight, x, out.shape[axis:], 1), *([g.cast(bias, dtype_of(x))] if bias else [])]
    statistic = type_of(x)._replace(shape=out.shape[:axis] + (1,) * len(row))
    stash = None if x.dtype == FLOAT else x.dtype
    types = [type_of(x), statistic, statistic]
    return g.node("LayerNormalization", operands, types, axis=axis, epsilon=epsilon, stash_type=stash).outputs[0]


@kernel("LayerNormalization")
def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    results = torch.native_layer_norm(x, x.shape[axis:], weight, bias, epsilon)
    return results[:outputs] if outputs > 1 else results[0]


@kernel("ortmodule::LayerNormalizationGrad")
def layer_norm_grad(dy: Tensor, x: Tensor, weight: Tensor, mean: Tensor, inverse_std: Tensor, *, axis: int) -> Any:
    """The gradients of the input, the weight and the bias. ATen reads only the shape of its `bias` argument."""
    statistics = mean.contiguous(), inverse_std.contiguous()
    return aten.native_layer_norm_backward(dy, x, x.shape[axis:], *statistics, weight, weight.detach(), [True] * 3)


@gradient("LayerNormalization")
def _layer_norm_gradient(g: Builder, node: ir.Node, dy: ir.Value, *statistics: None) -> Any:
    x, weight, *_ = inputs_of(node)
    operands, types = [dy, x, weight, *node.outputs[1:]], [type_of(x), type_of(weight), type_of(weight)]
    axis = node.attributes.get_int("axis", -1)
    return g.node("ortmodule::LayerNormalizationGrad", operands, types, axis=axis).outputs


ATEN_ON_GPU.add(aten.batch_norm.default)


@translation(aten.batch_norm.default)
def _batch_norm(g: Builder, out: Type, x: ir.Value, *arguments: Any) -> Any:
    *tensors, training, momentum, epsilon, _ = arguments
    if 0 in out.shape:
        return None
    wide, channels = g.widen(x), out.shape[1:2]  # the type of the statistics; `x` itself is saved as it is
    weight, bias, mean, variance = (_or_filled(g, v, wide, channels, fill) for v, fill in zip(tensors, (1, 0, 0, 1)))
    if not training:
        return g.BatchNormalization(x, weight, bias, mean, variance, epsilon=epsilon, like=x)
    # At momentum 0 the node gives the batch's own statistics. ONNX's running variance is biased, and torch's is not.
    operands, types = [x, weight, bias, mean, variance], [type_of(x), type_of(mean), type_of(mean)]
    node = g.node("BatchNormalization", operands, types, epsilon=epsilon, momentum=0.0, training_mode=1)
    y, batch_mean, batch_variance = node.outputs
    count = g.cast(g.size(product_of(out.shape[:1] + out.shape[2:])), dtype_of(wide))
    unbiased = g.Mul(batch_variance, g.Div(count, g.Sub(count, 1)))
    updates = [
        g.op("ortmodule::StopGradient", g.Add(g.Mul(old, 1 - momentum), g.Mul(new, momentum)))
        for given, old, new in zip(tensors[2:], (mean, variance), (batch_mean, unbiased))
        if given is not None
    ]
    return [y, *updates]


@kernel("BatchNormalization")
def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:
    if not training_mode:
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, epsilon, True)
    new_mean, unbiased = mean.new_zeros(mean.shape), mean.new_zeros(mean.shape)
    y = torch.batch_norm(x, weight.contiguous(), bias.contiguous(), new_mean, unbiased, True, 1.0, epsilon, True)
    new_variance = unbiased * (1 - x.shape[1] / x.numel())
    if momentum:
        return y, new_mean.lerp(mean, momentum), new_variance.lerp(variance, momentum)
    return y, new_mean, new_variance


@kernel("ortmodule::BatchNormalizationGrad")
def batch_norm_grad(
    dy: Tensor, x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float, training_mode: int
) -> Any:
    statistics = (None, None, mean, (variance + epsilon).rsqrt()) if training_mode else (mean, variance, None, None)
    return aten.native_batch_norm_backward(
        dy, x, weight.contiguous(), *statistics, bool(training_mode), epsilon, [True] * 3
    )


@gradient("BatchNormalization")
def _batch_norm_gradient(g: Builder, node: ir.Node, dy: ir.Value, *statistics: None) -> Any:
    x, weight, _, *running = inputs_of(node)
    attributes = {"epsilon": 1e-5, "training_mode": 0} | attributes_of(node)
    if attributes.pop("momentum", 0.9) != 0 and attributes["training_mode"]:
        raise NotImplementedError("BatchNormalization is differentiated at momentum 0 only")
    operands = [dy, x, weight, *(node.outputs[1:] if attributes["training_mode"] else running)]
    types = [type_of(x), type_of(weight), type_of(weight)]
    return g.node("ortmodule::BatchNormalizationGrad", operands, types, **attributes).outputs
