"""The statistics of dropout masks."""

import pytest
import torch

from ortmodule_kernels.rng import keep_mask

SIDE = 512
FIVE_SIGMA = 5 / SIDE


def signs(seed):
    return keep_mask(seed, (SIDE, SIDE), 0.5, "cpu").float() * 2 - 1


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 0.9, 1.0])
def test_the_kept_share_is_one_minus_p(p):
    kept = keep_mask(2**63 - 1, (SIDE, SIDE), p, "cpu").double().mean()
    assert abs(kept - (1 - p)) <= FIVE_SIGMA * (p * (1 - p)) ** 0.5


def test_neighbours_are_independent():
    mask = signs(0).flatten()
    assert all((mask * mask.roll(lag)).mean().abs() < FIVE_SIGMA for lag in [3, 768, *(2**k for k in range(17))])


def test_similar_seeds_are_independent():
    mask = signs(0)
    assert all((mask * signs(seed)).mean().abs() < FIVE_SIGMA for seed in [1, 2, 2**31, 2**32, 2**62])


def test_the_mask_depends_on_the_linear_index_only():
    assert torch.equal(keep_mask(7, (3, 5, 7), 0.4, "cpu").flatten(), keep_mask(7, (200,), 0.4, "cpu")[:105])
    assert keep_mask(7, (), 0.4, "cpu").shape == ()
