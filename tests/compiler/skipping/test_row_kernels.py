import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ortmodule_kernels import rows as kernels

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
