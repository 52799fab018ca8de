import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ortmodule.optim import AdamWMode, FP16_Optimizer, FusedAdam
from ortmodule_kernels import choice


def parameters(device="cpu", dtype=torch.float32):
    torch.manual_seed(2)
    tensors = [torch.randn(shape) for shape in [(5, 7), (), (0,), (33,), (2, 3, 4, 5), (6, 8)]]
    tensors[4] = tensors[4].contiguous(memory_format=torch.channels_last)
    tensors = [tensor.to(device, dtype) for tensor in tensors]
    return [nn.Parameter(tensor) for tensor in [*tensors[:5], tensors[5][:, ::2]]]


def grouped(weights):
    return [{"params": weights[:3]}, {"params": weights[3:], "lr": 3e-3, "weight_decay": 0.0, "betas": (0.0, 0.9)}]


def ours(weights):
    return FusedAdam(grouped(weights), lr=1e-2, eps=1e-8, weight_decay=0.1, adam_w_mode=AdamWMode.ADAMW_TORCH)


def torchs(weights):
    return torch.optim.AdamW(grouped(weights), lr=1e-2, eps=1e-8, weight_decay=0.1)


def run(optimizer, steps, scheduler=None):
    """Some parameters miss some steps."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for step in steps:
        torch.manual_seed(step)
        for index, weight in enumerate(weights):
            gradient = torch.randn(weight.shape) * 10.0 ** (index - 4)
            weight.grad = None if (step + index) % 4 == 0 else gradient.to(weight)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return weights


def test_follows_adamw_for_200_steps(device, kernel_name):
    optimizers = ours(parameters(device)), torchs(parameters(device))
    with choice.recording() as used:
        weights = [run(o, range(200), torch.optim.lr_scheduler.OneCycleLR(o, 1e-2, 201)) for o in optimizers]
    assert used == [("multi_tensor_adam", kernel_name)] * 400
    assert_close(*weights, rtol=1e-5, atol=2e-6)
    assert_close(*(o.state_dict()["state"] for o in optimizers), check_device=False)


@pytest.mark.parametrize("bias_correction", [True, False])
@pytest.mark.parametrize("mode", AdamWMode)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_mode_follows_its_formula(mode, bias_correction, dtype):
    lr, b1, b2, eps, decay = 0.1, 0.8, 0.9, 0.05, 0.2
    weight = nn.Parameter(torch.randn(40, dtype=dtype))
    optimizer = FusedAdam([weight], lr, bias_correction, (b1, b2), eps, mode, decay)
    p, m, v, own_steps = weight.detach().double().clone(), 0, 0, 0
    for step in range(1, 9):
        weight.grad = None if step in (1, 4) else torch.randn_like(weight)
        optimizer.step()
        if weight.grad is None:
            continue
        own_steps += 1
        t = own_steps if mode == AdamWMode.ADAMW_TORCH else step
        c1, c2 = (1 - b1**t, 1 - b2**t) if bias_correction else (1, 1)
        g = weight.grad.double() + (decay * p if mode == AdamWMode.ADAM_L2_REGULARIZATION else 0)
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        if mode == AdamWMode.ADAMW_TORCH:
            p = p - lr * decay * p - lr / c1 * m / (v.sqrt() / c2**0.5 + eps)
        else:
            p = p - lr * c2**0.5 / c1 * m / (v.sqrt() + eps)
            p = p - lr * decay * p if mode == AdamWMode.ADAMW_TRANSFORMERS else p
    assert_close(weight.detach(), p.to(dtype))
    assert optimizer.param_groups[0]["step"] == 8


def test_16_bit_parameters_keep_16_bit_state(device):
    weights, expected = parameters(device, torch.bfloat16), parameters(device)
    run(optimizer := ours(weights), range(1, 3))
    assert optimizer.state[weights[0]]["exp_avg"].dtype == torch.bfloat16
    assert_close(weights, run(torchs(expected), range(1, 3)), check_dtype=False, rtol=2**-6, atol=1e-3)


@pytest.mark.parametrize("order", [(ours, torchs, ours), (torchs, ours, torchs)], ids=["ours first", "torch first"])
def test_state_moves_to_and_from_adamw(device, order):
    weights, saved = parameters(device), None
    for stage, make in enumerate(order):
        optimizer = make(weights)
        if saved:
            optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        run(optimizer, range(5 * stage, 5 * stage + 5))
        torch.save(optimizer.state_dict(), saved := io.BytesIO())
    assert_close(weights, run(torchs(parameters(device)), range(15)))


def test_loads_a_checkpoint_that_counts_steps_by_group():
    run(first := FusedAdam(parameters()), range(3))
    saved = copy.deepcopy(first.state_dict())
    for state in saved["state"].values():
        del state["step"]
    second = FusedAdam(copy.deepcopy(first.param_groups[0]["params"]))
    second.load_state_dict(saved)
    assert_close(run(second, range(3, 6)), run(first, range(3, 6)), rtol=0, atol=0)


def test_a_pickle_keeps_the_mode():
    run(optimizer := ours(parameters()), range(2))
    twin = pickle.loads(pickle.dumps(optimizer))
    assert_close(run(twin, range(2, 5)), run(optimizer, range(2, 5)), rtol=0, atol=0)


def test_autograd_notices_the_update():
    weight = nn.Parameter(torch.ones(3))
    loss = weight.square().sum()
    assert FusedAdam([weight]).step(lambda: loss.backward(retain_graph=True) or loss) is loss
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_zero_grad():
    weights = run(optimizer := FusedAdam(parameters(), set_grad_none=False), [1])
    optimizer.zero_grad()
    assert not weights[0].grad.any() and weights[3].grad is None
    optimizer.zero_grad(set_to_none=True)
    assert all(weight.grad is None for weight in weights)


def test_bad_input():
    for arguments in {"lr": -1}, {"betas": (0.9, 1.0)}, {"adam_w_mode": 7}:
        with pytest.raises(ValueError, match=r"must be|not a valid"):
            FusedAdam(parameters(), **arguments)
    with pytest.raises(ValueError, match="amsgrad"):
        FusedAdam(parameters()).load_state_dict(torch.optim.AdamW(parameters(), amsgrad=True).state_dict())
    run(other := FusedAdam(parameters()[::-1]), [1])
    (optimizer := FusedAdam(parameters())).load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="shapes"):
        run(optimizer, [1])
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        FusedAdam([weight]).step()


def test_sharded_parameters(tmp_path):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        mesh, plain = init_device_mesh("cpu", (1,)), nn.Parameter(torch.randn(4, 3))
        sharded = nn.Parameter(distribute_tensor(plain.detach().clone(), mesh, [Shard(0)]))
        for weight in plain, sharded:
            weight.grad = weight.detach().cos()
            FusedAdam([weight], lr=0.1).step()
        assert_close(sharded.full_tensor(), plain)
        with pytest.raises(TypeError, match="sharded"):
            FP16_Optimizer(FusedAdam([sharded]))
    finally:
        torch.distributed.destroy_process_group()
