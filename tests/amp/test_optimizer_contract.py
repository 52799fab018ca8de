"""Our optimizers under the tools that expect a `torch.optim.Optimizer`."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim import SGD, AdamW, lr_scheduler
from torch.testing import assert_close

from ortmodule.optim import FP16_Optimizer, FusedAdam

pytestmark = pytest.mark.filterwarnings("error:.*(lr_scheduler|serialized).*")
plain_backward = pytest.mark.filterwarnings("ignore:.*unscaled")
either_path = pytest.mark.parametrize("inner", [FusedAdam, AdamW])


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.gain = nn.Linear(4, 3).half(), nn.Parameter(torch.ones(3))

    def forward(self, phase=0):
        return (self.linear((torch.arange(4) + phase).sin().to(self.linear.weight)) * self.gain).square().mean()


def mixed(inner, **options):
    model = Mixed()
    return model, FP16_Optimizer(inner(model.parameters(), lr=0.01), **{"init_scale": 64} | options)


def train(model, optimizer, phases):
    for phase in phases:
        getattr(optimizer, "backward", torch.Tensor.backward)(model(phase))
        optimizer.step()
        optimizer.zero_grad()


def descending(**options):
    """The gradient of `weight.sum()` moves it by one."""
    weight = nn.Parameter(torch.zeros(2).half())
    return weight, FP16_Optimizer(SGD([weight], lr=1.0), **{"init_scale": 64, "growth_interval": 1} | options)


@either_path
def test_groups_and_state_name_the_models_own_parameters(inner):
    model, optimizer = mixed(inner)
    optimizer.add_param_group({"params": (late := nn.Parameter(torch.ones(2).half())), "lr": 0.5})
    optimizer.backward(model() + late.sum())
    optimizer.step()
    own = [*model.parameters(), late]
    assert [id(p) for group in optimizer.param_groups for p in group["params"]] == list(map(id, own))
    assert set(optimizer.state) == set(own)
    assert {optimizer.state[p]["exp_avg"].dtype for p in own} == {torch.float32}
    assert_close(late.detach(), torch.full((2,), 0.5).half(), atol=0.01, rtol=0)


@plain_backward
@pytest.mark.parametrize(("clip", "moved"), [(nn.utils.clip_grad_norm_, 0.5**1.5), (nn.utils.clip_grad_value_, 0.5)])
def test_clipping_through_the_groups(clip, moved):
    weight, optimizer = descending()

    def closure():
        (loss := weight.sum() + 3).backward()
        clip(optimizer.param_groups[0]["params"], 0.5)
        return loss

    assert optimizer.step(closure) == 3
    assert weight.tolist() == pytest.approx([-moved] * 2, rel=1e-2)


@either_path
@pytest.mark.parametrize("on_inner", [False, True])
def test_step_hooks_run_once_and_see_the_old_and_the_new_weights(inner, on_inner):
    model, optimizer = mixed(inner)
    target, seen, before = optimizer.optimizer if on_inner else optimizer, [], model.linear.weight.clone()
    handles = [
        register(lambda given, *_: seen.append(model.linear.weight.clone() if given is target else None))
        for register in (target.register_step_pre_hook, target.register_step_post_hook)
    ]
    train(model, optimizer, [0])
    after = model.linear.weight.clone()
    for handle in handles:
        handle.remove()
    train(model, optimizer, [1])
    assert_close(seen, [before, after], rtol=0, atol=0)
    assert not torch.equal(before, after)


def test_a_hook_before_the_step_changes_its_gradients():
    weight, optimizer = descending()
    optimizer.register_step_pre_hook(lambda *_: weight.grad.mul_(3) is None or None)
    optimizer.backward(weight.sum())
    optimizer.step()
    assert weight.tolist() == [-3, -3]


@pytest.mark.parametrize("wrapped", [False, True])
def test_state_dict_hooks_see_and_replace_the_whole_state(wrapped):
    model, optimizer = mixed(FusedAdam)
    optimizer, calls = optimizer if wrapped else FusedAdam(model.parameters()), []
    train(model, optimizer, [0])
    keys = optimizer.state_dict().keys()
    optimizer.register_state_dict_pre_hook(calls.append)
    optimizer.register_state_dict_post_hook(lambda _, state: {"boxed": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["boxed"])
    optimizer.register_load_state_dict_post_hook(calls.append)
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert list(saved) == ["boxed"] and saved["boxed"].keys() == keys and calls == [optimizer] * 2
    copy.deepcopy(optimizer).state_dict()
    assert len(calls) == 2


@plain_backward
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("actions", "moved"),
    [
        ("scaled step none plain step", 2),
        ("scaled step zero plain step", 2),
        ("scaled step zero scaled step", 2),
        ("scaled none plain step", 1),
        ("scaled zero plain step", 1),
        ("scaled plain step", 2),
        ("plain scaled step", 2),
        ("scaled step own plain scaled plain step", 4),
        ("scaled step step", 2),
        ("scaled step scaled step", 3),
        ("scaled step plain step", 3),
        ("scaled grad step", 1),
        ("scaled grad scaled step", 2),
        ("other scaled step", 2),
        ("scaled other step", 2),
    ],
)
def test_gradients_count_once_whichever_backward_made_them(actions, moved, sparse):
    weight = nn.Parameter(torch.zeros(1, 2, dtype=torch.float32 if sparse else torch.float16))
    earlier, optimizer = (FP16_Optimizer(SGD([weight], lr=1.0), init_scale=64, growth_interval=1) for _ in range(2))
    _, other = descending(init_scale=8)

    def loss():
        return nn.functional.embedding(torch.tensor([0]), weight, sparse=sparse).sum()

    do = {
        "scaled": lambda: optimizer.backward(loss()),
        "plain": lambda: loss().backward(),
        "other": lambda: other.backward(loss()),
        "grad": lambda: assert_close(torch.autograd.grad(loss(), weight)[0].to_dense(), torch.ones_like(weight)),
        "none": nn.ParameterList([weight]).zero_grad,
        "zero": functools.partial(nn.ParameterList([weight]).zero_grad, set_to_none=False),
        "own": functools.partial(optimizer.zero_grad, set_to_none=False),
        "step": optimizer.step,
    }
    for action in actions.split():
        do[action]()
    assert weight.tolist() == [[-moved] * 2] and not earlier.state


def test_zeros_stay_zeros_under_a_scale_that_float16_cannot_hold():
    weight, optimizer = descending(init_scale=2**20)
    (weight.sum() * 0).backward()
    optimizer.backward(weight.float().sum() / 2**10)
    optimizer.step()
    assert weight.tolist() == [-(2**-10)] * 2


@plain_backward
def test_an_overflow_after_the_norm_was_taken_still_skips_the_step():
    weight, optimizer = descending()
    weight.sum().backward()
    optimizer.clip_master_grads(10)
    (weight.sum() * torch.inf).backward()
    optimizer.step()
    assert optimizer.overflow and not weight.any()


@either_path
@pytest.mark.parametrize("on_inner", [False, True])
def test_a_scheduler_sets_rate_and_momentum_also_after_a_load(inner, on_inner):
    model, optimizer = mixed(inner)
    expected = AdamW([nn.Parameter(torch.ones(1))])
    targets = optimizer.optimizer if on_inner else optimizer, expected
    schedulers = [lr_scheduler.OneCycleLR(target, 0.1, total_steps=8) for target in targets]
    for phase in range(3):
        train(model, optimizer, [phase])
        expected.step()
        optimizer.load_state_dict(optimizer.state_dict())
        for scheduler in schedulers:
            scheduler.step()
    assert all(optimizer.optimizer.param_groups[0][key] == expected.param_groups[0][key] for key in ("lr", "betas"))


@either_path
def test_the_inner_optimizer_loads_its_state_unrounded(inner):
    (model, optimizer), (_, fresh) = mixed(inner), mixed(inner)
    train(model, optimizer, range(2))
    fresh.optimizer.load_state_dict(saved := optimizer.optimizer.state_dict())
    assert_close(fresh.optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*single process", "error:.*unscaled")
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(("inner", "wrapped"), [(FusedAdam, True), (AdamW, True), (SGD, True), (FusedAdam, False)])
def test_a_distributed_checkpoint_resumes_exactly(inner, wrapped, flat, tmp_path):
    def make():
        model = Mixed().float()
        return mixed(inner, growth_interval=2) if wrapped else (model, inner(model.parameters()))

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options)))

    options, first, resumed = StateDictOptions(flatten_optimizer_state_dict=flat), make(), make()
    train(*first, range(3))
    checkpoint.save(state_of(*first), checkpoint_id=tmp_path)
    checkpoint.load(state := state_of(*resumed), checkpoint_id=tmp_path)
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options)
    for pair in first, resumed:
        train(*pair, range(3, 5))
    assert_close(*([part.state_dict() for part in pair] for pair in (resumed, first)), rtol=0, atol=0)


def test_a_dropped_optimizer_is_freed_at_once_and_leaves_no_hooks():
    model, optimizer = mixed(AdamW)
    train(model, optimizer, [0])
    gc.collect()
    master = weakref.ref(optimizer.state[model.linear.weight]["master_weight"])
    del optimizer
    assert master() is None and not model.linear.weight._backward_hooks
