"""A step by kernel, from `explain` and in torch's profiler."""

import pytest
import torch
import torch.nn.functional as F

import ortmodule
from fusion_checks import Function


@pytest.fixture
def model():
    return ortmodule.ORTModule(Function(lambda x, w: F.gelu(x @ w), (6, 7), (7, 40)))


def test_the_profile_counts_each_kernels_work(model):
    def step():
        model().sum().backward()

    with pytest.raises(RuntimeError, match="run it once"):
        ortmodule.explain(model).profile(step)
    profile = ortmodule.explain(model).profile(step)
    entries = {entry.kernel: entry for entry in profile.entries}
    assert sum(entry.flops for entry in entries.values()) == 3 * 2 * 6 * 7 * 40
    assert (entries["fused_gelu"].calls, entries["fused_gelu"].bytes) == (1, 2 * 6 * 40 * 4)
    assert "GFLOP/s" in str(profile) and "GB/s" in str(profile)
    step()
    assert entries["fused_gelu"].calls == 1


def test_kernels_have_names_in_torchs_profiler(model):
    model().sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        model().sum().backward()
    assert {"ortmodule::fused_gelu", "ortmodule::fused_gelu_grad"} <= {event.name for event in trace.events()}
