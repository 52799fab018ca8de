import copy
import functools
import io
import math
import pickle
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ortmodule.optim import AdamWMode, FP16_Optimizer, FusedAdam
from ortmodule_kernels import choice

pytestmark = pytest.mark.filterwarnings("error:.*(lr_scheduler|unscaled).*")

FUSED = functools.partial(FusedAdam, lr=1e-2, eps=1e-3, weight_decay=0.1, adam_w_mode=AdamWMode.ADAMW_TORCH)
ADAMW = functools.partial(torch.optim.AdamW, lr=1e-2, eps=1e-3, weight_decay=0.1)
SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
ADAGRAD = functools.partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.5)
OVERFLOWS = {2: math.inf, 3: math.nan, 11: -math.inf}
either_path = pytest.mark.parametrize("make", [FUSED, ADAMW], ids=["fused", "staged"])


class Network(nn.Module):
    def __init__(self, dtype=torch.float16, device="cpu"):
        super().__init__()
        torch.manual_seed(3)
        self.layers = nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 3)).to(dtype)
        self.gain = nn.Parameter(torch.ones(3))  # float32 among the halves
        self.unused = nn.Parameter(torch.ones(2, dtype=dtype))
        self.to(device)

    def forward(self, x):
        return (self.layers(x).float() * self.gain).square().mean()


def loss_of(model, step):
    torch.manual_seed(step)
    return model(torch.randn(8, 6).to(model.unused))


def train(model, optimizer, steps, max_norm=0.5):
    for step in steps:
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, step))
        if step in OVERFLOWS:
            model.layers[0].weight.grad[-1, -1] = OVERFLOWS[step]
        norm = optimizer.clip_master_grads(max_norm) if max_norm else None
        optimizer.step()
        yield norm


def in_two_groups(weights):
    return [{"params": weights[:4]}, {"params": weights[4:], "lr": 0.03}]


@pytest.mark.parametrize(
    ("make", "make_expected", "dtype", "max_norm"),
    [
        (FUSED, ADAMW, torch.float16, 0.5),
        (FUSED, ADAMW, torch.bfloat16, None),
        (SGD, SGD, torch.float16, 0.5),
        (ADAGRAD, ADAGRAD, torch.float16, None),
    ],
    ids=["fused", "fused bfloat16", "sgd", "adagrad"],
)
def test_equals_master_weights_under_torchs_scaler(device, make, make_expected, dtype, max_norm):
    model = Network(dtype, device)
    weights = list(model.parameters())
    masters = [weight.detach().float().clone() for weight in weights]
    expected, scaler = make_expected(in_two_groups(masters)), torch.amp.GradScaler(device, 2.0**21, growth_interval=3)
    scaler.scale(masters[0])
    optimizer = FP16_Optimizer(make(in_two_groups(weights)), init_scale=2.0**21, growth_interval=3)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in (optimizer, expected)]
    skipped = 0
    for norm in train(model, optimizer, range(20), max_norm):
        for master, weight in zip(masters, weights):  # a step leaves the scaled gradients in place
            master.grad = None if weight.grad is None else weight.grad.float().clone()
        scaler.unscale_(expected)
        if max_norm:
            expected_norm = nn.utils.clip_grad_norm_(masters, max_norm)
            assert_close(*(x.nan_to_num(-1, -1) for x in (norm, expected_norm)))
        before = scaler.get_scale()
        scaler.step(expected)
        scaler.update()
        assert (optimizer.loss_scale, optimizer.overflow) == (scaler.get_scale(), scaler.get_scale() < before)
        skipped += optimizer.overflow
        for scheduler in schedulers * (not optimizer.overflow):
            scheduler.step()
    own_masters = [optimizer.state.get(weight, {}).get("master_weight", weight.float()) for weight in weights]
    assert_close(own_masters, masters)
    assert all(torch.equal(master.to(weight.dtype), weight) for master, weight in zip(own_masters, weights))
    assert len(OVERFLOWS) <= skipped < 14
    assert optimizer.state_dict()["loss_scaler"] == scaler.state_dict()


@either_path
def test_an_overflow_changes_no_weight_and_no_moment(device, make):
    model = Network(device=device)
    optimizer = FP16_Optimizer(make(model.parameters()), init_scale=64)
    list(train(model, optimizer, range(2)))
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    list(train(model, optimizer, [2, 3]))
    before[1]["loss_scaler"] |= {"scale": 16.0, "_growth_tracker": 0}
    assert_close((model.state_dict(), optimizer.state_dict()), before, rtol=0, atol=0)


