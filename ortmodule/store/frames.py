"""The traces of one function on one kind of model, each with the name of its graph."""

import contextlib
import functools
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

from ortmodule.private.dynamo.traced import Traced
from ortmodule_kernels import cache

SLOTS = 12  # traces under one key. One more takes the place of some other.


class Shelf(contextlib.ExitStack):
    """For one frame, while it is loaded or traced. Without a `key` it is empty and stays so.

    `load` gives the function that runs the graph of that name, if the store has it.
    """

    def __init__(self, key: str | None, load: Callable[[str, Traced], Callable[..., Any] | None]) -> None:
        super().__init__()
        self._key, self._load = key, load
        self.is_kept = key is not None
        self._read: set[bytes] = set()
        self._was_added_to = False
        self.graph: tuple[str, Traced] | None = None  # that the trace has led to, by its name in the store

    def entries(self) -> Iterator[tuple[bytes, Callable[[], Any]]]:
        """Those that have not been tried yet."""
        for data in filter(None, map(cache.read, self._names())):
            if data not in self._read:
                self._read.add(data)
                trace, name, traced = pickle.loads(data)
                yield trace, functools.partial(self._load, name, Traced(*traced))

    def wait_for_others(self) -> bool:
        """Ranks that start together leave the tracing to one of them, unless that is known to be of no use."""
        if waits := self.is_kept and cache.read(f"{self._key}.unportable") is None:
            self.enter_context(cache.first_come("frame", str(self._key)))
            self.callback(self._note_if_in_vain)
        return waits

    def add(self, dump: Callable[[], bytes]) -> None:
        if self._key and self.graph:
            (name, traced), names = self.graph, self._names()
            free = next((each for each in names if cache.read(each) is None), names[time.time_ns() % SLOTS])
            cache.write(free, pickle.dumps((dump(), name, traced.portable())))
            self._was_added_to = True

    def read_note(self) -> bytes | None:
        """What the front end has written down beside the traces."""
        return cache.read(f"{self._key}.note") if self.is_kept else None

    def write_note(self, data: bytes) -> None:
        cache.write(f"{self._key}.note", data)

    def _names(self) -> list[str]:
        return [f"{self._key}.{slot}.frame" for slot in range(SLOTS if self._key else 0)]

    def _note_if_in_vain(self) -> None:
        if self.graph and not self._was_added_to:
            cache.write(f"{self._key}.unportable", b"1")
