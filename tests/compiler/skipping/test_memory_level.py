"""Level 1 computes each repeated block again in backward."""

import pytest
import torch
from torch import nn

from language_models import LanguageModel, batch
from ortmodule import ORTModule, explain
from ortmodule.compiler.training import recompute
from parity import assert_parity, randn, train_step


def saved_bytes(wrapped, *inputs):
    """Runs a step, and adds up what autograd is given to keep."""
    storages, own = {}, {x.untyped_storage().data_ptr() for x in wrapped.parameters()}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = wrapped(*inputs)["loss"]
    loss.backward()
    return sum(size for address, size in storages.items() if address not in own)


def test_blocks_are_found_dropout_is_replayed_and_far_less_is_saved(monkeypatch):
    monkeypatch.setattr(recompute, "_LEAST_BYTES", 1 << 60)  # or level 0 would recompute activations too
    found = []
    for level in "01":
        monkeypatch.setenv("ORTMODULE_MEMORY_OPT_LEVEL", level)
        torch.manual_seed(0)
        wrapped = ORTModule(LanguageModel(depth=3, dropout=0.3))
        found.append((saved_bytes(wrapped, *batch(0)), [parameter.grad for parameter in wrapped.parameters()]))
    assert explain(wrapped).rewrites.count("recomputed_block") >= 6  # attention and feed-forward apart
    assert found[1][0] < 0.35 * found[0][0]
    torch.testing.assert_close(found[1][1], found[0][1])


def test_by_default_activations_and_norms_follow_from_what_is_saved_anyway(monkeypatch):
    found = []
    for least in (1 << 60, 0):
        monkeypatch.setattr(recompute, "_LEAST_BYTES", least)
        torch.manual_seed(0)
        wrapped = ORTModule(LanguageModel(depth=1, dropout=0.3))
        found.append((saved_bytes(wrapped, *batch(0)), [parameter.grad for parameter in wrapped.parameters()]))
    origins = " ".join(value.description for value in explain(wrapped).saved[0] if value.size >= 3 * 12 * 16 * 4)
    assert "Gelu" not in origins and "LayerNormalization" not in origins
    assert found[1][0] <= found[0][0] - 3 * 12 * (32 + 16) * 4
    torch.testing.assert_close(found[1][1], found[0][1])


def test_explain_shows_what_is_saved_and_skipped():
    wrapped, inputs = ORTModule(LanguageModel(1100, depth=1)), batch(0, vocabulary=1100)
    total = saved_bytes(wrapped, *inputs)
    (saved,), text = explain(wrapped).saved, str(explain(wrapped))
    assert 0 <= total - sum(value.size for value in saved) <= sum(x.untyped_storage().nbytes() for x in inputs)
    assert saved[0].size == 3 * 12 * 1100 * 4
    assert "0.2 MB: float32[36, 1100] from Add at language_models.py:" in text
    assert "GFLOP so far, in the products that can skip rows" in text


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


@pytest.mark.parametrize("eager_rng", [False, True])
def test_buffers_are_updated_once(eager_rng):
    def run(net):
        for _ in range(2):
            yield train_step(net, randn(4, 3, 5, 5))

    blocks = [Residual(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Dropout(0.5 * eager_rng)) for _ in range(3)]
    wrappers = []

    def wrap(model):
        wrappers.append(ORTModule(model, memory_opt_level=1, eager_rng=eager_rng))
        return wrappers[0]

    assert_parity(wrap, nn.Sequential(*blocks), run)
    assert explain(wrappers[0]).rewrites.count("recomputed_block") == 3


class Normalised(nn.Linear):
    def forward(self, x):
        return x + super().forward(x * x.square().mean(-1, keepdim=True).rsqrt())


def test_gradients_still_leave_block_by_block(monkeypatch):
    monkeypatch.setattr("ortmodule.compiler.training.stages.SMALLEST_STAGE", 0)
    wrapped = ORTModule(nn.Sequential(*(Normalised(4, 4) for _ in range(3))), memory_opt_level=1)
    wrapped(torch.randn(2, 4)).sum().backward()
    assert "recomputed_block" in explain(wrapped).rewrites
    assert sum(program.startswith("def backward") for program in explain(wrapped).programs) >= 3


def test_a_model_without_repeats_runs_as_it_is():
    assert_parity(
        lambda model: ORTModule(model, memory_opt_level=1), nn.Linear(3, 3), lambda net: [train_step(net, randn(2, 3))]
    )


def test_an_unknown_level_is_an_error():
    with pytest.raises(ValueError, match="expected 0, 1 or 2"):
        ORTModule(nn.Linear(1, 1), memory_opt_level=3)