def test_a_wrapped_model_takes_two_passes(wrap, device, kernel_name):
    model = Network(device=device)
    optimizer = FP16_Optimizer(FUSED(model.layers.parameters()), init_scale=64)
    with choice.recording() as used:
        list(train(wrap(model), optimizer, [0]))
    passes = [(operator, name) for operator, name in used if operator.startswith("multi_tensor")]
    assert passes == [("multi_tensor_sum_of_squares", kernel_name), ("multi_tensor_adam", kernel_name)]
    assert not optimizer.overflow


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    model = Network(device="cuda")
    optimizer = FP16_Optimizer(FUSED(model.parameters()))
    list(train(model, optimizer, [0]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.clip_master_grads(1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@either_path
def test_a_checkpoint_or_pickle_resumes_exactly(make):
    model, restored = Network(), Network()
    optimizer = FP16_Optimizer(make(model.parameters()), init_scale=64, growth_interval=3)
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    list(train(model, optimizer, range(6)))
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    resumed = FP16_Optimizer(make(restored.parameters()))
    for target, state in zip((restored, resumed), torch.load(io.BytesIO(file.getvalue()), weights_only=True)):
        target.load_state_dict(state)
    pairs = [(model, optimizer), (restored, resumed), pickle.loads(pickle.dumps((model, optimizer)))]
    for pair in pairs:
        list(train(*pair, range(6, 10)))
    for _, other in pairs[1:]:
        for key in "state", "master_weights", "loss_scaler":
            assert_close(other.state_dict()[key], optimizer.state_dict()[key], rtol=0, atol=0)


def test_state_moves_to_and_from_adamw():
    model = Network()
    optimizer, plain = FP16_Optimizer(FUSED(model.parameters()), init_scale=64), ADAMW(Network().float().parameters())
    list(train(model, optimizer, range(5)))
    plain.load_state_dict(optimizer.state_dict())
    (back := FP16_Optimizer(FUSED(model.parameters()))).load_state_dict(plain.state_dict())
    assert_close(back.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    assert back.state_dict()["state"][2]["step"] == 3
    with pytest.raises(ValueError, match="master weights do not match"):
        FP16_Optimizer(FUSED(Network().float().parameters())).load_state_dict(optimizer.state_dict())


@either_path
def test_small_updates_add_up_and_edits_to_the_model_survive(make):
    weight = nn.Parameter(torch.ones(2).half())
    optimizer = FP16_Optimizer(
        make([weight], lr=1e-4, weight_decay=0.0), init_scale=8, dynamic=False, growth_interval=1
    )
    for step in range(20):
        if step == 10:
            weight.data[1] = 0.5
        optimizer.step(lambda: optimizer.zero_grad() or optimizer.backward(weight.sum()))
    assert_close(optimizer.state_dict()["master_weights"][0], torch.tensor([0.998, 0.499]))
    assert optimizer.loss_scale == 8


def test_gradients_of_a_plain_backward_are_not_divided():
    weight = nn.Parameter(torch.ones(2).half())
    optimizer = FP16_Optimizer(torch.optim.SGD([weight], lr=0.5))
    weight.sum().backward()
    with pytest.warns(UserWarning, match="unscaled"):
        optimizer.step()
    assert weight.eq(0.5).all()


def test_sparse_gradients_accumulation_and_added_groups():
    table, late = nn.Embedding(4, 2, sparse=True), nn.Parameter(torch.zeros(2).half())
    optimizer = FP16_Optimizer(torch.optim.SGD(table.parameters(), lr=1.0), init_scale=4)
    optimizer.add_param_group({"params": late})
    before = table.weight.detach().clone()
    for _ in range(2):
        optimizer.backward(table(torch.tensor([1])).sum() + late.sum())
    assert optimizer.clip_master_grads(1.0) == 4
    optimizer.step()
    assert_close((before - table.weight)[:2], torch.tensor([[0, 0], [0.5, 0.5]]))
    assert late.eq(-0.5).all()
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group({"params": late})


def test_what_cannot_be_wrapped_is_told_what_to_use():
    apex, plain = SGD(Network().parameters()), SGD(Network().parameters())
    apex._amp_stash = object()
    zero = type("Zero", (), {"__module__": "deepspeed.runtime.zero.stage_1_and_2", "optimizer": plain})()
    for optimizer, keywords, name in [
        (apex, {}, "Apex"),
        (types.SimpleNamespace(optimizer=zero), {}, "DeepSpeed"),
        (plain, {"get_horizontal_model_parallel_rank": int}, "Megatron"),
    ]:
        with pytest.raises(NotImplementedError, match=f"{name}.*FusedAdam"):
            FP16_Optimizer(optimizer, **keywords)
    with pytest.raises(TypeError, match="no argument 'scale'"):
        FP16_Optimizer(plain, scale=2)
    with pytest.raises(TypeError, match="not FP16_Optimizer"):
        FP16_Optimizer(FP16_Optimizer(plain))
