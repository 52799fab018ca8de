"""The folder that keeps kernels, kernel choices and graphs between runs.

An entry ends in a checksum and appears by rename, so a reader sees all of it or nothing. The cache only ever saves
time: whatever goes wrong with it, `read` finds nothing and `write` does nothing.
"""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

MAX_BYTES = 512 << 20
PATIENCE_SECONDS = 600.0  # for another process that makes an entry
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_chosen_dir: Path | None = None
_refused: set[Path] = set()
_bytes_until_trim: dict[Path, int] = {}


def set_cache_dir(path: str | os.PathLike[str] | None) -> None:
    """Use `path` from now on; `None` goes back to the default."""
    global _chosen_dir
    _chosen_dir = None if path is None else Path(path).expanduser().absolute()


def cache_dir() -> Path:
    """The folder given to `set_cache_dir`, else `ORTMODULE_CACHE_DIR`, else one in the user's cache folder."""
    if _chosen_dir is not None:
        return _chosen_dir
    default = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("ORTMODULE_CACHE_DIR") or f"{default}/ortmodule")).absolute()


def key(*parts: object) -> str:
    """An entry name that changes with the `repr` of any part."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def find(name: str) -> Path | None:
    """The file of an intact entry. Its checksum follows the data, where a dynamic loader does not look."""
    return None if read(name) is None else _entries_dir() / name


def read(name: str) -> bytes | None:
    path = _entries_dir() / name
    try:
        if not _is_private(path.parent.parent, path.parent, path):
            return None
        content = path.read_bytes()
    except OSError:
        return None
    data, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if checksum != _checksum(name, data):
        return None
    with contextlib.suppress(OSError):
        path.touch(0o600)  # trimming goes by last use
    return data


def write(name: str, data: bytes) -> None:
    folder = _entries_dir()
    with contextlib.suppress(OSError):
        if not _make_private(folder):
            return
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            staged = Path(staging, name)
            staged.touch(0o600)
            staged.write_bytes(data + _checksum(name, data))
            staged.replace(folder / name)
        _bytes_until_trim[folder] = _bytes_until_trim.get(folder, 0) - len(data) - _CHECKSUM_BYTES
        if _bytes_until_trim[folder] < 0:
            _bytes_until_trim[folder] = MAX_BYTES - _trim(folder)


@contextlib.contextmanager
def first_come(kind: str, name: str) -> Iterator[None]:
    """Of the processes that want to make one entry, the first goes on. The others wait for it, and then look again.

    If they find nothing, they work side by side. There are 256 locks for each `kind`, which may be nested in another.
    """
    folder = cache_dir() / "locks"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # a time-out is one, and some disks have no locks
            if _make_private(folder):
                lock = filelock.FileLock(folder / f"{kind}-{key(name)[:2]}", mode=0o600)
                try:
                    held.enter_context(lock.acquire(blocking=False))
                except filelock.Timeout:
                    lock.acquire(PATIENCE_SECONDS)
                    lock.release()
        yield


def _make_private(folder: Path) -> bool:
    for level in (folder.parent, folder):
        level.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(level):
            return False
    return True


def _entries_dir() -> Path:
    return cache_dir() / "kernels"  # a folder of our own, so that trimming cannot meet a file of the user's


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _is_private(*paths: Path) -> bool:
    """Whether only this user and root can change `paths`. Code is loaded from here, so anything else is refused."""
    if sys.platform == "win32":
        return True
    for path in paths:
        status = path.stat()
        own_group = status.st_gid == os.getuid()  # where each user has a group, new folders are group-writable
        writers = stat.S_IWOTH if own_group else stat.S_IWOTH | stat.S_IWGRP
        if status.st_uid not in (os.getuid(), 0) or status.st_mode & writers:
            if path not in _refused:
                _refused.add(path)
                warnings.warn(
                    f"ortmodule does not use {path} as a cache, because other users can write to it. Kernels are "
                    "compiled again in each run until you restrict it (chmod go-w) or set ORTMODULE_CACHE_DIR.",
                    stacklevel=2,
                )
            return False
    return True


def _trim(folder: Path) -> int:
    """Past the bound, delete the entries unused for longest until a quarter is free. Returns the bytes kept."""
    entries = []
    for path in folder.rglob("*"):  # with what killed processes left half written
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = path.stat()
            if stat.S_ISREG(status.st_mode):
                entries.append((status.st_mtime_ns, status.st_size, path))
    total = sum(size for _, size, _ in entries)
    if total > MAX_BYTES:
        for _, size, path in sorted(entries):
            if total <= MAX_BYTES * 3 // 4:
                break
            path.unlink(missing_ok=True)
            total -= size
    return total
