"""The sessions that a script makes, for `python -m ortmodule report`. A session holds none of its model's weights."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

_lists: list[list[Any]] = []
_is_counted = contextvars.ContextVar("is_counted", default=True)


def take() -> list[Any]:
    """A list that gets each session made from now on, in any thread."""
    _lists.append([])
    return _lists[-1]


def enter(session: Any) -> None:
    for sessions in _lists if _is_counted.get() else ():
        sessions.append(session)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For the copies that ortmodule makes for itself."""
    token = _is_counted.set(False)
    try:
        yield
    finally:
        _is_counted.reset(token)
