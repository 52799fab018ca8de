"""A process that runs one program after another, so that a crash, a hang or a hunger for memory fails one test."""

import faulthandler
import multiprocessing
import resource
import runpy
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from ortmodule_kernels import buffers

MOST_BYTES = 4 << 30
MOST_SECONDS = 300


class Child:
    def __init__(self):
        self._pool = None

    def call(self, function, *arguments):
        """Raises `BrokenProcessPool` if the process ends. The next call then starts another."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _cap_memory)
        try:
            return self._pool.submit(_with_deadline, function, *arguments).result()
        except BrokenProcessPool:
            self.close()
            raise

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def run_script(path):
    runpy.run_path(str(path))


def _cap_memory():
    faulthandler.enable()
    buffers._arena = buffers._arena and buffers.Arena(MOST_BYTES // 16)  # the usual one would count as used
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))


def _with_deadline(function, *arguments):
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    try:
        return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()
