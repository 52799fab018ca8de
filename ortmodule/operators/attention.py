"""Attention. `scaled_dot_product_attention` is spelled out like any other, and the rules find them all alike."""

import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import (
    BOOL,
    DOUBLE,
    FLOAT,
    FLOATS,
    Dim,
    Type,
    attributes_of,
    device_of,
    dtype_of,
    rank_of,
    shape_of,
    type_of,
)
from ortmodule.operators.autograd import Recording
from ortmodule.operators.matmul import flip, product
from ortmodule.operators.table import Call, Wants, aten, binder, gradient, traits, translation
from ortmodule_kernels import attention

# (q, k, v, bias, keep, seed, queries, M, keys, N) -> (out, stats); the attributes are the kernels' Options.
# With `queries` or `keys`, which are tables of spans, that side is packed from sequences of the length M or N.
ATTENTION = "ortmodule::Attention"
STACKED_GRAD = "ortmodule::StackedAttentionGrad"  # as AttentionGrad, with dq, dk and dv along a new first axis
INPUTS = [Wants.TENSOR] * 5 + [Wants.EITHER] + [Wants.TENSOR, Wants.PYTHON] * 2


def _flops(inputs: tuple[Any, ...], products_by_q: int, products_by_v: int) -> int:
    (q, k, v, *_), counts = inputs, {side: spans.table[:, 2] for side, spans in _spans(inputs).items()}
    pairs = counts.get("queries", q.shape[2]) * counts.get("keys", k.shape[2])
    scores = q.shape[1] * (int(pairs.sum()) if counts else len(q) * pairs)
    return 2 * scores * (products_by_q * q.shape[-1] + products_by_v * v.shape[-1])


traits(ATTENTION, flops=lambda node, y, *inputs: _flops(inputs, 1, 1))
traits(f"{ATTENTION}Grad", STACKED_GRAD, flops=lambda node, dq, dy, y, stats, *inputs: _flops(inputs, 3, 2))


@translation(aten.scaled_dot_product_attention.default)
def _scaled_dot_product_attention(
    g: Builder, out: Type, q: ir.Value, k: ir.Value, v: ir.Value, mask: ir.Value | None, *options: Any
) -> ir.Value | None:
    rate, is_causal, scale, enable_gqa = options
    if out.dtype not in FLOATS or isinstance(rate, ir.Value) or rate >= 1 or 0 in (*shape_of(q), *shape_of(k)):
        return None
    v = g.reshape(v, (*shape_of(v)[:-2], shape_of(k)[-2], shape_of(v)[-1]))  # the two lengths may have two symbols
    if enable_gqa:
        if not all(rank_of(x) > 2 and isinstance(shape_of(x)[-3], int) for x in (q, k, v)):
            return None
        k, v = (_repeat_heads(g, x, shape_of(q)[-3]) for x in (k, v))
    scores = product(g, g.widen(q), g.widen(flip(g, k)))
    if scale is None:
        width = shape_of(q)[-1]
        scale = width**-0.5 if isinstance(width, int) else g.Pow(g.cast(g.size(width), DOUBLE), -0.5)
    scores = g.Mul(scores, g.cast(scale, dtype_of(scores)))
    if mask is not None:
        scores = (
            g.Where(mask, scores, -math.inf) if mask.dtype == BOOL else g.Add(scores, g.cast(mask, dtype_of(scores)))
        )
    if is_causal:
        everything = g.full(Type(BOOL, shape_of(scores)[-2:], out.device), True)
        scores = g.Where(g.Trilu(everything, upper=0, like=everything), scores, -math.inf)
    empty = g.Equal(g.reduce("ReduceMax", scores, [rank_of(scores) - 1], keepdims=True), -math.inf)
    weights = g.Where(empty, 0, g.Softmax(g.Where(empty, 0, scores), axis=-1, like=scores))
    if rate:
        weights = g.Dropout(weights, g.constant(rate), g.constant(True), like=weights)
    return product(g, g.cast(weights, out.dtype), v)


