"""Takes out of a timing what other processes cost.

On a busy machine, kernels that take turns fall into step with the scheduler, which then stops the same one each time.
"""

import time
from pathlib import Path
from typing import NamedTuple

_STATISTICS = Path("/proc/thread-self/schedstat")


class Reading(NamedTuple):
    """The seconds that this thread has run, and has waited for a core."""

    ran: float
    waited: float


def read() -> Reading:
    try:
        waited = int(_STATISTICS.read_bytes().split()[1]) / 1e9
    except (OSError, IndexError, ValueError):  # not Linux
        waited = 0.0
    return Reading(time.thread_time(), waited)


def without_waits(seconds: float, before: Reading) -> float:
    """A wait may lie just outside the `seconds`, so they are cut to no less than the thread has run."""
    now = read()
    return min(seconds, max(seconds - (now.waited - before.waited), now.ran - before.ran))
