import copy
import math
import pickle

import pytest
import torch
from torch import nn

from ortmodule.amp import GradScaler
from ortmodule_kernels import choice

OVERFLOWS = {2: math.inf, 3: math.nan, 11: -math.inf}


def train(model, scaler, device, clip=False, **options):
    """The scale after each step, and whether the step was skipped."""
    torch.manual_seed(1)
    optimizer, history = torch.optim.AdamW(model.parameters(), **options), []
    first = next(model.parameters())
    for step in range(16):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = model(torch.randn(8, 6, device=device)).float().square().mean()
        scaler.scale(loss).backward()
        if step in OVERFLOWS:
            first.grad[-1, -1] = OVERFLOWS[step]
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        before = first.detach().clone()
        scaler.step(optimizer)
        scaler.update()
        history.append((scaler.get_scale(), torch.equal(before, first)))
    return history


def network(device):
    return nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 3)).to(device)


@pytest.mark.parametrize("options", [{}, {"clip": True}, {"fused": True}], ids=str)
def test_decisions_weights_and_state_are_torchs(device, kernel_name, options):
    model = network(device)
    twin = copy.deepcopy(model)
    ours, theirs = (kind(device, 2.0**20, 3.0, 0.3, growth_interval=3) for kind in (GradScaler, torch.amp.GradScaler))
    with choice.recording() as used:
        history = train(model, ours, device, **options)
    assert used == [("multi_tensor_scale", kernel_name)] * 16
    assert history == train(twin, theirs, device, **options)
    assert len(OVERFLOWS) < sum(skipped for _, skipped in history) < 12
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert ours.state_dict() == theirs.state_dict() == pickle.loads(pickle.dumps(ours)).state_dict()


def test_both_scalers_train_a_wrapped_model_like_eager(wrap, device):
    model = network(device)
    arguments = {"device": device, "init_scale": 1024.0, "growth_interval": 4}
    expected = train(copy.deepcopy(model), torch.amp.GradScaler(**arguments), device)
    wrapped, start = wrap(model), copy.deepcopy(model.state_dict())
    for kind in GradScaler, torch.amp.GradScaler:
        wrapped.load_state_dict(start)
        assert train(wrapped, kind(**arguments), device) == expected


def test_sparse_gradients_are_unscaled_and_float16_ones_refused():
    table, scaler = nn.Embedding(4, 2, sparse=True), GradScaler("cpu")
    scaler.scale(table(torch.tensor([1])).sum()).backward()
    scaler.unscale_(torch.optim.SGD(table.parameters()))
    scaler.update()  # it knows optimizers by `id`, which the next one may get again
    assert table.weight.grad.to_dense().sum() == 2
    half = nn.Parameter(torch.ones(2).half())
    half.grad = torch.ones(2).half()
    with pytest.raises(ValueError, match="FP16 gradients"):
        scaler.unscale_(torch.optim.SGD([half]))
