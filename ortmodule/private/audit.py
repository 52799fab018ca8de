"""Watches what a call runs in eager: how much matrix work, and at which lines.

It also finds out whether a function that Dynamo gave up on computes on tensors itself, or only calls others that do.
"""

import collections
import contextlib
import sys
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ortmodule.fallback import is_ours, is_users
from ortmodule.private.dynamo.corrections import QUANTIZATION
from ortmodule.private.fakes import TorchDispatchMode
from ortmodule.private.names import private
from ortmodule.private.work import matrix_work

_get_current_dispatch_mode = private("torch.utils._python_dispatch._get_current_dispatch_mode")
count_modes = private("torch._C._len_torch_dispatch_stack")

_TORCH = str(Path(torch.__file__).parent)
_CAPTURED = (str(Path(_TORCH, "_dynamo")), QUANTIZATION)


def under_a_mode() -> bool:
    return count_modes() > 0


class Audit(TorchDispatchMode):
    """Active from the moment a frame with a gap in its graphs is compiled until the end of that one call."""

    supports_higher_order_operators = True

    def __init__(self, uncompiled: Container[int]) -> None:
        """Code is known by its id, since what Dynamo generates may have no hash."""
        super().__init__()
        self._uncompiled = uncompiled
        self._started = False
        self._computing: set[int] = set()
        self._work: collections.Counter[str] = collections.Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: Any = sys._getframe(1)
        while frame and id(frame.f_code) not in self._uncompiled and _is_library(frame.f_code.co_filename):
            frame = frame.f_back
        result = op(*args, **(kwargs or {}))
        if frame and isinstance(result, torch.Tensor | tuple) and not getattr(op, "is_view", False):
            self._computing.add(id(frame.f_code))
        if frame and not is_ours(frame.f_code.co_filename) and (work := matrix_work(op, args, result)):
            while frame.f_back and not is_users(frame.f_code.co_filename):
                frame = frame.f_back
            self._work[f"{frame.f_code.co_filename}:{frame.f_lineno}"] += work
        return result

    def start(self) -> None:
        if not self._started and not under_a_mode():  # torch takes modes off for a while, to print a tensor say
            self._started = True
            self.__enter__()

    def stop(self) -> tuple[set[int], Mapping[str, int]]:
        """The functions that computed, and the matrix work of each line."""
        if _get_current_dispatch_mode() is self:
            self.__exit__(None, None, None)
        self._started = False
        found, self._computing, self._work = (self._computing, self._work), set(), collections.Counter()
        return found

    @staticmethod
    @contextlib.contextmanager
    def paused() -> Iterator[None]:
        mode = _get_current_dispatch_mode()
        if not isinstance(mode, Audit):
            yield
            return
        mode.__exit__(None, None, None)
        try:
            yield
        finally:
            mode.__enter__()


def _is_library(file: str) -> bool:
    return file.startswith(_TORCH) and not file.startswith(_CAPTURED)
