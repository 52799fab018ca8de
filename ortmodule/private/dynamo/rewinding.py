"""Dynamo puts the global random generators back after it compiles. Other threads would then draw their numbers twice.

Compiling draws nothing from them, so the compiling thread's attempts are ignored.
"""

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch


class _Unwinding:
    """Torch's CPU generator, as `torch.random.set_rng_state` sees it."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self.set_state = generator, _for_other_threads(generator.set_state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)


def _for_other_threads(set_state: Callable[..., Any]) -> Callable[..., Any]:
    compiling = threading.get_ident()
    return lambda *args, **kwargs: None if threading.get_ident() == compiling else set_state(*args, **kwargs)


@contextlib.contextmanager
def without_rewinding() -> Iterator[None]:
    """To be held with Dynamo's compile lock."""
    with (
        mock.patch.object(torch.random, "default_generator", _Unwinding(torch.random.default_generator)),
        mock.patch.object(torch.cuda, "set_rng_state", _for_other_threads(torch.cuda.set_rng_state)),
    ):
        _compiling.add(threading.get_ident())
        try:
            _take_over()
            yield
        finally:
            _compiling.discard(threading.get_ident())


# Newer versions put Python's generator back from C++, just after a frame callback has returned.
_compiling: set[int] = set()
_returning: dict[int, tuple[int, int]] = {}  # for each thread, the frame and instruction that the callback returns to
_set_state = random.setstate


def _take_over() -> None:
    if random.setstate is _set_state:
        random.setstate = _set_state_unless_dynamo  # type: ignore[assignment]


def _set_state_unless_dynamo(state: Any) -> None:
    thread, caller = threading.get_ident(), sys._getframe(1)
    if thread not in _compiling:
        if _returning.get(thread) != (id(caller), caller.f_lasti):
            _set_state(state)
        hand_back()


def ignore_next_rewind(code: CodeType, caller: FrameType) -> None:
    """The callback for `code`, which `caller` calls, is about to return."""
    if code is not _set_state_unless_dynamo.__code__:  # that call is the user's own
        _returning[threading.get_ident()] = id(caller), caller.f_lasti
        _take_over()


def hand_back() -> None:
    if _returning:
        _returning.pop(threading.get_ident(), None)
        if not (_returning or _compiling) and random.setstate is _set_state_unless_dynamo:
            random.setstate = _set_state
