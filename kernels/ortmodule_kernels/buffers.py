"""Memory for kernel results. Large CPU tensors come from an arena, so a step does not page-fault them in again.

The arena is one range of addresses, filled from the bottom. Freed neighbours merge, so it serves sizes that change at
every step and stays close to a step's peak. A tensor's storage is exactly its own bytes, and they return to the arena
only when that storage dies. Like one from `torch.from_numpy`, the storage cannot be resized.
"""

import bisect
import ctypes
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from .pages import Pages

MIN_BYTES = 256 << 10  # malloc recycles smaller blocks well, and faster than Python can
_HUGE_BYTES = 32 << 20  # from here on malloc keeps no freed block either
_CACHE_LINE = 64
_TRIM_PERIOD = 20_000  # allocations: many steps of any model

Shape = tuple[int, ...]
SmallAllocator = Callable[[Shape, Shape, torch.dtype], torch.Tensor]


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    """An uninitialised contiguous tensor."""
    size = math.prod(shape) * dtype.itemsize
    if size >= MIN_BYTES and _arena is not None and (device if isinstance(device, str) else device.type) == "cpu":
        block = _arena.allocate(size)
        if block is not None:
            return torch.frombuffer(block, dtype=dtype).resize_(shape)  # `view` would make it a view for autograd
    return torch.empty(size=shape, dtype=dtype, device=device)


def allocator(
    shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
) -> Callable[[], torch.Tensor]:
    """`empty` on the CPU with its arguments settled, which matters for small tensors. `strides` leave no gaps."""
    if strides is None:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if math.prod(shape) * dtype.itemsize >= MIN_BYTES:
        return lambda: empty(shape, dtype).as_strided_(shape, strides)
    return functools.partial(_empty_small, tuple(shape), tuple(strides), dtype)


def allocate_small_with(function: SmallAllocator) -> None:
    """For a caller that knows a quicker `empty_strided` on the CPU than torch's public one."""
    global _empty_small
    _empty_small = function


def _empty_strided(shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


_empty_small: SmallAllocator = _empty_strided


def release() -> None:
    """Give the memory that no tensor uses back to the operating system."""
    if _arena is not None:
        _arena.release()


def release_when_freed(x: torch.Tensor) -> None:
    """If `x` is huge. For a result that torch goes on from, whose allocator would add to the arena's idle pages."""
    if _arena is not None and x.layout is torch.strided and x.nbytes >= _HUGE_BYTES:
        _arena.release_when_freed(x.untyped_storage().data_ptr())


class _Lease(weakref.ref):
    """A weak reference to the block that a storage keeps alive, which remembers where the block was."""

    __slots__ = ("end", "releaser", "start")
    start: int
    end: int
    releaser: weakref.ref


class Arena:
    def __init__(self, capacity: int) -> None:
        self.lock = threading.RLock()
        self._busy = False  # a signal handler or a finalizer may allocate in the middle of an edit
        self._interrupted = False
        self._pages = Pages(capacity)
        self._holes = [(0, capacity)]  # sorted
        self._leases: dict[int, _Lease] = {}
        self._ended: list[_Lease] = []  # storages die on any thread, even inside `allocate`, so they only queue here
        self._allocations = 0
        self.recent_top = 0

    def allocate(self, size: int) -> memoryview | None:
        return self._edit(self._lend, size)

    def release(self) -> None:
        self._edit(self._release_above, 0)

    def release_when_freed(self, address: int) -> None:
        if (lease := self._leases.get(address - self._pages.origin)) is not None:
            lease.releaser = weakref.ref(lease(), functools.partial(self._release_block, lease.start))

    def _release_block(self, start: int, releaser: weakref.ref) -> None:
        with self.lock:
            lease = self._leases.get(start)
            if lease is not None and getattr(lease, "releaser", None) is releaser:  # or it is another's by now
                self._pages.release([(start, lease.end)])

    def _edit(self, change: Callable[[int], memoryview | None], argument: int) -> memoryview | None:
        """Ctrl-C may strike after any call, so none stands between taking something and the block that returns it."""
        with self.lock:
            if self._busy:
                return None
            try:
                self._busy = True
                if self._interrupted:
                    self._recover()
                self._interrupted = True  # unless the end is reached
                self._collect()
                block = change(argument)
                self._interrupted = False
                return block
            finally:
                self._busy = False

    def _lend(self, size: int) -> memoryview | None:
        # The spare line keeps equal tensors off the same cache sets.
        padded = (size + 2 * _CACHE_LINE - 1) // _CACHE_LINE * _CACHE_LINE
        start = self._take(padded)
        if start is None:
            return None
        self._pages.take(start, start + padded, self._holes)
        block = self._pages.memory[start : start + size]
        lease = _Lease(block, self._ended.append)
        lease.start, lease.end = start, start + padded
        self._leases[start] = lease
        self.recent_top = max(self.recent_top, lease.end)
        self._allocations += 1
        if self._allocations % _TRIM_PERIOD == 0:  # one huge batch must not set the footprint for ever
            self._release_above(self.recent_top)
        return block

    def _take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self._holes):
            if end - start >= size:
                self._holes[index : index + 1] = [(start + size, end)] if end - start > size else []
                return start
        return None

    def _collect(self) -> None:
        holes = self._holes
        while self._ended:
            lease = self._ended.pop()
            start, end = lease.start, lease.end
            if self._leases.get(start) is not lease:  # `_recover` has seen to it
                continue
            del self._leases[start]
            first = last = bisect.bisect(holes, (start, end))
            if first and holes[first - 1][1] == start:
                first -= 1
                start = holes[first][0]
            if last < len(holes) and holes[last][0] == end:
                end = holes[last][1]
                last += 1
            holes[first:last] = [(start, end)]

    def _recover(self) -> None:
        """Whatever an interrupted edit left undone, the holes are what lies between the living blocks."""
        self._leases = {start: lease for start, lease in self._leases.items() if lease() is not None}
        taken = sorted((lease.start, lease.end) for lease in self._leases.values())
        edges = [0, *(edge for block in taken for edge in block), len(self._pages.memory)]
        self._holes = [(start, end) for start, end in zip(edges[::2], edges[1::2]) if start < end]

    def _release_above(self, floor: int) -> None:
        self._pages.release((max(start, floor), end) for start, end in self._holes)
        self.recent_top = 0


def _reserve() -> Arena | None:
    """Addresses cost nothing until they are touched, unless they are rationed; then torch allocates."""
    try:
        import resource

        if hasattr(ctypes.CDLL(None), "__asan_init"):  # AddressSanitizer guards only what malloc gives
            return None
        overcommit = Path("/proc/sys/vm/overcommit_memory")
        limits = {resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
        if limits != {resource.RLIM_INFINITY} or (overcommit.exists() and overcommit.read_text().strip() == "2"):
            return None
        return Arena(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4)
    except (ImportError, OSError, ValueError):
        return None


_arena = _reserve()
if _arena is not None:
    # Or data-loader workers would keep a copy of each idle page that the next step writes.
    os.register_at_fork(before=release, after_in_child=lambda: setattr(_arena, "lock", threading.RLock()))
