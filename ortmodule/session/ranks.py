"""What one wrapper does so that its rank and the others stay in step, whichever of them runs graphs."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ortmodule.executor.plan import Plan
from ortmodule.private import dtensor
from ortmodule.settings import Settings


class Ranks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._has_hooked = False
        # Other ranks then hold copies of some activations, which stay equal only on the same masks and kernels.
        self.share_work = False

    def note_graph(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
        self.share_work = self.share_work or dtensor.communicates(module, inputs)

    def agree_on_kernels(self, plans: Sequence[Plan]) -> None:
        for plan in plans if self.share_work and self._settings.enable_tuning is None else ():
            plan.tuning = False

    def note_eager_work(self, module: nn.Module | None) -> None:
        """Eager gives a sharded table a whole gradient, and a graph a shard. Clipping would tell them apart."""
        if module is None or self._has_hooked:
            return
        self._has_hooked = True
        for weight in nn.Module.parameters(module):
            if type(weight) is dtensor.DTensor and weight.requires_grad:
                weight.register_hook(functools.partial(_as_shard, dtensor.spec_of(weight).placements))


def _as_shard(placements: Sequence[Any], gradient: Any) -> Any:
    """This takes no communication."""
    if gradient is None:
        return None
    pairs = zip(placements, gradient.placements)
    wanted = tuple(own if own.is_shard() and found.is_replicate() else found for own, found in pairs)
    return gradient if wanted == gradient.placements else gradient.redistribute(placements=wanted)
