"""The CUDA path on fake tensors: dtypes under CUDA's autocast, and counts of launches and host waits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("triton")

from ortmodule import ORTModule, explain
from scripts.gpu_rehearsal import steps
from scripts.gpu_rehearsal.backward import backward
from scripts.gpu_rehearsal.budgets import broken_budgets
from scripts.gpu_rehearsal.counts import Counts
from scripts.gpu_rehearsal.device import pretended_gpu
from small_models import Program


@pytest.fixture
def gpu():
    with pretended_gpu() as gpu:
        yield gpu


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def assert_eager_dtypes(model, *arguments):
    with torch.autocast("cuda", torch.bfloat16):
        expected, found = model(*arguments), (net := ORTModule(model))(*arguments)
    assert [y.dtype for y in found] == [y.dtype for y in expected]
    assert len(explain(net).graphs) == 1 and not explain(net).graph_breaks
    return found


def test_cross_entropy_of_16_bit_logits_is_float32(gpu):
    def losses(m, x, labels, shares):
        return F.cross_entropy(x, labels), F.cross_entropy(x, labels, shares[0]), F.cross_entropy(x, shares)

    found = assert_eager_dtypes(Program(losses), half(4, 6), torch.arange(4).cuda(), half(4, 6).detach())
    assert {y.dtype for y in found} == {torch.float32}


def test_interpolation_is_float32_and_the_model_sees_it(gpu):
    def resize(m, x):
        nearest, linear = F.interpolate(x, scale_factor=2), F.interpolate(x, 4, mode="bilinear")
        return nearest, linear, x.to(nearest.dtype), F.interpolate(x, 1, mode="area")

    found = assert_eager_dtypes(Program(resize), half(1, 2, 2, 2))
    assert [y.dtype for y in found] == [torch.float32] * 3 + [torch.bfloat16]


def test_a_recurrent_layer_runs_under_autocast(gpu):
    model = Program(lambda m, x: [(both := m.cell(x))[0], *both[1]])
    model.cell = nn.LSTM(4, 4)
    found = assert_eager_dtypes(gpu.place(model), torch.empty(3, 2, 4, device="cuda"))
    assert {y.dtype for y in found} == {torch.bfloat16}


@pytest.mark.sweep
def test_a_loop_with_a_constant_gate_is_one_scan(gpu):
    def average(m, x):
        state = 0
        for step in x:
            state = 0.9 * state + step
        return [state]

    net = ORTModule(Program(average))
    (y,) = net(torch.empty(9, 4, device="cuda", requires_grad=True))
    assert y.is_cuda and "linear_scan" in explain(net).rewrites


def test_the_rule_of_counting(gpu):
    x, labels = torch.empty(4, 8, device="cuda"), torch.tensor([1, 0, 2]).cuda()
    with gpu.counting() as counts:
        (x.t() + x[:1].expand(4, 8).t()).view(8, 4)
    assert (counts.launches, counts.waits, counts.moved) == ({"add": 1}, {}, {"add": 4 * (32 + 8 + 32)})
    with gpu.counting() as counts:
        assert (labels != 0).nonzero().shape == (2, 1) and labels.sum().item() == 3
        assert labels.cpu().cuda().shape == (3,)
    assert counts.waits.total() == 4


def test_a_broken_budget_is_named():
    def counts(launches, waits=0):
        made = Counts()
        made.launches["mm"], made.waits["nonzero"] = launches, waits
        return made

    assert not broken_budgets("vit", steps.Step(counts(65, 1), Counts(), [], []), counts(100))
    assert len(broken_budgets("vit", steps.Step(counts(66, 2), counts(66, 1), [], []), counts(100))) == 3
    assert len(broken_budgets("t5", steps.Step(counts(101), Counts(), [], []), counts(100))) == 1


def test_batch_norm_takes_eagers_kernels_and_no_launch_for_each_buffer(gpu):
    def launches(layers, wrap):
        blocks = [part for _ in range(layers) for part in (nn.BatchNorm2d(4), nn.MaxPool2d(3, 1, 1))]
        net, x = wrap(gpu.place(nn.Sequential(*blocks))), torch.empty(2, 4, 5, 5, device="cuda")
        with gpu.counting() as counts:
            backward(net(x).sum())
        return counts.launches

    ours, eager = (launches(4, wrap) - launches(2, wrap) for wrap in (ORTModule, lambda model: model))
    assert ours <= eager and ours.total() == eager.total() - 2  # eager counts each layer's batches apart


def test_a_step_keeps_its_budgets(gpu):
    work = steps.on_gpu(gpu, "tiny_mlp", None)
    eager, ours = steps.count(gpu, work, work.model, 0), steps.count_ours(gpu, work, 1)
    assert not broken_budgets("tiny_mlp", ours, eager) and not ours.gaps
    assert any(name.startswith("generated_") for name in ours.counts.launches)
