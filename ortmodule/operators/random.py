"""Dropout. A `Seed` node draws from torch's generator, and everything after it is a pure function of that seed.

On the CPU a seed is a Python number. On a GPU it is one element of the graph's `Seeds`, which the host never sees, so
a CUDA graph draws new ones each time that it is replayed.
"""

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import Effect, facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import FLOATS, HOST, INT64, Type, is_gpu, shape_of
from ortmodule.operators.table import aten, formula, kernel, no_gradient, traits, translation
from ortmodule_kernels import generated, rng

KEEP_MASK, SEED, SEEDS = "ortmodule::KeepMask", "ortmodule::Seed", "ortmodule::Seeds"

traits("Dropout", elementwise=True)
traits(SEED, SEEDS, effect=Effect.RANDOM)


@translation(aten.dropout.default)
def _dropout(g: Builder, out: Type, x: ir.Value, rate: float, training: bool) -> ir.Value | None:
    if rate == 1 or out.dtype not in FLOATS:
        return None
    y = g.Dropout(x, g.constant(rate), g.constant(training), like=out)
    if node := y.producer():
        facts(node).traced_shape = str(shape_of(x))
    return y


def new_seed(g: Builder, device: str) -> ir.Value:
    return g.node(SEED, [], [Type(INT64, (), device if is_gpu(device) else HOST)], generator=device).outputs[0]


@kernel(SEED)
def seed(drawn: Tensor | None = None, *, generator: str, index: int = 0) -> int | Tensor:
    return int(torch.randint(2**63 - 1, (), device="cpu")) if drawn is None else drawn[index]


@kernel(SEEDS)
def seeds(*, count: int, device: torch.device) -> Tensor:
    """Every second one is left out, so that all are aligned alike and share their compiled kernels."""
    return torch.empty(2 * count, dtype=torch.int64, device=device).random_()[::2]


@kernel(KEEP_MASK)
def keep_mask(seed: Tensor | int, shape: list[int], *, rate: float, device: torch.device) -> Tensor:
    return rng.keep_mask(seed, shape, rate, device)


@formula(KEEP_MASK)
def _keep_mask_step(b: generated.Builder, node: ir.Node, seed: int) -> int:
    return b.apply("keep", seed, b.constant(rng.drop_threshold(node.attributes["rate"].as_float()), torch.int64))


no_gradient(KEEP_MASK, SEED, SEEDS)
