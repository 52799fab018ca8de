"""Second derivatives. Forward runs once more, on differentiable operators and with the same random numbers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ortmodule.capture import internals
from ortmodule.executor.plan import PartialGraphExecutionState, Plan
from ortmodule.graph.values import HOST, device_of


class Replay:
    def __init__(self, fast: Plan, inputs: Sequence[str], saved: Sequence[str]) -> None:
        self._fast, self.inputs, self.saved = fast, inputs, saved
        draws = [node for node in fast.nodes if node.metadata_props.get("effect") in ("random", "other")]
        devices = {n.attributes.get_string("generator") or device_of(v) for n in draws for v in n.outputs} - {HOST}
        self.generators = [_generator_of(torch.device(device)) for device in sorted(devices)]

    @functools.cached_property
    def plan(self) -> Plan:
        return Plan(self._fast.graph, stop=self._fast.stop)

    def remember(self, inputs: list[Any]) -> "ReplayedCall":
        return ReplayedCall(self, inputs)


def _generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class ReplayedCall:
    """What one call needs in order to run again."""

    __slots__ = ("_inputs", "_random_states", "_versions", "replay")

    def __init__(self, replay: Replay, inputs: list[Any]) -> None:
        self.replay, self._inputs, self._versions = replay, inputs, internals.versions_of(inputs)
        self._random_states = [generator.get_state() for generator in replay.generators]

    def values(self) -> dict[str, Any]:
        """What backward reads of forward, joined to the inputs by autograd's own graph."""
        replay = self.replay
        if internals.versions_of(self._inputs) != self._versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                "backward with create_graph=True runs forward again, and one of forward's inputs has changed since"
            )
        state = PartialGraphExecutionState(replay.plan, dict(zip(replay.inputs, self._inputs)))
        present = [generator.get_state() for generator in replay.generators]
        try:
            self._set_random_states(self._random_states)
            with torch.enable_grad():
                state.run(replay.plan.range("replay", replay.inputs, replay.saved, with_effects=True))
        finally:
            self._set_random_states(present)
        return state.values

    def _set_random_states(self, states: Sequence[torch.Tensor]) -> None:
        for generator, state in zip(self.replay.generators, states):
            generator.set_state(state)
