"""Compiles C++ for this machine's CPU, caches the binaries and loads them.

The code includes no torch header. It links OpenMP by the library name torch has already loaded, so both share one
thread pool. Pass `torch.get_num_threads()` to a kernel: that also keeps forked data-loader workers out of the pool.
"""

import _thread
import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch  # loads its OpenMP runtime before any kernel can load another

from . import cache

INCLUDE_DIR = Path(__file__).parent / "include"
TIMEOUT_SECONDS = 120.0
_MOST_COMPILERS = 16
CPP_TYPES = {torch.float32: "float", torch.bfloat16: "bf16", torch.float16: "f16"}  # those simd.h loads and stores
FREESTANDING = "// Links no library."  # as a first line, it spares the linker most of its time


class Unavailable(RuntimeError):
    """There is no compiler, or it failed or hung. The caller goes on with ATen."""


class Build:
    """One library in the making. `Future` and `Thread` take their locks in Python, where Ctrl-C can strand them.

    Builds take turns on all cores but one, which is Python's. Whoever waits for a build gives them that core too.
    """

    def __init__(self, source: str) -> None:
        self._source, self._claim = source, threading.Lock()
        self._outcome: ctypes.CDLL | str = "building was cut short"
        self._is_done, self._running = False, threading.Lock()
        self._running.acquire()
        _thread.start_new_thread(self._run_in_turn, ())

    def wait(self) -> None:
        if not self._is_done:
            _thread.start_new_thread(self._run_out_of_turn, ())
        while not self._is_done:  # the lock only wakes a waiter, so one that is interrupted holds nobody up
            self._running.acquire(timeout=0.05)

    def result(self) -> ctypes.CDLL:
        self.wait()
        if isinstance(outcome := self._outcome, str):
            raise Unavailable(outcome)
        return outcome

    def _run_in_turn(self) -> None:
        with _state.spare_cores:
            self._run()

    def _run_out_of_turn(self) -> None:
        """This build or, while it runs elsewhere, the next in line."""
        for build in [self, *_state.builds.values()]:
            if not self._is_done:
                build._run()

    def _run(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        try:
            self._outcome = _build(self._source)
        except Exception as error:
            self._outcome = str(error) if isinstance(error, Unavailable) else f"building failed: {error}"
        finally:
            self._is_done = True
            self._running.release()


def load(source: str) -> ctypes.CDLL:
    return load_all([source])[0]


def load_all(sources: Iterable[str]) -> list[ctypes.CDLL]:
    """One library for each source, compiled in parallel."""
    try:
        return [build.result() for build in start(sources)]
    except Unavailable as error:
        if not _state.user_was_told:
            _state.user_was_told = True
            warnings.warn(f"ortmodule uses PyTorch's slower kernels in place of its own: {error}", stacklevel=2)
        raise


def function(source: str, name: str, *argument_types: type, returns: type | None = None) -> Callable[..., Any]:
    """An `extern "C"` function of `source`, ready to call."""
    entry = load(source)[name]
    entry.argtypes, entry.restype = argument_types, returns
    return entry


def start(sources: Iterable[str]) -> list[Build]:
    """Begin to build in the background what `load` will be asked for later."""
    keys = [(os.environ.get("CXX"), source) for source in sources]
    # A build is listed only once it runs, so Ctrl-C cannot leave one behind that nobody will finish.
    return [_state.builds.get(key) or _state.builds.setdefault(key, Build(key[1])) for key in keys]


def finish_builds() -> None:
    """Wait until no compiler of ours competes for the cores."""
    for build in list(_state.builds.values()):
        build.wait()


def compiler() -> list[str] | None:
    """The command that compiles C++: `CXX` if it is set, else the first usual one on the path."""
    if sys.platform == "win32":  # MSVC has no vector extensions, and MinGW misaligns vectors on the stack
        return None
    chosen = shlex.split(os.environ.get("CXX", ""))
    for program, *arguments in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if path := shutil.which(program):
            return [path, *arguments]
    return None


def flags() -> list[str]:
    x86 = platform.machine() in ("x86_64", "AMD64")
    target = ["-march=native", "-mprefer-vector-width=512"] if x86 else ["-mcpu=native"]
    # Apple's compiler brings no OpenMP library; the symbols come from torch's when the kernel is loaded.
    openmp = ["-Xclang", "-fopenmp", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-fopenmp"]
    # Neither errno nor floating-point traps are observed. Values, NaN and infinity included, stay IEEE.
    arithmetic = ["-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-fno-strict-aliasing"]
    return ["-std=c++17", "-O3", "-shared", "-fPIC", "-pipe", *target, *openmp, *arithmetic]


def fingerprint() -> str:
    """Changes with anything but its source that shapes a binary: compiler, flags, headers and CPU."""
    command = compiler() or []
    installed = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, command[:1])]
    return cache.key(command, installed, flags(), _headers(), cpu_description())


