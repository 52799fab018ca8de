"""The memory behind a range of addresses, in huge pages. Linux can move one to another address without copying it."""

import contextlib
import ctypes
import itertools
import mmap
from collections.abc import Iterable

PAGE = 2 << 20
_SLACK = 16  # up to one page in so many may lie idle while others are added. Most models then never move one.
_MOST_MOVABLE = 16384  # each may become a mapping of its own, and a process has 65,530
_MOVE = 1 | 2 | 4  # MREMAP_MAYMOVE, MREMAP_FIXED and MREMAP_DONTUNMAP

Spans = Iterable[tuple[int, int]]


class Pages:
    """A page that is not marked as taken holds nothing that anybody needs."""

    def __init__(self, capacity: int) -> None:
        self._map = mmap.mmap(-1, capacity + 2 * PAGE, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._skip = -address % PAGE
        self.origin, self.memory = address + self._skip, memoryview(self._map)[self._skip : self._skip + capacity]
        self._taken = bytearray(-(-capacity // PAGE))
        self._remap = getattr(ctypes.CDLL(None), "mremap", None)
        if self._remap:
            self._remap.restype = ctypes.c_ssize_t

    def take(self, start: int, end: int, holes: Spans) -> None:
        """Pages that lie idle in holes which were too small come here, so that the process does not grow."""
        wanted = range(start // PAGE, -(-end // PAGE))
        if self._taken.find(0, wanted.start, wanted.stop) < 0:
            return
        missing = [page for page in wanted if not self._taken[page] and page < _MOST_MOVABLE]
        top = min(self._taken.rfind(1) + 1, _MOST_MOVABLE) * PAGE
        idle = [page for first, last in holes for page in _within(first, min(last, top)) if self._taken[page]]
        for source, target in zip(idle[self._taken.count(1) // _SLACK :], missing):
            self._move(source, target)
        self._taken[wanted.start : wanted.stop] = b"\1" * len(wanted)

    def release(self, holes: Spans) -> None:
        for pages in filter(None, itertools.starmap(_within, holes)):
            with contextlib.suppress(OSError):  # locked pages stay
                self._map.madvise(mmap.MADV_DONTNEED, self._skip + pages.start * PAGE, len(pages) * PAGE)
                self._taken[pages.start : pages.stop] = bytes(len(pages))

    def _move(self, source: int, target: int) -> None:
        old, new = (ctypes.c_void_p(self.origin + page * PAGE) for page in (source, target))
        if self._remap and self._remap(old, size := ctypes.c_size_t(PAGE), size, _MOVE, new) != -1:
            self._taken[source] = 0
        else:
            self._remap = None


def _within(start: int, end: int) -> range:
    return range(-(-start // PAGE), end // PAGE)
