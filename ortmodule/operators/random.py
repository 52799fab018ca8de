"""Dropout. A `Seed` node draws from torch's generator, and everything after it is a pure function of that seed."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import Effect, facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import (
    FLOATS,
    HOST,
    INT64,
    Type,
    shape_of,
)
from ortmodule.operators.table import aten, formula, kernel, no_gradient, traits, translation
from ortmodule_kernels import generated, rng

KEEP_MASK = "ortmodule::KeepMask"

traits("Dropout", elementwise=True)
traits("ortmodule::Seed", effect=Effect.RANDOM)


@translation(aten.dropout.default)
def _dropout(g: Builder, out: Type, x: ir.Value, rate: float, training: bool) -> ir.Value | None:
    if rate == 1 or out.dtype not in FLOATS:
        return None
    y = g.Dropout(x, g.constant(rate), g.constant(training), like=out)
    if node := y.producer():
        facts(node).traced_shape = str(shape_of(x))
    return y


def new_seed(g: Builder, device: str) -> ir.Value:
    return g.node("ortmodule::Seed", [], [Type(INT64, (), HOST)], generator=device).outputs[0]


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


@kernel(KEEP_MASK)
def keep_mask(seed: int, shape: list[int], *, rate: float, device: torch.device) -> Tensor:
    return rng.keep_mask(seed, shape, rate, device)


@formula(KEEP_MASK)
def _keep_mask_step(b: generated.Builder, node: ir.Node, seed: int) -> int:
    return b.apply("keep", seed, b.constant(rng.drop_threshold(node.attributes["rate"].as_float()), torch.int64))


no_gradient(KEEP_MASK)
