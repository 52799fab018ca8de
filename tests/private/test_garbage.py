"""A compilation sets off no full collection, and leaves the collector as the user had it."""

import gc
import weakref

import pytest

from ortmodule.private.garbage import without_collections


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def collections():
    """The generation of each."""
    seen = []
    gc.callbacks.append(note := lambda phase, info: phase == "start" and seen.append(info["generation"]))
    yield seen
    gc.callbacks.remove(note)


def test_its_garbage_is_freed_without_a_full_collection(collections):
    with without_collections():
        collections.clear()
        dead = [weakref.ref(Cycle()) for _ in range(100_000)]
    assert collections == [0] and not any(each() for each in dead) and gc.isenabled()


def test_what_outlives_it_can_be_collected_later():
    with without_collections():
        kept = Cycle()
    reference, kept = weakref.ref(kept), None
    gc.collect()
    assert reference() is None


def test_a_collector_that_is_off_stays_off(collections):
    gc.disable()
    try:
        with without_collections():
            collections.clear()
        assert not gc.isenabled() and not collections
    finally:
        gc.enable()


def test_what_the_user_has_frozen_stays_frozen():
    gc.freeze()
    try:
        with without_collections():
            pass
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
