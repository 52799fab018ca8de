"""A step by kernel, from `explain` and in torch's profiler."""

import itertools
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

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


def test_a_chrome_trace_has_each_call_in_order(model, tmp_path):
    model().sum().backward()
    profile = ortmodule.explain(model).profile(lambda: model().sum().backward())
    profile.export_chrome_trace(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    assert len(events) == sum(entry.calls for entry in profile.entries)
    assert [event["name"] for event in events if "gelu" in event["name"]] == ["fused_gelu", "fused_gelu_grad"]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(events))


def test_kernels_have_names_in_torchs_profiler(model):
    model().sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        model().sum().backward()
    assert {"ortmodule::fused_gelu", "ortmodule::fused_gelu_grad"} <= {event.name for event in trace.events()}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.last = nn.RMSNorm(256), nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x, mask):
        y = self.first(x)
        y = self.last(F.silu(self.norm(y)))
        return (y * mask).sum()


def test_rows_say_what_is_computed_and_where_and_skipped_rows_count_once():
    net, x, mask = ortmodule.ORTModule(Layers()), torch.randn(512, 256), (torch.arange(512) < 128)[:, None].float()
    net(x, mask).backward()
    profile = ortmodule.explain(net).profile(lambda: net(x, mask).backward())
    first = Layers.forward.__code__.co_firstlineno
    lines = {row.source: row.flops for row in profile.rows if row.kernel == "matmul"}
    assert lines == {f"{__file__}:{first + line}": 2 * 512 * 256 * 256 for line in (1, 2)}
    entries = {entry.kernel: entry for entry in profile.entries}
    assert entries["matmul_input_grad"].flops == 2 * 128 * 256 * 256 and entries["matmul"].calls == 2
    assert entries["fused_rms_norm_silu"].source.endswith(f":{first + 2}")
    assert f"test_profile.py:{first + 1}" in str(profile)