@functools.cache
def cpu_description() -> str:
    wanted = ("model name", "flags", "Features", "CPU implementer", "CPU part")
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return "".join(sorted({line for line in lines if line.startswith(wanted)}))
    return f"{platform.machine()} {platform.processor()} {platform.node()}"


@functools.cache
def _headers() -> str:
    return cache.key(*(path.read_bytes() for path in sorted(INCLUDE_DIR.glob("*.h"))))


class _State:
    def __init__(self) -> None:
        self.builds: dict[tuple[str | None, str], Build] = {}
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.compiler_slots = threading.Semaphore(min(cores, _MOST_COMPILERS))
        self.spare_cores = threading.Semaphore(min(max(cores - 1, 1), _MOST_COMPILERS))
        self.hung: list[list[str]] = []
        self.user_was_told = False


def _reset() -> None:
    global _state
    _state = _State()


_state = _State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)  # the threads behind unfinished builds do not exist in the child


def _build(source: str) -> ctypes.CDLL:
    name = f"{cache.key(fingerprint(), source)}.so"
    if library := _cached(name):
        return library
    with cache.first_come("library", name):
        return _cached(name) or _build_anew(name, source)


def _cached(name: str) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):  # trimmed just now, or on a disk mounted noexec
        return ctypes.CDLL(str(file)) if (file := cache.find(name)) else None
    return None


def _build_anew(name: str, source: str) -> ctypes.CDLL:
    with _state.compiler_slots, tempfile.TemporaryDirectory(prefix="ortmodule-") as folder:
        source_file, binary = Path(folder, "kernel.cpp"), Path(folder, name)
        source_file.write_text(source, encoding="utf-8")
        _compile(source_file, binary, *["-nostdlib"] * (sys.platform == "linux" and source.startswith(FREESTANDING)))
        try:
            library = ctypes.CDLL(str(binary))
        except OSError:  # the temporary folder may be mounted noexec where the cache is not
            cache.write(name, binary.read_bytes())
            return ctypes.CDLL(str(cache.find(name) or binary))
        cache.write(name, binary.read_bytes())
        return library


def _compile(source_file: Path, binary: Path, *own_flags: str) -> None:
    command = compiler()
    if sys.platform == "win32":
        raise Unavailable("its C++ kernels cannot be built on Windows.")
    if command is None:
        raise Unavailable("no C++ compiler was found. Install g++ or clang++, or name one in CXX.")
    hung = Unavailable(f"{command[0]} did not finish within {TIMEOUT_SECONDS:g} s.")
    if command in _state.hung:
        raise hung
    with subprocess.Popen(
        [*command, *flags(), *own_flags, f"-I{INCLUDE_DIR}", str(source_file), "-o", str(binary)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,  # Ctrl-C does not turn into a failed build, and a timeout can end its children
    ) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            _state.hung.append(command)
            os.killpg(process.pid, signal.SIGKILL)
            raise hung from None
    if process.returncode:
        raise Unavailable(f"{command[0]} failed:\n{output[:2000]}")
