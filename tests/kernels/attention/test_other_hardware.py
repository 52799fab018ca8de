"""What can be checked here of the code for processors that are not here."""

import platform
import re
import shlex
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ortmodule_kernels import toolchain
from ortmodule_kernels.attention import Options, Spans, cpp, flash_tiles
from ortmodule_kernels.attention.efficient import Efficient
from ortmodule_kernels.attention.flash import Flash
from ortmodule_kernels.attention.problem import Problem
from triton_targets import TARGETS, compiling_for, uses_tensor_cores

from .cases import CASES, SEED, Case, check

sweep = pytest.mark.sweep
every_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


def assert_compiles(target, case, dtype, alternative=0, is_packed=False):
    *tensors, grad = case.tensors(dtype)
    problem, flash = Problem.checked(*tensors, SEED, case.options), Flash(alternative)
    if is_packed:
        problem = problem._replace(queries=Spans.whole(case.B, case.M, "cpu"), keys=Spans.whole(case.B, case.N, "cpu"))
    architecture = "amd" if target.gpu.backend == "hip" else target.name
    with compiling_for(target) as compiled, mock.patch.object(flash_tiles, "architecture", lambda _: architecture):
        flash.backward(problem, grad, *flash.forward(problem._replace(seed=torch.tensor(SEED))), case.learned)
    compiled = [kernel for kernel in compiled if kernel.name != "find_ranges"]
    assert [kernel.name for kernel in compiled] == ["forward", "backward_queries", "backward_keys"]
    assert all(map(uses_tensor_cores, compiled))
    return compiled


@pytest.mark.parametrize(
    ("size", "alternative"), [(128, 0), *(pytest.param(*each, marks=sweep) for each in [(128, 1), (64, 0), (64, 1)])]
)
def test_on_sm_90_every_product_is_wgmma_and_tiles_are_prefetched(size, alternative):
    case = Case(Options(causal=True), H=4, M=256, N=256, D=size, E=size)
    for kernel in assert_compiles(TARGETS[1], case, torch.bfloat16, alternative):
        assert "wgmma.mma_async" in kernel.asm["ptx"] and "mma.sync" not in kernel.asm["ptx"]
        assert len(re.findall(rf"local_alloc.*memdesc<3x\d+x{size}xbf16", kernel.asm["ttgir"])) >= 2
        assert kernel.metadata.shared >= 3 * 2 * 32 * size * 2  # stages, operands, rows, bytes


@sweep
@every_target
@pytest.mark.parametrize("size", [64, 128])
def test_the_other_tiles_compile(target, size):
    assert_compiles(target, Case(keep="B1MN", M=256, N=256, D=size, E=size), torch.float16, alternative=1)


@sweep
@every_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [32, 64, 128, 256])
def test_every_flash_variant_compiles_within_shared_memory(target, dtype, size):
    # Aligned sizes let Triton prefetch the masks too, which takes the most memory.
    case = Case(CASES["everything"].options, H=4, M=128, N=128, D=size, E=size, bias="1HMN", keep="B1MN", learned=True)
    assert_compiles(target, case, dtype)


@sweep
@every_target
@pytest.mark.parametrize("name", ["one of everything", "cross", "key padding", "everything"])
def test_flash_compiles_for_odd_sizes(target, name):
    assert_compiles(target, CASES[name], torch.float16)


@sweep
@every_target
def test_flash_compiles_for_packed_rows_and_an_additive_mask(target):
    case = Case(Options(dropout=0.1), B=1, M=256, N=256, D=64, E=64, bias="B1MN", keep="B11N")
    assert_compiles(target, case, torch.bfloat16, is_packed=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="turns off x86 extensions")
@pytest.mark.parametrize(
    ("flag", "dtype"),
    [
        ("-mno-avx512f", torch.float32),
        ("-mno-avx", torch.bfloat16),  # four lanes and no instruction of x86's own: the code that ARM runs
        pytest.param("-mno-avx512f", torch.bfloat16, marks=sweep),
        pytest.param("-mno-avx512bf16", torch.bfloat16, marks=sweep),
        pytest.param("-mno-avx", torch.float32, marks=sweep),
    ],
)
def test_cpp_with_narrower_vectors(flag, dtype, monkeypatch):
    monkeypatch.setenv("CXX", shlex.join([*toolchain.compiler(), flag]))
    monkeypatch.setattr(cpp, "_entry", cpp._entry.__wrapped__)
    for case in CASES.values():
        check(cpp, case, dtype)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.arguments[operator.overloadpacket.__name__] = args
        return operator(*args, **(kwargs or {}))


def test_efficient_obeys_the_alignment_rules_of_cuda():
    """On the meta device, which takes CUDA's way through our code and ATen's own shape functions."""
    case = Case(Options(causal=True), H=4, M=37, N=21, D=7, E=19, keep="B11N")
    *tensors, grad = case.tensors(torch.float16, "meta")
    problem = Problem.checked(*tensors, SEED, case.options)
    with Calls() as calls:
        out, stats = Efficient().forward(problem)
        gradients = Efficient().backward(problem, grad, out, stats, False)
    assert [x.shape for x in (out, *gradients[:3])] == [x.shape for x in (grad, *tensors[:3])]
    assert stats.shape == (2, 4, 37, 2)
    *operands, log_sum, seed, offset = calls.arguments["_scaled_dot_product_efficient_attention_backward"][:9]
    for x in (*operands, *calls.arguments["_scaled_dot_product_efficient_attention"][:4]):
        assert x.dtype == torch.float16 and x.stride(3) == 1 and not any(stride % 8 for stride in x.stride()[:3])
    assert operands[4].shape == (2, 4, 37, 21) and operands[4].stride() == (37 * 32, 0, 32, 1)
    assert log_sum.shape == (2, 4, 64) and log_sum.is_contiguous()
    assert seed.is_cpu and offset.is_cpu and (seed.item(), offset.item()) == (SEED, 0)
