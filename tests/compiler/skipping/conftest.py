import pytest

from ortmodule.compiler.packing import plan
from ortmodule.compiler.ranges import zero_rows as products


@pytest.fixture(autouse=True)
def skip_at_any_size(monkeypatch):
    """Small models take the paths of large ones."""
    for limit in ("COPY_COST", "LEAST_WEIGHT", "LEAST_WORK"):
        monkeypatch.setattr(products, limit, 0)


@pytest.fixture
def pack_at_any_size(monkeypatch):
    monkeypatch.setattr(plan, "LEAST_WEIGHTS", 1)
