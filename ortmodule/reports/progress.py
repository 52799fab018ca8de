"""One line that says what a long call is doing. A terminal's is redrawn; a notebook or a log gets it once."""

import sys
import threading
import time

QUIET_SECONDS = 2.0


class Progress:
    def __init__(self, title: str) -> None:
        self.activity = ""
        self._title = title
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._draw, daemon=True)
        if sys.stderr is not None:
            self._thread.start()

    def close(self) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

    def _draw(self) -> None:
        start = time.monotonic()
        if self._done.wait(QUIET_SECONDS):
            return
        if not sys.stderr.isatty():
            message = f"ortmodule: {self._title}: compiling; {self.activity} after {QUIET_SECONDS:.0f} s"
            print(message, file=sys.stderr, flush=True)
            return
        while not self._done.is_set():
            seconds = time.monotonic() - start
            print(
                f"\rortmodule: {self._title}: {self.activity} ({seconds:.0f} s)\033[K",
                end="",
                file=sys.stderr,
                flush=True,
            )
            self._done.wait(0.2)
        print("\r\033[K", end="", file=sys.stderr, flush=True)
