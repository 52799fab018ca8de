"""What a hand-written loop over chunks of a buffer turns into."""

import pytest
import torch

import ortmodule
from fusion_checks import Function, kernels_of
from parity import assert_parity, randint, randn, train_step


def kernels(function, *arguments):
    """Those of a call without gradients, after one with them has matched eager too."""
    wrappers = []

    def run(net):
        with torch.no_grad():
            yield net(*arguments)
        yield train_step(net, *arguments)

    assert_parity(
        lambda net: wrappers.append(ortmodule.ORTModule(net)) or wrappers[0], Function(function, (12, 40)), run
    )
    return kernels_of(wrappers[0])[0]


def writing(*windows):
    def function(x, weight):
        buffer = x.clone()
        for window in windows:
            buffer[window] = buffer[window] * 2 + weight[window]
        return buffer

    return function


def test_chunks_that_fill_a_buffer_are_joined_once():
    found = kernels(writing(slice(0, 5), slice(5, 10), slice(5, 10), slice(10, 15)), randn(12, 40))
    assert found.count("concat_pooled") == 1 and "aten_slice_scatter" not in found


@pytest.mark.parametrize(
    "windows",
    [
        [slice(0, 5), slice(4, 12)],
        [slice(0, 5), slice(6, 12)],
        [slice(0, 6), slice(6, 11)],
        [slice(6, 12), slice(0, 6), slice(6, 12)],
        [slice(0, 12, 2), slice(0, 6), slice(6, 12)],
        [slice(-6, None), slice(0, 6), slice(3, 9)],
        [slice(0, 6), (slice(None), slice(6, 12)), slice(0, 6)],
    ],
)
def test_other_writes_keep_their_meaning(windows):
    kernels(writing(*windows), randn(12, 40))


def test_float32_product_of_bfloat16_factors_is_neither_widened_nor_rounded():
    def function(a, b, weight):
        return torch.zeros(12, 40).addmm_(a.t().float(), b.float()), weight.sin()

    found = kernels(function, randn(64, 12).bfloat16(), randn(64, 40).bfloat16())
    assert "matmul" in found and not any("cast" in name or "add" in name for name in found)


def test_row_maximum_and_column_tests_share_a_kernel():
    def function(labels, weight):
        columns = torch.arange(3, 43)
        return weight.masked_fill(columns < labels[:, None], -9).amax(-1), weight * (columns == labels[:, None])

    labels = torch.cat([randint(50, 9), torch.tensor([-(2**40), 2**24 + 3, 2**62])])
    assert {"lt", "eq", "reduce_amax"}.isdisjoint(kernels(function, labels))


@pytest.mark.parametrize("autocast", [False, True])
def test_product_with_out_is_never_autocast(autocast):
    def function(x, weight):
        out = x.new_zeros(12, 12)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            torch.mm(x, weight.detach().t(), out=out)
        return out @ weight

    assert kernels(function, randn(12, 40)).count("matmul") == 2 - autocast
