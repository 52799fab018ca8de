import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ortmodule_kernels import choice
from ortmodule_kernels import rows as kernels
from ortmodule_kernels.matmul import native, on_rows, product

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@given(DTYPES, st.lists(st.booleans(), min_size=1, max_size=40), st.integers(1, 300), st.data())
def test_a_row_with_one_number_anywhere_is_found(dtype, live, columns, data):
    x = torch.full((len(live), columns + 3), 7, dtype=dtype)[:, 1:-2].fill_(-0.0)
    subnormal = torch.finfo(dtype).smallest_normal / 4
    for row in filter(live.__getitem__, range(len(live))):
        x[row, data.draw(st.integers(0, columns - 1))] = data.draw(st.sampled_from([-1, math.nan, math.inf, subnormal]))
    assert kernels.nonzero_rows(x).tolist() == [row for row, flag in enumerate(live) if flag]


def test_no_rows_are_given_when_too_many_live_or_they_are_unevenly_spaced():
    x = torch.zeros(4, 6, 8)
    x[:3] = 1
    assert kernels.nonzero_rows(x, most=0.75).tolist() == list(range(18))
    assert kernels.nonzero_rows(x, most=0.7) is None
    assert kernels.nonzero_rows(x[:, :5]) is None
    assert kernels.nonzero_rows(x.mT) is None
    assert kernels.nonzero_rows(torch.zeros(()).expand(3, 4)) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("addend_shape", [None, (37,), (5, 1, 1), (5, 500, 37)])
@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_spread_undoes_take(dtype, addend_shape, share):
    live = torch.rand(5, 500, 1) < share
    x, rows = torch.randn(5, 500, 37, dtype=dtype) * live, live.flatten().nonzero().flatten()
    addend = addend_shape and torch.randn(addend_shape, dtype=dtype)
    expected, before = (x, None) if addend is None else (x + addend, addend.clone())
    assert torch.equal(kernels.spread(kernels.take(x, rows), rows, x.shape, addend), expected)
    assert addend is None or torch.equal(addend, before)
    if addend_shape == x.shape:
        assert kernels.spread(kernels.take(x, rows), rows, x.shape, addend, in_place=True) is addend
        assert torch.equal(addend, expected)


SIDES = st.sampled_from([2, 7, 48, 61, 100, 1601])
RUNS = st.lists(st.sampled_from([1, 2, 9, 40, 900]), min_size=2, max_size=5)  # kept and left out by turns


@settings(max_examples=120)
@given(DTYPES, RUNS, SIDES, SIDES, st.sampled_from(["none", "row", "whole", "in place"]), st.data())
def test_a_product_touches_only_the_chosen_rows(dtype, runs, depth, columns, added, data):
    sums_rows, flips_weight, is_ours, widens, starts_kept = (data.draw(st.booleans()) for _ in range(5))
    depth = min(depth, 100) if columns > 100 else depth
    is_kept = torch.cat([torch.full((size,), index % 2 != starts_kept) for index, size in enumerate(runs)])
    out_dtype, flips_weight = torch.float32 if widens else dtype, flips_weight and not sums_rows
    dy = torch.randn(len(is_kept), depth + 3).to(dtype)[:, :depth]
    other = torch.randn(len(is_kept) if sums_rows else depth, columns).to(dtype)
    kept = dy.double() * is_kept[:, None]
    expected = (kept.T if sums_rows else kept) @ other.double()
    addend = None if added == "none" else torch.randn(expected.shape[added == "row" :]).to(out_dtype)
    expected += 0 if addend is None else addend.double()
    for x in (dy, other)[: 1 + sums_rows]:
        x[~is_kept] = math.nan
    options = on_rows.Options(sums_rows, flips_weight, dtype, out_dtype, added == "in place", gradient=0)
    operands = dy, other.T.contiguous() if flips_weight else other, addend, on_rows.Rows(is_kept.nonzero()[:, 0])
    winner = next(each for each in product.candidates if each.run is native.run) if is_ours else product.reference
    with pytest.MonkeyPatch.context() as patch, choice.recording() as used:
        patch.setattr(product, "select", lambda *_: winner)
        actual = on_rows.multiply(*operands, options)
    assert used[-1] == ("matmul_on_rows", "cpp" if is_ours else "aten")
    assert (actual is addend) == (added == "in place")
    limit = (1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps) * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=limit)
