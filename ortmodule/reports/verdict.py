"""The opening of `explain`: the one change that would gain most."""

from collections.abc import Sequence

from ortmodule.fallback import Cause
from ortmodule.reports.coverage import Coverage

NEGLIGIBLE = 0.02  # of the matrix work
MANY_GRAPHS = 6  # without a graph break


def advice(coverage: Coverage, fallbacks: Sequence[Cause], breaks: Sequence[Cause], graphs: int, setting: str) -> str:
    """`setting` is advice on one that would save work."""
    losses = {where: share for where, share in coverage.losses().items() if where and share > NEGLIGIBLE}
    if losses:
        where = max(losses, key=losses.__getitem__)
        lead = f"{losses[where]:.0%} of the matrix work"
        if where in coverage.missed:
            return (
                f"{lead} is code outside the wrapper that uses {where}, in the step at {coverage.missed_at}; "
                "call the wrapper instead of `model.module`, or put that code in an ortmodule.ORTFunction"
            )
        causes = [*fallbacks, *breaks]
        cause = min(causes, key=lambda cause: _distance(cause.place, where), default=None)
        return f"{lead} runs in eager at {where}" + (f": {cause}" if cause else "")
    if fallbacks:
        return f"a part runs in eager: {fallbacks[0]}"
    if setting:
        return setting
    if avoidable := [cause for cause in breaks if "hooks run between graphs" not in cause.reason]:
        return f"a graph ends where {avoidable[0]}"
    if graphs > MANY_GRAPHS and not breaks:
        return f"{graphs} graphs were compiled; keep flags, hooks and dtypes the same from step to step"
    return ""


def _distance(place: str, other: str) -> tuple[bool, int]:
    (file, _, line), (other_file, _, other_line) = place.rpartition(":"), other.rpartition(":")
    return file != other_file, abs(int(line) - int(other_line)) if line.isdigit() and other_line.isdigit() else 0
