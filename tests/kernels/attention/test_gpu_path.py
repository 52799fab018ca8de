"""Which back end answers on a pretended GPU, what it is handed, and what that costs."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from triton.runtime.errors import OutOfResources

from ortmodule_kernels import attention, choice
from ortmodule_kernels.attention import Options, Spans, dispatch, flash, libraries
from ortmodule_kernels.attention.dispatch import BACK_ENDS
from ortmodule_kernels.attention.problem import Problem
from scripts.gpu_rehearsal.device import pretended_gpu

from .cases import CASES, Case, check, through_api

aten, HALF = torch.ops.aten, torch.bfloat16


@pytest.fixture
def gpu():
    with pretended_gpu() as gpu:
        yield gpu


@pytest.fixture
def eager_would(gpu, monkeypatch):
    """Torch's checks ask the driver."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in "cudnn", "flash":
        monkeypatch.setattr(torch.backends.cuda, f"can_use_{name}_attention", lambda _: True)


def capability(*numbers):
    return mock.patch.object(torch.cuda, "get_device_capability", lambda _: numbers)


def operands(bias=None, keep=False, B=2, H=8, G=2, M=128, D=64):
    q, k, v, grad = (torch.empty(B, M, n, D, dtype=HALF, device="cuda").transpose(1, 2) for n in (H, G, G, H))
    bias = bias and torch.empty(1, H, M, M, dtype=bias, device="cuda")
    return q, k, v, bias, torch.empty(B, 1, M, M, dtype=torch.bool, device="cuda") if keep else None, grad


def step(gpu, options, seed=0, **sizes):
    tensors = operands(**sizes)
    with gpu.counting() as counts, choice.recording() as used:
        results = through_api(*tensors, options, seed=seed)
    assert [x.shape for x in results[:4]] == [tensors[index].shape for index in (5, 0, 1, 2)] and not counts.waits
    (name,) = {name for _, name in used}
    return name, counts.launches


@pytest.mark.parametrize(("numbers", "expected"), [((9, 0), "cudnn"), ((8, 0), "aten_flash")])
def test_eagers_kernel_is_the_favourite_and_copies_no_keys(gpu, eager_would, numbers, expected):
    with capability(*numbers):
        name, launches = step(gpu, Options(causal=True))
    assert name == expected
    assert {name for name in launches if "attention" not in name} == {"constant_pad_nd", "add"}  # for the stats


def test_cudnn_competes_with_a_mask_too(gpu, eager_would):
    assert step(gpu, Options(), keep=True)[0] == "flash"
    assert step(gpu, Options(use_flash=False), keep=True)[0] == "cudnn_masked"


def test_triton_takes_three_launches_and_a_mask_two_more(gpu, eager_would):
    seed = torch.empty((), dtype=torch.int64, device="cuda")
    assert step(gpu, Options(dropout=0.1), seed)[1] == {"forward": 1, "backward_queries": 1, "backward_keys": 1}
    assert step(gpu, Options(dropout=0.1), seed, keep=True)[1].total() == 5


def test_packed_rows_cost_no_launch_and_no_wait(gpu):
    q, k, v, _, _, grad = operands(B=1, M=300)
    spans = Spans(torch.empty(4, 3, dtype=torch.int64, device="cuda"), 128)
    arguments = q, k, v, None, None, torch.empty((), dtype=torch.int64, device="cuda"), Options(dropout=0.1)
    with gpu.counting() as counts:
        out, stats = attention.forward(*arguments, queries=spans, keys=spans)
        attention.backward(grad, *arguments[:5], out, stats, *arguments[5:], queries=spans, keys=spans)
    assert counts.launches == {"forward": 1, "backward_queries": 1, "backward_keys": 1} and not counts.waits


def test_backward_with_a_bias_does_not_wait(gpu):
    assert step(gpu, Options(use_efficient=True), bias=HALF)[0] == "efficient"


def test_a_float32_bias_is_not_rounded(gpu, eager_would):
    assert step(gpu, Options(use_flash=False), bias=torch.float32)[0] == "aten"
    assert step(gpu, Options(use_flash=False, nan_rows=True), bias=HALF)[0] == "cudnn_masked"


def test_below_sm_80_atens_kernel_gets_no_bfloat16(gpu):
    with capability(7, 5):
        assert dispatch._settled(Problem.checked(*operands()[:5], 1, Options(dropout=0.1)), False) is None
        halves = [x.half() for x in operands()[:3]]
        assert dispatch._settled(Problem.checked(*halves, None, None, 1, Options(dropout=0.1)), False) == "efficient"


def test_atens_dropout_gets_a_host_seed_which_a_cuda_graph_refuses(gpu):
    device, options = torch.device("cuda", 0), Options(dropout=0.1, use_flash=False)
    assert attention.needs_host_seed(device, False, None) and attention.needs_host_seed(device, None, True)
    assert not attention.needs_host_seed(device, None, None)
    assert step(gpu, options, torch.empty((), dtype=torch.int64, device="cuda"))[0] == "aten"
    with gpu.counting(recording=True), pytest.raises(RuntimeError, match="repeat one dropout mask"):
        attention.forward(*operands()[:5], 1, options)


@pytest.mark.parametrize("masks", [{}, {"keep": True}, {"bias": HALF}], ids=str)
def test_a_trial_is_small(gpu, masks, monkeypatch):
    monkeypatch.setattr(torch, "Generator", lambda _: SimpleNamespace(manual_seed=lambda _: None))
    problem = Problem.checked(*operands(**masks, B=16, H=64, G=32, M=4096, D=128)[:5], 0, Options())
    (sample, *_), _ = dispatch._trial(problem, False, None)
    assert sample.q.numel() >= 2**19 and max(x.numel() for x in sample[:5] if x is not None) <= 2**23


def test_tiles_shrink_until_they_fit(gpu, monkeypatch):
    def launch(kernel, *args, num_stages, **kwargs):
        stages.append(num_stages)
        if num_stages > 2:
            raise OutOfResources(2, 1, "shared memory")

    stages = []
    monkeypatch.setattr(flash, "_fitting", {})
    monkeypatch.setattr(gpu, "launch", launch)
    for _ in range(2):
        attention.forward(*operands()[:5], 0, Options(use_flash=True))
    assert stages == [3, 2, 2]


@pytest.mark.parametrize(
    "case", [CASES["grouped"], CASES["empty rows, zero"], Case(bias="B11N", padding=-math.inf, G=1, D=7, E=7)]
)
def test_what_cudnn_is_handed_means_the_problem(case, monkeypatch):
    """With ATen's CPU kernel in its place."""

    def forward(q, k, v, mask, _, rate, causal, scale):
        out, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, rate, causal, attn_mask=mask, scale=scale
        )
        return out, log_sum[..., None]

    def backward(grad, q, k, v, out, log_sum, _seed, _offset, mask, *rest, scale):
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, log_sum[..., 0], *rest[-2:], attn_mask=mask, scale=scale
        )

    name = "_scaled_dot_product_cudnn_attention"
    monkeypatch.setattr(libraries, "aten", SimpleNamespace(**{name: forward, f"{name}_backward": backward}))
    check(BACK_ENDS["cudnn_masked"], case, torch.float32)
