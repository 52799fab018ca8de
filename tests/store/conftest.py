import uuid

import pytest

from ortmodule.store import graphs


@pytest.fixture(autouse=True)
def empty_store(monkeypatch, strict_and_seeded):
    """As after an upgrade. Kernels are still found, so that they are not built again."""
    version = uuid.uuid4().hex
    monkeypatch.setattr(graphs, "_software", lambda: version)
    monkeypatch.setenv("ORTMODULE_CACHE_GRAPHS", "1")
