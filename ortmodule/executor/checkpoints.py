"""Calls under a non-reentrant `checkpoint`, which runs forward again and pairs the saved tensors of the runs by order.

The second run may take another graph, such as a symbolic one that has been compiled since, and that saves other
values. So every call saves one token and nothing else. The token of the second run brings that run's values, and says
whose they are. If they are another graph's, the call computes its own.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ortmodule.graph.compiled import Stage
from ortmodule.private import internals

_TOKEN_SHAPE = (0, 1, 0, 1, 0)  # like no other tensor's, so that the checkpoint would notice a wrong pair


@contextlib.contextmanager
def hidden_from_checkpoint() -> Iterator[None]:
    """What ATen nodes save stays in their recordings, which come with the token. A selective checkpoint pairs
    operators by order too, so its mode sees none."""
    with internals.without_modes(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, token: Tensor) -> Tensor:
        ctx.save_for_backward(token)
        return anchor.clone()


class CheckpointedCall:
    def __init__(self, pack_hook: Any, stages: Sequence[Stage], run_again: Callable[[], dict[str, Any]]) -> None:
        self._stages, self._run_again = stages, run_again
        calls = vars(pack_hook).setdefault("ortmodule_calls", [])  # each run has a hook of its own
        calls.append(stages)
        self._history = list(calls)
        self._waiting: dict[Stage, dict[str, Any]] = {}

    def save(self, values: Mapping[str, Any]) -> None:
        """In the second run, the checkpoint ends forward from here if it has all that it needs."""
        token = torch.empty(_TOKEN_SHAPE, dtype=torch.float32, device="cpu")
        # Autograd hands back another tensor, on the same storage.
        token.untyped_storage().carried = self._history, self._by_stage(values)  # type: ignore[attr-defined]
        self._saver = _Save.apply(torch.empty_like(token, requires_grad=True), token)

    def take(self, stage: Stage) -> dict[str, Any]:
        """The tensors and recordings that `stage` reads."""
        if stage not in self._waiting:
            (token,) = self._saver.grad_fn.saved_tensors
            history, self._waiting = token.untyped_storage().carried
            if history != self._history:
                self._waiting.clear()
                self._waiting = self._by_stage(self._run_again())
        return self._waiting.pop(stage)

    def _by_stage(self, values: Mapping[str, Any]) -> dict[Stage, dict[str, Any]]:
        return {stage: {name: values[name] for name in (*stage.saved, *stage.recordings)} for stage in self._stages}
