"""The loss's own kernels in Triton, which no test on the CPU reaches otherwise."""

import os
from unittest import mock

import pytest
import torch

from ortmodule_kernels import cross_entropy
from ortmodule_kernels.cross_entropy import Operands, Options, blocks
from ortmodule_kernels.generated import Kernel, gpu

OPTIONS = Options(smoothing=0.1, scale=0.5, cap=3.0)


def operands(device="cpu"):
    labels = torch.tensor([3, -100, 69, 0, -100, 41])
    tensors = [torch.randn(6, 8), torch.randn(70, 8), torch.randn(70), labels, torch.rand(70)]
    return Operands(*(x.to(device) for x in tensors), None)


def run(given):
    loss, rows, statistics = cross_entropy.forward(given, OPTIONS)
    return [loss, *cross_entropy.backward(torch.ones_like(loss), rows, statistics, given, OPTIONS, [True] * 3)]


def expected(given):
    leaves = [x.clone().requires_grad_() for x in given[:3]]
    loss = cross_entropy.reference(Operands(*leaves, *given[3:]), OPTIONS)
    return [loss.detach(), *torch.autograd.grad(loss, leaves)]


@pytest.fixture
def triton_kernels(monkeypatch):
    pytest.importorskip("triton")
    import ortmodule_kernels.generated.triton_library  # noqa: F401  (before the interpreter is switched on)

    made = {}
    monkeypatch.setattr(blocks, "kernel_for", lambda group, _: made.setdefault(group, Kernel(group, gpu.bind)))
    monkeypatch.setattr(cross_entropy.problem, "CPU_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(cross_entropy.problem, "LEAST_CLASSES", 35)
    return made


@pytest.mark.filterwarnings("ignore:overflow")  # in the lanes past a row's end
def test_triton_in_its_interpreter(triton_kernels):
    import triton_targets

    given = operands()
    with triton_targets.interpreting(), mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        torch.testing.assert_close(run(given), expected(given))
    assert [kernel.is_generated for kernel in triton_kernels.values()] == [True, True]


def test_triton_compiles_for_every_target(triton_kernels, monkeypatch):
    import triton_targets

    monkeypatch.setattr(Kernel, "_check", lambda *_: None)  # nothing runs, so there is nothing to compare
    for target in triton_targets.TARGETS:
        triton_kernels.clear()
        with triton_targets.compiling_for(target) as compiled:
            run(operands())
        assert len(compiled) >= 2


@pytest.mark.gpu
def test_on_a_gpu():
    given = operands("cuda")
    torch.testing.assert_close(run(given), expected(given), rtol=1e-4, atol=1e-5)
