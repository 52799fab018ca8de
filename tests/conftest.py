"""Every test runs with fallback off and a fixed seed, unless it is marked otherwise."""

import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def strict_and_seeded(request, monkeypatch):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if request.node.get_closest_marker("may_fall_back"):
        monkeypatch.delenv("ORTMODULE_FALLBACK_POLICY", raising=False)
    else:
        monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", "FALLBACK_DISABLE")
    # A test that looks into a compilation must see it happen.
    monkeypatch.setenv("ORTMODULE_CACHE_GRAPHS", os.environ.get("ORTMODULE_CACHE_GRAPHS", "0"))
    torch.manual_seed(0)


@pytest.fixture
def cpu_as_gpu():
    from gpu_stand_ins import cpu_as_gpu

    with cpu_as_gpu():
        yield


@pytest.fixture
def wrap():
    from ortmodule import ORTModule

    return ORTModule
