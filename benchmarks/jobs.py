"""Both sets of workloads in one form, at any depth."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import field
import workloads
from torch import Tensor, nn

ALL_WORKLOADS = workloads.WORKLOADS | field.WORKLOADS
_STACKS = ("layer", "layers", "h", "block")


def own_loss(net: Callable[..., Any], batch: dict[str, Tensor]) -> Tensor:
    return net(**batch)["loss"]


class Job(NamedTuple):
    model: nn.Module
    batch: Callable[[int], dict[str, Tensor]]
    loss: Callable[[Callable[..., Any], dict[str, Tensor]], Tensor] = own_loss


def job(workload: str, depth: int | None = None) -> Job:
    """`depth` is the number of blocks in each stack of a Transformer. Other models keep theirs."""
    made = Job(*ALL_WORKLOADS[workload]())
    for module in list(made.model.modules()) if depth else ():
        for name in _STACKS:
            blocks = module._modules.get(name)
            if isinstance(blocks, nn.ModuleList) and len({type(block) for block in blocks}) == 1:
                del blocks[depth:]
                blocks.extend(copy.deepcopy(blocks[-1]) for _ in range(depth - len(blocks)))
                if hasattr(module, "config"):
                    module.config.num_hidden_layers = depth
    made.model.train()
    return made
