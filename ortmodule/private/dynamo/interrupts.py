"""Dynamo's guards run Python, and take any exception for a failed guard: Ctrl-C's too.

So during a call each signal handler has a stand-in that remembers what it raised, to raise it again if it got lost.
"""

import _signal  # type: ignore[import-not-found]  # `signal` turns results into enums, at 20 times the cost
import signal
import threading
from collections.abc import Callable
from typing import Any

_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")  # by a user, a scheduler or a timer
_SIGNALS = [int(getattr(signal, name)) for name in _STOPPING if hasattr(signal, name)]

_raised: list[BaseException] = []


class _StandIn:
    __slots__ = ("handler",)

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: Any) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            _raised[:] = [error]
            raise


def _handles_signals() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def raise_if_lost() -> None:
    if _raised and _handles_signals():
        raise _raised.pop()


def keeping_interrupts(function: Callable[..., Any], *args: Any) -> Any:
    if not _handles_signals():
        return function(*args)
    replaced = []
    try:
        for number in _SIGNALS:
            if callable(handler := _signal.getsignal(number)) and type(handler) is not _StandIn:
                replaced.append(number)
                _signal.signal(number, _StandIn(handler))
        result = function(*args)
        raise_if_lost()
        return result
    finally:
        try:
            _restore(replaced)
        finally:  # again, in case a signal came just then
            _restore(replaced)
            _raised.clear()


def _restore(numbers: list[int]) -> None:
    while numbers:
        if type(handler := _signal.getsignal(numbers[-1])) is _StandIn:  # the call may have set one of its own
            _signal.signal(numbers[-1], handler.handler)
        numbers.pop()
