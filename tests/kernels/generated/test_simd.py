"""The vector library against torch, at every vector width that this machine can run."""

import ctypes
import math
import platform
import shlex

import pytest
import torch

from ortmodule_kernels import rng, toolchain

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
BOUNDS = {"exp": (0, math.inf), "tanh": (-1, 1), "erf": (-1, 1), "sigmoid": (0, 1)}
INFINITY = 0x7F800000  # its bits; all below are the finite floats from zero up, in order
SPECIAL = torch.tensor(
    [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-40, 3e38, -3e38, 88.7, 88.8, -100, 65519, 65520]
)


@pytest.fixture(scope="module", params=["-DWIDEST", *NARROWER])
def run(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", shlex.join([*toolchain.compiler(), request.param]))
        library = toolchain.load(SOURCE)

    def call(name, x, dtype=torch.float32):
        out = torch.ones(len(x) + 16, dtype=dtype)
        library[name](*map(ctypes.c_void_p, (x.data_ptr(), out.data_ptr(), len(x))))
        assert (out[len(x) :] == 1).all(), "a partial store wrote past the end"
        return out[: len(x)]

    return call


def samples():
    return torch.cat([SPECIAL, torch.linspace(-10, 10, 20001), torch.randn(20001) * (torch.randn(20001) * 8).exp()])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_accurate_and_keep_special_values(run, name):
    x = samples()
    exact = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(run(f"v{name}", x), exact, rtol=3e-7, atol=1e-38, equal_nan=True)


def check_in_order(run, name, x, every=1):
    """`x` ascends, and `every` thins out only the comparison with float64."""
    y = run(f"v{name}", x)
    assert (y[1:] >= y[:-1]).all(), f"{name} decreases, or is NaN, near {x[1:][~(y[1:] >= y[:-1])][:3].tolist()}"
    low, high = BOUNDS.get(name, (-math.inf, math.inf))
    assert low <= y[0] and y[-1] <= high
    x, y = x[::every], y[::every]
    exact = getattr(torch, name)(x.double())
    assert torch.isclose(y, exact.float(), rtol=3e-7, atol=1e-38).all()
    if name in ("tanh", "erf"):
        assert not ((y.abs() == 1) & (exact.float().abs() < 1)).any(), f"{name} reaches 1 too soon"


def check_bit_patterns(run, name, start, stop, step=1, every=1):
    x = torch.arange(start, min(stop, INFINITY) + 1, step, dtype=torch.int32).view(torch.float32)
    check_in_order(run, name, x, every)
    if name not in ("log", "sqrt"):
        check_in_order(run, name, -x.flip(0), every)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_bounded_and_monotone(run, name):
    check_bit_patterns(run, name, 0, INFINITY, step=4099)
    for seam in (
        torch.tensor([0.24, 0.5 * math.log(2), 0.625, 0.5**0.5, 0.75, 1, 3.9192, 4, 9.0109, 10])
        .view(torch.int32)
        .tolist()
    ):
        check_bit_patterns(run, name, seam - 20_000, seam + 20_000)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_bounded_and_monotone_on_every_float(run, name):
    for start in range(0, INFINITY, 2**18):
        check_bit_patterns(run, name, start, start + 2**18, every=1 if 2**29 + 2**28 < start < 2**30 + 2**26 else 61)


@pytest.mark.parametrize("name", ["tanh", "erf", "sqrt"])
def test_zero_keeps_its_sign(run, name):
    assert run(f"v{name}", torch.tensor([0.0, -0.0])).signbit().tolist() == [False, True]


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
