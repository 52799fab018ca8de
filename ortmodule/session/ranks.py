"""What one wrapper does so that its rank and the others stay in step, whichever of them runs graphs."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from graph_transformers.facts import Role, facts
from ortmodule.capture.layouts import GradientLayouts
from ortmodule.executor.arrivals import Gates
from ortmodule.executor.plan import Plan
from ortmodule.executor.steps import TrainingStep
from ortmodule.fallback import Cause
from ortmodule.private import dtensor, internals
from ortmodule.private.hooks import has_accumulation_hook
from ortmodule.session.aside.contest import Runner
from ortmodule.settings import Settings


class Ranks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._has_shards: bool | None = None  # among the weights, once there has been eager work
        # Other ranks then hold copies of some activations, which stay equal only on the same masks and kernels.
        self.share_work = False

    def note_graph(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
        self.share_work = self.share_work or dtensor.communicates(module, inputs)

    def agree_on_kernels(self, plans: Sequence[Plan]) -> None:
        for plan in plans if self.share_work and self._settings.enable_tuning is None else ():
            plan.tuning = False

    def finish_call(self, module: nn.Module | None, result: Any, first_node: int, has_eager_work: bool) -> None:
        """`first_node` is the number of the first autograd node that the call may have made."""
        if not (dtensor.has_peers() and torch.is_grad_enabled()):
            return
        weights = [] if module is None else [x for x in nn.Module.parameters(module) if x.requires_grad]
        internals.accumulate_in_order(filter(has_accumulation_hook, weights))
        if has_eager_work and self._has_shards is None:
            shards = [x for x in weights if type(x) is dtensor.DTensor]
            self._has_shards = bool(shards)
            for weight in shards:
                weight.register_hook(functools.partial(_as_shard, dtensor.spec_of(weight).placements))
        if has_eager_work and (self._has_shards or self.share_work):
            roots = [x.grad_fn for x in internals.leaves(result) if isinstance(x, torch.Tensor)]
            for node in internals.nodes_behind(roots, since=first_node):
                if not (internals.is_custom_node(node) or dtensor.passes_sums_on(node)):
                    node.register_prehook(_summed)


def in_eagers_order(run: Runner, in_eager: Runner, step: TrainingStep, layouts: GradientLayouts) -> Runner:
    """`run`, with gates from the first call in which a weight has a hook."""

    @functools.cache
    def gated() -> Runner:
        weights = [index for index, x in enumerate(step.plan.graph.inputs) if facts(x).role is Role.PARAMETER]
        try:
            readers = layouts.first_readers(weights)
        except Exception:
            return in_eager
        step.gates = Gates([runner.stage for runner in step.stages], readers)
        return run

    def call(*arguments: Any) -> Any:
        if not any(map(has_accumulation_hook, arguments)):
            return run(*arguments)
        if layouts.makers is None:
            layouts.observe(arguments)
        return gated()(*arguments)

    return call


def refuse_to_go_alone(cause: Cause, hidden_move: str, *_: Any) -> None:
    raise cause.error(
        f"this rank cannot fall back to eager: {cause}. An operator at {hidden_move} redistributes a DTensor by itself,"
        " so eager's collectives would not match those of the other ranks. Call `redistribute` before that operator."
    )


def _summed(gradients: Sequence[Any]) -> Any:
    """A graph takes a pending sum before any operator but a view or a cast. Left alone, eager may put it off."""
    return tuple(
        dy.redistribute(placements=dtensor.whole_for_partial(dy.placements))
        if type(dy) is dtensor.DTensor and any(placement.is_partial() for placement in dy.placements)
        else dy
        for dy in gradients
    )


def _as_shard(placements: Sequence[Any], gradient: Any) -> Any:
    """Eager gives a sharded table a whole gradient, and a graph a shard. Clipping would tell them apart."""
    if gradient is None:
        return None
    pairs = zip(placements, gradient.placements)
    wanted = tuple(own if own.is_shard() and found.is_replicate() else found for own, found in pairs)
    return gradient if wanted == gradient.placements else gradient.redistribute(placements=wanted)
