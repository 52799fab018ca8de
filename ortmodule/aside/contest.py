"""Times a graph against eager, forward and backward, on the arguments of a real call. It leaves no trace in them."""

import contextlib
import operator
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ortmodule.capture import internals
from ortmodule.executor.boundary import Boundary, Output, root_of

Runner = Callable[..., Sequence[Any]]

ROUNDS = 11
CLEAR_LOSS, CLEAR_WIN = 0.98, 1.1  # eager's time over ours

clock = time.perf_counter


class Contest:
    """`used` are the graph's outputs that real steps send a gradient to, and `generators` those that it draws from."""

    def __init__(
        self,
        arguments: Sequence[Any],
        boundary: Boundary,
        used: Collection[int],
        generators: Sequence[torch.Generator],
    ) -> None:
        self._arguments, self._generators = arguments, generators
        self._written = {update.position for update in boundary.updates}
        roots = enumerate(map(root_of, boundary.results))
        self._used = [place for place, root in roots if isinstance(root, Output) and root.index in used]
        self._gpus = {x.device for x in arguments if isinstance(x, Tensor) and not x.is_cpu}

    def loss(self, ours: Runner, eager: Runner) -> float:
        """The seconds that a call loses to eager; zero if there is no clear loss."""
        times: dict[Runner, list[float]] = {eager: [], ours: []}
        for number in range(ROUNDS):
            for side in (ours, eager) if number % 2 else (eager, ours):
                times[side].append(self._time(side))
            if number >= 2 and min(times[eager]) > CLEAR_WIN * min(times[ours]):
                return 0
        ratio = statistics.median(map(operator.truediv, times[eager], times[ours]))
        return (1 - ratio) * min(times[ours]) if ratio < CLEAR_LOSS else 0

    def _time(self, side: Runner) -> float:
        with self._undone():
            copies = [self._copy(x, position) for position, x in enumerate(self._arguments)]
            start = self._now()
            results = side(*copies)
            if ends := [results[place] for place in self._used if results[place].requires_grad]:
                with internals.without_autocast():
                    torch.autograd.backward(ends, list(map(torch.ones_like, ends)))
            return self._now() - start

    def _copy(self, x: Any, position: int) -> Any:
        """A new leaf has neither the user's hooks nor DDP's. Only what the graph writes to needs memory of its own."""
        if not isinstance(x, Tensor):
            return x
        leaf = x.detach().requires_grad_(x.requires_grad)
        return leaf.clone() if position in self._written else leaf

    def _now(self) -> float:
        for gpu in self._gpus:
            torch.accelerator.synchronize(gpu)
        return clock()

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
