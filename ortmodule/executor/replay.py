"""Second derivatives. Forward runs once more, on differentiable operators and with the same random numbers."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from graph_transformers.facts import Effect, facts
from graph_transformers.passes import effect_of
from ortmodule.executor.checkpoints import CheckpointedCall, hidden_from_checkpoint
from ortmodule.executor.plan import PartialGraphExecutionState, Plan, Range
from ortmodule.executor.staleness import is_stale
from ortmodule.graph.builder import Builder
from ortmodule.graph.copying import extract
from ortmodule.graph.values import HOST, device_of, dtype_of, inputs_of, name_of
from ortmodule.private import internals

_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: backward with "
    "create_graph=True runs forward again, and an argument or a parameter has changed since. Go backward first"
)


class Replay:
    def __init__(self, fast: Plan, fast_forward: Range, inputs: Sequence[str], saved: Sequence[str]) -> None:
        self.fast, self.fast_forward, self.inputs, self.saved = fast, fast_forward, inputs, saved
        self.generators = generators_of(fast)
        self.count = 0  # of the calls that were replayed, since somebody last took note

    @functools.cached_property
    def plan(self) -> Plan:
        """A copy of the graph in which each activation's gradient depends on the activation, with slope zero."""
        fast = self.fast
        graph = extract("replay", fast.nodes, fast.graph.inputs, fast.graph.outputs)
        activations: dict[int, ir.Value] = {}
        for position, node in enumerate(list(graph)):
            if (number := facts(node).activation) is not None:
                if position < fast.yield_position:
                    activations[number] = node.outputs[0]
                elif facts(node.outputs[0]).is_gradient and number in activations:
                    g, dy = Builder(graph, before=node), inputs_of(node)[-1]
                    node.replace_input_with(
                        2, g.Where(g.constant(False), g.cast(activations[number], dtype_of(dy)), dy)
                    )
        return Plan(graph, stop=fast.stop)

    @functools.cached_property
    def activations(self) -> list[str]:
        """What the backward of `plan` reads beside the saved values."""
        forward = self.fast.nodes[: self.fast.yield_position]
        return [name_of(node.outputs[0]) for node in forward if facts(node).activation is not None]

    def remember(self, inputs: list[Any]) -> "ReplayedCall":
        return ReplayedCall(self, inputs)


def generators_of(plan: Plan) -> list[torch.Generator]:
    draws = [node for node in plan.nodes if effect_of(node) in (Effect.RANDOM, Effect.OTHER)]
    devices = {n.attributes.get_string("generator") or device_of(v) for n in draws for v in n.outputs} - {HOST}
    return [_generator_of(torch.device(device)) for device in sorted(devices)]


def _generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class ReplayedCall:
    """What one call needs in order to run again."""

    __slots__ = ("_random_states", "_versions", "checkpointed", "inputs", "replay", "replayed", "strides")

    def __init__(self, replay: Replay, inputs: list[Any]) -> None:
        self.replay, self.inputs, self._versions = replay, inputs, internals.versions_of(inputs)
        self._random_states = [generator.get_state() for generator in replay.generators]
        self.checkpointed: CheckpointedCall | None = None
        self.replayed = False
        self.strides: dict[int, tuple[int, ...]] = {}  # of the gradient that has arrived for each output

    def values(self, kept: Mapping[str, Any]) -> dict[str, Any]:
        """What backward reads of forward, joined to the inputs by autograd's own graph. Forward has `kept` some."""
        replay = self.replay
        if replay.fast.communicates:
            raise NotImplementedError("create_graph=True is not supported for a graph with collectives")
        if internals.versions_of(self.inputs) != self._versions:
            raise RuntimeError(_CHANGED)
        replay.count += not self.replayed
        self.replayed = True
        forward = replay.plan.range("replay", replay.inputs, [*replay.saved, *replay.activations], is_forward=True)
        with torch.enable_grad():
            values = self.run_again(replay.plan, forward)
        if not self.checkpointed and is_stale(kept, values, self.run_fast_again):  # a checkpoint kept none
            raise RuntimeError(_CHANGED)
        return values

    def run_fast_again(self) -> dict[str, Any]:
        with torch.no_grad(), hidden_from_checkpoint():
            return self.run_again(self.replay.fast, self.replay.fast_forward)

    def run_again(self, plan: Plan, forward: Range) -> dict[str, Any]:
        state = PartialGraphExecutionState(plan, dict(zip(self.replay.inputs, self.inputs)))
        present = [generator.get_state() for generator in self.replay.generators]
        try:
            self._set_random_states(self._random_states)
            state.run(forward)
            self._set_random_states(present)
        except BaseException:  # not `finally`, which Ctrl-C could itself cut short
            self._set_random_states(present)
            raise
        return state.values

    def _set_random_states(self, states: Sequence[torch.Tensor]) -> None:
        for generator, state in zip(self.replay.generators, states):
            generator.set_state(state)
