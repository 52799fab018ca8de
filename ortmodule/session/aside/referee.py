"""Decides for one graph whether its plan runs, or eager: by count for second derivatives, by time for short steps."""

import functools
import itertools
import math
import statistics
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ortmodule.executor.program import Terminated
from ortmodule.executor.replay import generators_of
from ortmodule.executor.steps import InferenceStep, TrainingStep
from ortmodule.fallback import Cause, FallbackWarning, is_users, users_line
from ortmodule.graph.compiled import Boundary
from ortmodule.options import LogLevel
from ortmodule.private import internals
from ortmodule.private.dtensor import has_peers
from ortmodule.private.dynamo.traced import Traced
from ortmodule.reports.report import Record
from ortmodule.session.aside import contest
from ortmodule.session.aside.contest import Contest, Runner
from ortmodule.session.aside.eager import eager_twin
from ortmodule.session.without_compiler import may_run_in_eager
from ortmodule.settings import Settings

REPLAY_COST = 3  # a call that is replayed loses what about this many others gain
MOST_DEBT = 5  # in those gains; so one look at a Hessian changes nothing
FIRST_REST = 256  # calls in eager before the plan is tried again. Each rest is four times the last.

CALLS_BEFORE_CONTEST = 8
LONGEST_FORWARD = 0.1  # seconds
MOST_BYTES = 128 << 20  # of all of eager's tensors together
SMALLEST_LOSS = 0.002  # of the time from one call to the next

REPLAYED = "its gradient is differentiated again (create_graph=True), which eager does faster"
SLOWER = "eager was timed against it, and is faster on this machine"


def refereed(
    ours: Runner,
    count_eager: Callable[[], None],
    traced: Traced,
    boundary: Boundary,
    step: InferenceStep | TrainingStep,
    title: str,
    settings: Settings,
    record: Record,
) -> Runner:
    if not may_run_in_eager(settings) or boundary.has_shards or step.plan.communicates:
        return ours
    # Each rank has its own clock, and a library may reduce gradients in the order in which they come.
    may_time = not (settings.enable_tuning is False or torch.are_deterministic_algorithms_enabled() or has_peers())
    tell = functools.partial(_tell, title, settings, record, traced.place)
    return Referee(ours, traced, boundary, step, may_time, tell, count_eager).run


def _tell(title: str, settings: Settings, record: Record, place: str, reason: str) -> None:
    if not (place and is_users(place.rpartition(":")[0])):  # the model is made of torch's modules alone
        place = users_line(traceback.extract_stack())
    is_first = not any(cause.reason in (REPLAYED, SLOWER) for cause in record.fallbacks)
    if (cause := Cause(reason, place)) not in record.fallbacks:
        record.fallbacks.append(cause)
    if is_first and settings.log_level <= LogLevel.WARNING:
        message = f"ortmodule steps aside, and runs a part of {title} in eager: {cause}. See ortmodule.explain(model)."
        file, _, line = place.rpartition(":")
        warnings.warn_explicit(message, FallbackWarning, file or __file__, int(line or 0))


class Referee:
    def __init__(
        self,
        ours: Runner,
        traced: Traced,
        boundary: Boundary,
        step: InferenceStep | TrainingStep,
        may_time: bool,
        tell: Callable[[str], None],
        count_eager: Callable[[], None],
    ) -> None:
        self._count_eager = count_eager
        self._ours, self._traced, self._boundary, self._step, self._tell = ours, traced, boundary, step, tell
        self._replay = step.replay if isinstance(step, TrainingStep) else None
        self._debt = 0
        self._eager_calls: float = 0  # that are still to come
        self._rest = FIRST_REST
        self._may_time = may_time
        self._calls: list[tuple[float, float]] = []  # when each of the first began and ended

    def run(self, *arguments: Any) -> Sequence[Any]:
        if self._debt or (self._replay and self._replay.count):
            self._count_replays()
        # A checkpoint's second run must save what its first did, and only plans all save the same.
        if self._eager_calls and internals.checkpoint_pack_hook() is None:
            self._eager_calls -= 1
            self._count_eager()
            return self._eager(*arguments)  # type: ignore[misc, no-any-return]
        if not self._may_time:
            return self._ours(*arguments)
        if len(self._calls) < CALLS_BEFORE_CONTEST:
            start = contest.clock()
            results = self._ours(*arguments)
            self._calls.append((start, contest.clock()))
            return results
        if not internals.is_observed():
            self._play_round(arguments)
        return self._ours(*arguments)

    @functools.cached_property
    def _eager(self) -> Runner | None:
        return eager_twin(self._traced.module, self._step.plan)

    def _count_replays(self) -> None:
        assert self._replay
        self._debt = max(0, self._debt + REPLAY_COST * self._replay.count - 1)
        self._replay.count = 0
        if self._debt > MOST_DEBT:
            self._debt = 0
            if not self._eager_calls and self._eager:
                self._eager_calls, self._rest = self._rest, self._rest * 4
                self._tell(REPLAYED)

    @functools.cached_property
    def _contest(self) -> Contest | None:
        step, is_long = self._step, min(end - start for start, end in self._calls) > LONGEST_FORWARD
        if is_long or self._has_side_effects() or not self._eager:
            return None
        used = step.outputs_with_gradients() if isinstance(step, TrainingStep) else ()
        return Contest(self._ours, self._eager, self._boundary, used, generators_of(step.plan))

    def _play_round(self, arguments: Sequence[Any]) -> None:
        self._may_time = False
        if self._contest is None or self._eager_bytes(arguments) > MOST_BYTES:
            return
        try:
            loss = self._contest.play_round(arguments)
        except Terminated:
            raise
        except Exception:  # the real call comes next, and raises what is the user's to see
            return
        period = statistics.median(later - start for (start, _), (later, _) in itertools.pairwise(self._calls))
        if loss is None:
            self._may_time = True
        elif loss > SMALLEST_LOSS * period:
            self._eager_calls = math.inf
            self._tell(SLOWER)

    def _eager_bytes(self, arguments: Sequence[Any]) -> float:
        """Dynamo's examples have the sizes of the graph's first call, so they are scaled by how the arguments grew."""
        first, total = self._traced.argument_bytes, self._traced.total_bytes
        return total * max((x.nbytes / size for x, size in zip(arguments, first) if size), default=1)

    def _has_side_effects(self) -> bool:
        """Nothing is known of another library's operator."""
        return any("::" in node.attributes.get_string("operator", "") for node in self._step.plan.nodes)
