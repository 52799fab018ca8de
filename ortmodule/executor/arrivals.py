"""Weights get their gradients in eager's order, since hooks such as ZeRO's pair the ranks' gradients by order.

Of the nodes that are ready, autograd runs the newest. So in eager a weight's gradient is complete when backward comes
to its first reader. A gate stands for that reader: a node that passes nothing on, but for which the weight waits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortmodule.graph.compiled import Reader, Stage
from ortmodule.private import internals


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


_apply_gate = internals.plain_apply(_Gate)


class Gates:
    """`readers` are in the order of forward, and so are `stages`."""

    def __init__(self, stages: Sequence[Stage], readers: Sequence[Reader]) -> None:
        last = {i: own for own, stage in reversed([*enumerate(stages)]) for i in (*stage.inputs, *stage.holds)}
        of_output = {index: own for own, stage in enumerate(stages) for index in stage.outputs}
        self._before: list[list[tuple[list[int], list[int]]]] = [[] for _ in stages]
        own = len(stages) - 1
        for inputs, outputs in reversed(readers):
            # Only the outputs that lead to a reader lead to its gate, so no hook runs that would not in eager.
            weights, holders = [i for i in inputs if i in last], [of_output[i] for i in outputs if i in of_output]
            if weights and holders:
                own = min(own, *holders, *(last[index] for index in weights))
                self._before[own].insert(0, (weights, holders))

    def add_before(self, own: int, inputs: Sequence[Any], held: list[list[Tensor]]) -> None:
        """Makes those that open after the stage `own`. `held` has those that each stage is to take."""
        for weights, holders in self._before[own]:
            gate = _apply_gate(*[inputs[index] for index in weights])
            for holder in holders:
                held[holder].append(gate)