def _repeat_heads(g: Builder, x: ir.Value, heads: Any) -> ir.Value:
    *batch, groups, length, width = shape_of(x)
    if groups == heads:
        return x
    single: tuple[Dim, ...] = (*batch, groups, 1, length, width)
    repeated = g.expand(g.reshape(x, single), (*batch, groups, heads // groups, length, width))
    return g.reshape(repeated, (*batch, heads, length, width))


def options_of(node: ir.Node) -> attention.Options:
    given = attributes_of(node)
    flags = {name: bool(given[name]) for name in ("causal", "nan_rows", "use_efficient", "use_flash") if name in given}
    return attention.Options(**given | flags)


def _operands(inputs: tuple[Any, ...]) -> tuple[Any, Any, Any, Any, Any, attention.Seed]:
    """q, k, v, bias, keep and the seed, with those that a node leaves out."""
    q, k, v, bias, keep, seed, *_ = inputs + (None,) * 3
    return q, k, v, bias, keep, 0 if seed is None else seed


def _spans(inputs: tuple[Any, ...]) -> dict[str, Any]:
    sides = zip(("queries", "keys"), inputs[6::2], inputs[7::2])
    return {side: attention.Spans(table, length) for side, table, length in sides if table is not None}


@binder(ATTENTION)
def _bind(node: ir.Node) -> Call:
    options, has_stats = options_of(node), len(node.outputs) > 1

    def differentiable_attention(*inputs: Any) -> Any:
        out = attention.differentiable(*_operands(inputs), options, **_spans(inputs))
        return (out, out.new_empty(0)) if has_stats else out  # only the fast gradient reads the stats

    return Call(differentiable_attention, INPUTS[: len(node.inputs)])


@binder(ATTENTION, fast=True)
def _bind_fast(node: ir.Node) -> Call:
    options, has_stats = options_of(node), len(node.outputs) > 1

    def fused_attention(*inputs: Any) -> Any:
        results = attention.forward(*_operands(inputs), options, **_spans(inputs))
        return results if has_stats else results[0]

    return Call(fused_attention, INPUTS[: len(node.inputs)])


@gradient(ATTENTION)
def _gradient(g: Builder, node: ir.Node, dy: ir.Value) -> Any:
    node.resize_outputs(2)
    out, stats = node.outputs
    stats.name, stats.shape = f"{out.name}_stats", ir.Shape([*shape_of(out)[:3], 2])
    stats.dtype, facts(stats).device = DOUBLE if out.dtype == DOUBLE else FLOAT, device_of(out)
    q, k, v, bias, *_ = node.inputs
    wanted: list[Any] = [q, k, v, bias] if bias is not None and facts(bias).requires_grad else [q, k, v]
    operands = [g.cast(dy, dtype_of(out)), out, stats, *node.inputs]
    return g.node(f"{ATTENTION}Grad", operands, list(map(type_of, wanted)), **attributes_of(node)).outputs


@binder(f"{ATTENTION}Grad")
def _bind_gradient(node: ir.Node) -> Call:
    options, wanted = options_of(node), range(len(node.outputs))

    def call(*inputs: Any) -> list[Tensor]:
        return [attention.differentiable(*_operands(inputs), options, **_spans(inputs))]

    def differentiable_attention_grad(dy: Tensor, out: Tensor, stats: Tensor, *inputs: Any) -> Any:
        _, recording = Recording.run(call, inputs, wanted, detach=not torch.is_grad_enabled())
        return recording.gradients([dy])

    return Call(differentiable_attention_grad, [Wants.TENSOR] * 3 + INPUTS[: len(node.inputs) - 3])


@binder(f"{ATTENTION}Grad", fast=True)
def _bind_fast_gradient(node: ir.Node) -> Call:
    options, count = options_of(node), len(node.outputs)

    def fused_attention_grad(dy: Tensor, out: Tensor, stats: Tensor, *inputs: Any) -> Any:
        q, k, v, bias, keep, seed = _operands(inputs)
        given = dy, q, k, v, bias, keep, out, stats, seed, options, count == 4
        return attention.backward(*given, **_spans(inputs))[:count]

    return Call(fused_attention_grad, [Wants.TENSOR] * 3 + INPUTS[: len(node.inputs) - 3])


@binder(STACKED_GRAD)
def _bind_stacked_gradient(node: ir.Node) -> Call:
    options, has_dbias = options_of(node), len(node.outputs) == 2

    def stacked_attention_grad(dy: Tensor, out: Tensor, stats: Tensor, *inputs: Any) -> Any:
        q, k, v, bias, keep, seed = _operands(inputs)
        given = dy, q, k, v, bias, keep, out, stats, seed, options, has_dbias
        stack = attention.empty_stack(q, k)
        *_, dbias = attention.backward(*given, **_spans(inputs), stack=stack)
        return (stack, dbias) if has_dbias else stack

    return Call(stacked_attention_grad, [Wants.TENSOR] * 3 + INPUTS[: len(node.inputs) - 3])
