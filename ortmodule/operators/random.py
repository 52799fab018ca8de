"""Dropout. A `Seed` node draws from torch's generator, and everything after it is a pure function of that seed."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.inference import constant_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import (
    BOOL,
    FLOATS,
    HOST,
    INT64,
    Type,
    device_of,
    dtype_of,
    inputs_of,
    operator_of,
    shape_of,
)
from ortmodule.operators.table import aten, kernel, no_gradient, translation
from ortmodule_kernels import rng

TRACED_SHAPE = "traced_shape"  # on a dropout and its mask. A rewrite that gives it another shape changes the mask.


@translation(aten.dropout.default)
def _dropout(g: Builder, out: Type, x: ir.Value, rate: float, training: bool) -> ir.Value | None:
    if rate == 1 or out.dtype not in FLOATS:
        return None
    y = g.Dropout(x, g.constant(rate), g.constant(training), like=out)
    if node := y.producer():
        node.metadata_props[TRACED_SHAPE] = str(shape_of(x))
    return y


def new_seed(g: Builder, device: str) -> ir.Value:
    node = g.node("ortmodule::Seed", [], [Type(INT64, (), HOST)], generator=device)
    node.metadata_props["effect"] = "random"
    return node.outputs[0]


def seed_dropouts(graph: ir.Graph) -> None:
    """Turn each Dropout that the rules left into a product with a seeded mask."""
    for node in graph:
        if operator_of(node) != "Dropout":
            continue
        g, (x, *options) = Builder(graph, before=node), inputs_of(node)
        g.metadata = dict(node.metadata_props)
        rate, training = ([constant_of(option) for option in options] + [None, None])[:2]
        y = x
        if training and rate:
            mask = Type(BOOL, shape_of(x), device_of(x))
            keep = g.op("ortmodule::KeepMask", new_seed(g, mask.device), mask.shape, rate=float(rate), like=mask)
            wide = g.widen(x)
            y = g.cast(g.Mul(wide, g.Where(keep, g.constant(1 / (1 - rate), dtype_of(wide)), 0)), dtype_of(x))
        node.outputs[0].replace_all_uses_with(y)
        graph.remove(node, safe=True)


@kernel("ortmodule::Seed")
def seed(*, generator: str) -> int:
    device = torch.device(generator)
    if device.type != "cuda":
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    # Advancing the offset on the host draws from the GPU's generator without waiting for the GPU.
    state: Any = torch.cuda.default_generators[device.index]
    offset = state.get_offset()
    state.set_offset(offset + 4)
    return (state.initial_seed() * 0x9E3779B97F4A7C15 + offset * 0xBF58476D1CE4E5B9) % 2**63


@kernel("ortmodule::KeepMask")
def keep_mask(seed: int, shape: list[int], *, rate: float, device: torch.device) -> Tensor:
    return rng.keep_mask(seed, shape, rate, device)


no_gradient("ortmodule::KeepMask")
