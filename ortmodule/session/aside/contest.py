"""Times a graph against eager, forward and backward, on the arguments of real calls. It leaves no trace in them."""

import contextlib
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ortmodule.graph.compiled import Boundary, Output, root_of
from ortmodule.private import internals

Runner = Callable[..., Sequence[Any]]

ROUNDS, ROUNDS_FOR_A_CLEAR_WIN = 12, 3
CLEAR_LOSS, CLEAR_WIN = 0.98, 1.1  # eager's time over ours

clock = time.perf_counter


class Contest:
    """`used` are the graph's outputs that real steps send a gradient to, and `generators` those that it draws from."""

    def __init__(
        self,
        ours: Runner,
        eager: Runner,
        boundary: Boundary,
        used: Collection[int],
        generators: Sequence[torch.Generator],
    ) -> None:
        self._sides, self._generators = (ours, eager), generators
        self._written = {update.position for update in boundary.updates}
        roots = enumerate(map(root_of, boundary.results))
        self._used = [place for place, root in roots if isinstance(root, Output) and root.index in used]
        self._rounds: list[tuple[float, float]] = []

    def play_round(self, arguments: Sequence[Any]) -> float | None:
        """Once it is decided, the seconds that a call loses to eager, or zero.

        There is one round for each real call. In a loop both sides would find their code in the processor's caches,
        which flatters the one with more Python.
        """
        order = -1 if len(self._rounds) % 2 else 1
        ours, eager = [self._time(side, arguments) for side in self._sides[::order]][::order]
        self._rounds.append((ours, eager))
        ratios = [eager / ours for ours, eager in self._rounds]
        if len(ratios) >= ROUNDS_FOR_A_CLEAR_WIN and min(ratios) > CLEAR_WIN:
            return 0
        if len(ratios) < ROUNDS:
            return None
        is_clear = statistics.median(ratios) < CLEAR_LOSS
        return statistics.median(ours - eager for ours, eager in self._rounds) if is_clear else 0

    def _time(self, side: Runner, arguments: Sequence[Any]) -> float:
        gpus = {x.device for x in arguments if isinstance(x, Tensor) and not x.is_cpu}
        with self._undone():
            copies = [self._copy(x, position) for position, x in enumerate(arguments)]
            start = _now(gpus)
            results = side(*copies)
            if ends := [results[place] for place in self._used if results[place].requires_grad]:
                with internals.without_autocast():
                    torch.autograd.backward(ends, list(map(torch.ones_like, ends)))
            return _now(gpus) - start

    def _copy(self, x: Any, position: int) -> Any:
        """A new leaf has neither the user's hooks nor DDP's. Only what the graph writes to needs memory of its own."""
        if not isinstance(x, Tensor):
            return x
        leaf = x.detach().requires_grad_(x.requires_grad)
        return leaf.clone() if position in self._written else leaf

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        states = [generator.get_state() for generator in self._generators]
        grad_mode, caches = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)  # it would keep a cast of each new leaf
            yield
        finally:
            torch.set_autocast_cache_enabled(caches)
            torch.set_grad_enabled(grad_mode)
            for generator, state in zip(self._generators, states):
                generator.set_state(state)


def _now(gpus: Collection[torch.device]) -> float:
    for gpu in gpus:
        torch.accelerator.synchronize(gpu)
    return clock()
