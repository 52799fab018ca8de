"""Dynamo's graph as a function that can take a plan's place at any call: it draws the very same random numbers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx
from torch.nn import functional

from graph_transformers.facts import facts
from ortmodule.executor.plan import Plan
from ortmodule.graph.values import inputs_of, operator_of, shape_of
from ortmodule.operators.random import SEED
from ortmodule.operators.table import bind
from ortmodule_kernels import generated, rng


def eager_twin(module: fx.GraphModule, plan: Plan) -> Callable[..., Any] | None:
    """None if there is none. A checkpoint or a Function is a subgraph, which outside a compiler is not eager's."""
    if any(isinstance(x, fx.GraphModule) for x in module.children()):
        return None
    forward = plan.nodes[: plan.yield_position]
    seeds = [node for node in forward if operator_of(node) == SEED]
    if not seeds:
        return module.forward
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    dropouts = {node: rate for node in graph.nodes if (rate := _rate_of(node))}
    if list(dropouts.values()) != list(map(_rate_of_mask, seeds)):
        return None
    calls: dict[ir.Node, fx.Node] = {}
    for node, seed in zip(dropouts, seeds):
        with graph.inserting_before(node):
            node.kwargs = {**node.kwargs, "seed": _call_of(seed, graph, calls)}
        node.target = _dropout
    return fx.GraphModule(module, graph).forward


def _call_of(node: ir.Node, graph: fx.Graph, calls: dict[ir.Node, fx.Node]) -> fx.Node:
    """The plan's own draw, as a node of `graph`."""
    if node not in calls:
        inputs = tuple(_call_of(source, graph, calls) for x in inputs_of(node) if (source := x.producer()))
        call = bind(node, fast=False)
        calls[node] = graph.call_function(call.function, inputs, call.keywords)
    return calls[node]


def _rate_of(node: fx.Node) -> Any:
    """Of a call of dropout that draws a seed. In place, it is an ATen node, which draws as eager does."""
    if node.target is not functional.dropout:
        return None
    given = inspect.signature(functional.dropout).bind(*node.args, **node.kwargs)
    given.apply_defaults()
    _, rate, training, in_place = given.args
    return training and not in_place and rate


def _rate_of_mask(seed: ir.Node) -> float | None:
    """Unless a rewrite has taken the dropout into attention, or moved a slice before it."""
    masks = seed.outputs[0].consumers()
    for mask in masks:
        is_mask = operator_of(mask) == "ortmodule::KeepMask"
        if not is_mask or facts(mask).traced_shape != str(shape_of(mask.outputs[0])):
            return None
    return masks[0].attributes.get_float("rate") if masks else None


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, seed: Any) -> Tensor:
    scale = torch.full((), 1 / (1 - p), dtype=torch.float32, device=input.device).expand(input.shape)
    (noise,) = _noise_kernel(input.device.type, isinstance(seed, Tensor))(scale, seed, rng.drop_threshold(p))
    if input.dtype == torch.float64:
        noise = noise.sign().double() / (1 - p)
    return (input * noise).to(input.dtype)


@functools.cache
def _noise_kernel(device_type: str, seed_is_tensor: bool) -> generated.Kernel:
    b = generated.Builder()
    scale, seed = (
        b.tensor(torch.float32),
        b.tensor(torch.int64, wide=False) if seed_is_tensor else b.number(torch.int64),
    )
    keep = b.apply("keep", seed, b.number(torch.int64))
    noise = generated.Output((b.apply("where", keep, scale, b.constant(0)),), torch.float32)
    return generated.kernel_for(b.finish([noise], "dropout_noise"), device_type)
