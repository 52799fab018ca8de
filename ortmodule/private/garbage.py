"""Python's garbage collector, while a graph is made."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A compilation makes enough objects to set off full collections, each of which would walk the whole process.

    So its garbage is collected once, at its end, and what is left joins the oldest generation without being counted.
    """
    if not gc.isenabled():
        yield
        return
    gc.collect(1)  # or the user's young garbage would grow old too
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        gc.collect(0)
        if not gc.get_freeze_count():  # what the user has frozen stays so
            gc.freeze()
            gc.unfreeze()
