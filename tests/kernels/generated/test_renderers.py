"""Random groups through the C++ and Triton renderers, against eager."""

import functools
import os
import platform
import shlex
from unittest import mock

import numpy as np
import pytest
import torch

from ortmodule_kernels import toolchain
from ortmodule_kernels.generated import Kernel, cpp, gpu, kernel_for, reference
from random_groups import SEED, RandomGroup

DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16]
SHAPES = [(1,), (37,), (5, 1), (3, 16), (2, 3, 67), (2, 3, 2, 5), (131, 9)]


def seeds(quick, all):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(quick, all))]


def random_group(seed):
    return RandomGroup(seed, DTYPES[seed % len(DTYPES)])


@pytest.fixture
def targets():
    pytest.importorskip("triton")
    import ortmodule_kernels.generated.triton_library  # noqa: F401  (before the interpreter is switched on)
    import triton_targets

    return triton_targets


@pytest.mark.parametrize("seed", seeds(16, 80))
def test_cpp(seed):
    case = random_group(seed)
    for shape in [*SHAPES, (300, 211), (2, 30011)]:
        for special in (False, True):
            case.check(kernel_for(case.group, "cpu"), shape, special)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="narrows an x86 processor")
@pytest.mark.parametrize("seed", seeds(3, 16))
@pytest.mark.parametrize("narrower", ["-mno-avx512f", "-mno-avx"])
def test_cpp_on_narrower_vectors(narrower, seed, monkeypatch):
    monkeypatch.setenv("CXX", shlex.join([*toolchain.compiler(), narrower]))
    monkeypatch.setattr(cpp, "_load", functools.cache(cpp._load.__wrapped__))
    case = random_group(seed + 1)
    for shape in [*SHAPES, (300, 211)]:
        case.check(Kernel(case.group, cpp.bind), shape, special=True)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("seed", seeds(12, 60))
def test_triton_in_its_interpreter(seed, targets, monkeypatch):
    monkeypatch.setattr(gpu, "_TILE", 64)
    monkeypatch.setattr(gpu, "_LONGEST_BLOCK", 32)
    monkeypatch.setattr(gpu, "_PROGRAMS_THAT_SUM", 2)
    case = random_group(seed)
    kernel = Kernel(case.group, gpu.bind)
    with targets.interpreting(), np.errstate(all="ignore"), mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        for position, shape in enumerate(SHAPES[:-1]):
            case.check(kernel, shape, special=position % 2 == seed % 2)


@pytest.mark.parametrize("seed", seeds(3, 16))
def test_triton_compiles_for_every_target(seed, targets, monkeypatch):
    monkeypatch.setattr(Kernel, "_check", lambda *_: None)  # nothing runs, so there is nothing to compare
    case = random_group(seed)
    tensors = case.tensors((2, 3, [67, 768, 20000][seed % 3]))
    for target in targets.TARGETS:
        with targets.compiling_for(target) as compiled:
            Kernel(case.group, gpu.bind)(*tensors, SEED, 0.3)
        assert len(compiled) == 1 + any(output.summed for output in case.group.outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_triton_on_a_gpu(seed):
    case = random_group(seed)
    for position, shape in enumerate([*SHAPES, (3000, 768), (2, 30011)]):
        case.check(kernel_for(case.group, "cuda"), shape, special=position % 2 == seed % 2, device="cuda")


@pytest.mark.parametrize("seed", range(24))
def test_the_reference(seed):
    def kernel(*arguments):
        return reference.evaluate(case.group, arguments)

    kernel.is_generated = True
    case = random_group(seed)
    for shape in SHAPES:
        case.check(kernel, shape, special=seed % 2 == 0)
