"""The kernels of whole layers as Triton: interpreted, compiled for each target, and run where there is a GPU."""

import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ortmodule
from fusion_checks import LAYERS, ROW, Function, X, check, kernels_of, rotary
from ortmodule_kernels.generated import Kernel, gpu

pytest.importorskip("triton")

import triton_targets


def cross_entropy(logits):
    return F.cross_entropy(logits, torch.arange(6, device=logits.device) * 7, ignore_index=14)


def block(x, residual, bias, weight):
    hidden = F.layer_norm(F.dropout(F.gelu(x + bias), 0.1) + residual, ROW, weight, bias)
    return cross_entropy(rotary(hidden, bias.detach(), weight.detach()).flatten(0, 1)[:6].float())


ALL = LAYERS | {"cross entropy": (cross_entropy, (6, 38)), "rotary": (lambda x: rotary(x, *x.detach()[:2]), X)}
QUICK = ["layer norm with the residual", "cross entropy", "rotary"]


@pytest.fixture
def kernels(monkeypatch):
    """Sends CPU tensors to Triton."""
    made = {}
    monkeypatch.setattr("ortmodule.compiler.fusion.groups.kernel_for", lambda *_: None)
    monkeypatch.setattr(
        "ortmodule.operators.fused.kernel_for", lambda group, _: made.setdefault(group, Kernel(group, gpu.bind))
    )
    return made.values()


@pytest.mark.parametrize("layer", [pytest.param(name, marks=[pytest.mark.sweep] * (name not in QUICK)) for name in ALL])
def test_interpreted(layer, kernels):
    with triton_targets.interpreting(), np.errstate(all="ignore"), mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        check(Function(*ALL[layer]))
    assert len(kernels) >= 2 and all(kernel.is_generated for kernel in kernels)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("target", triton_targets.TARGETS, ids=lambda target: target.name)
def test_compiled(target, dtype, kernels, monkeypatch):
    monkeypatch.setattr(Kernel, "_check", lambda *_: None)  # nothing runs, so there is nothing to compare
    with triton_targets.compiling_for(target) as compiled:
        ortmodule.ORTModule(Function(block, X, X, ROW, ROW).to(dtype))().backward()
    assert len(compiled) >= len(kernels) >= 4


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:ortmodule does not use its kernel")
@pytest.mark.parametrize("layer", ALL)
def test_on_a_gpu(layer):
    model = Function(*ALL[layer]).cuda()
    wrapped = ortmodule.ORTModule(model)
    found, expected = wrapped(), model()
    dy = torch.randn_like(expected)
    gradients = [torch.autograd.grad(y, model.weights, dy) for y in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-5)
    assert all(any(name.startswith("fused_") for name in half) for half in kernels_of(wrapped))
