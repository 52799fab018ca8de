"""The vector library against torch, at every vector width that this machine can run."""

import ctypes
import platform
import subprocess
from pathlib import Path

import pytest
import torch

import ortmodule_kernels
from ortmodule_kernels import rng

FUNCTIONS = ["exp", "log", "tanh", "erf", "sigmoid", "sqrt"]
HALVES = {"bf16": torch.bfloat16, "f16": torch.float16}
SOURCE = """
#include "simd.h"
using namespace simd;
#define EACH(name, From, To, value) extern "C" void name(const From* in, To* out, i64 n) { \\
  for (i64 i = 0; i < n; i += LANES) { \\
    int count = n - i < LANES ? n - i : LANES; auto x = load(in + i, count); store(out + i, value, count); } }
EACH(to_bf16, float, bf16, x) EACH(from_bf16, bf16, float, x) EACH(to_f16, float, f16, x) EACH(from_f16, f16, float, x)
EACH(negate, bool, bool, ~x)
EACH(largest, float, float, splat(reduce_max(x)))
EACH(keep, float, bool, keep_mask(random_key(0x7654321012345678), 0xfffffff5 + i, drop_threshold(0.3)))
""" + "".join(f"EACH(v{name}, float, float, simd::{name}(x))\n" for name in FUNCTIONS)
NARROWER = ["-mno-avx512f", "-mno-avx"] if platform.machine() == "x86_64" else []
SPECIAL = torch.tensor(
    [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-40, 3e38, -3e38, 88.7, 88.8, -100, 65519, 65520]
)


@pytest.fixture(scope="module", params=["-march=native", *NARROWER])
def run(request, tmp_path_factory):
    library = tmp_path_factory.mktemp("simd") / "simd.so"
    include = Path(ortmodule_kernels.__file__).parent / "include"
    flags = ["-std=c++17", "-O2", "-march=native", request.param, "-shared", "-fPIC", f"-I{include}"]
    subprocess.run(["c++", *flags, "-xc++", "-", "-o", library], input=SOURCE, text=True, check=True)

    def call(name, x, dtype=torch.float32):
        out = torch.ones(len(x) + 16, dtype=dtype)
        getattr(ctypes.CDLL(library), name)(*map(ctypes.c_void_p, (x.data_ptr(), out.data_ptr(), len(x))))
        assert (out[len(x) :] == 1).all(), "a partial store wrote past the end"
        return out[: len(x)]

    return call


def samples():
    return torch.cat([SPECIAL, torch.linspace(-10, 10, 20001), torch.randn(20001) * (torch.randn(20001) * 8).exp()])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_accurate_and_keep_special_values(run, name):
    x = samples()
    exact = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(run(f"v{name}", x), exact, rtol=5e-7, atol=1e-38, equal_nan=True)


@pytest.mark.parametrize("name", HALVES)
def test_sixteen_bit_conversions_are_exact(run, name):
    every = torch.arange(-(2**15), 2**15 - 1).short().view(HALVES[name])
    torch.testing.assert_close(run(f"from_{name}", every), every.float(), rtol=0, atol=0, equal_nan=True)
    x = torch.cat([samples(), (every[1:].float() + every[:-1].float()) / 2])
    torch.testing.assert_close(run(f"to_{name}", x, HALVES[name]), x.to(HALVES[name]), rtol=0, atol=0, equal_nan=True)


def test_booleans_round_trip(run):
    mask = torch.rand(37) < 0.5
    assert torch.equal(run("negate", mask, torch.bool), ~mask)


def test_the_largest_lane_is_nan_if_any_is(run):
    assert run("largest", torch.tensor([1.0, 5.0, 2.0, -1.0]))[0] == 5
    assert all(run("largest", torch.tensor([torch.nan, 5.0, 2.0, 1.0]).roll(lane))[0].isnan() for lane in range(4))


def test_masks_equal_the_definition_across_the_32_bit_boundary(run):
    bits = rng.random_bits(0x7654321012345678, torch.arange(1001) + 0xFFFFFFF5)
    assert torch.equal(run("keep", torch.zeros(1001), torch.bool), bits >> 8 >= rng.drop_threshold(0.3))
