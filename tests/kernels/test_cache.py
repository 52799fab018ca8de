import errno
import multiprocessing
import os
import signal
from pathlib import Path

import pytest

from ortmodule_kernels import cache

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
Process = multiprocessing.get_context("fork").Process


def test_the_folder_follows_the_settings(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "_chosen_dir", None)
    monkeypatch.setenv("ORTMODULE_CACHE_DIR", str(tmp_path / "a"))
    assert cache.cache_dir() == tmp_path / "a"
    cache.set_cache_dir(tmp_path / "b")
    assert cache.cache_dir() == tmp_path / "b"


def test_entries_are_private(own_cache):
    assert cache.read("entry") is None
    cache.write("entry", b"data")
    assert cache.read("entry") == b"data"
    assert [path.stat().st_mode & 0o077 for path in (own_cache.parent, own_cache, *own_cache.iterdir())] == [0, 0, 0]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b"X" + b[1:], lambda b: bytes(len(b))])
def test_a_damaged_entry_is_not_found(own_cache, damage):
    cache.write("entry", b"data")
    (own_cache / "entry").write_bytes(damage((own_cache / "entry").read_bytes()))
    assert cache.read("entry") is None and cache.find("entry") is None
    cache.write("entry", b"again")
    assert cache.read("entry") == b"again"


@pytest.mark.parametrize("level", ["..", ".", "entry"])
def test_nothing_is_read_where_others_can_write(own_cache, level):
    cache.write("entry", b"data")
    (own_cache / level).chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write") as said:
        assert cache.find("entry") is None and cache.read("entry") is None
    assert len(said) == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_is_still_read(own_cache, monkeypatch, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    cache.write("entry", b"old")
    monkeypatch.setattr(Path, "write_bytes" if code == errno.ENOSPC else "touch", refuse)
    cache.write("entry", b"new")
    assert cache.read("entry") == b"old"
    assert [path.name for path in own_cache.iterdir()] == ["entry"]


def test_a_process_killed_while_writing_leaves_the_old_entry(own_cache):
    def die_before_the_rename():
        Path.replace = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
        cache.write("entry", b"new")

    cache.write("entry", b"old")
    child = Process(target=die_before_the_rename)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and cache.read("entry") == b"old"


def test_eight_processes_see_only_whole_entries(own_cache):
    def write_and_read(number):
        for _ in range(20):
            cache.write("entry", bytes([number]) * 50_000)
            data = cache.read("entry")
            assert data == data[:1] * 50_000

    children = [Process(target=write_and_read, args=(number,)) for number in range(8)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 8


def test_the_bound_drops_what_was_unused_for_longest(own_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 10_000)
    cache.write("in use", bytes(1000))
    (own_cache.parent / "not ours").write_bytes(bytes(20_000))
    for number in range(40):
        cache.write(str(number), bytes(1000))
        os.utime(own_cache / str(number), (number, number))
        assert sum(path.stat().st_size for path in own_cache.iterdir()) <= 10_000
    assert cache.read("in use") and cache.read("39") and not cache.read("0")
    assert (own_cache.parent / "not ours").exists()
