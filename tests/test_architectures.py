"""Published architectures train like eager: a few in every run, and all in the sweep."""

import pytest

from architectures import ARCHITECTURES, train_like_eager

QUICK = {"gemma2", "bart"}


@pytest.mark.may_fall_back
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.sweep) for n in ARCHITECTURES]
)
def test_trains_like_eager(name):
    report = train_like_eager(name)
    assert report.graphs
    assert not report.fallbacks or ARCHITECTURES[name][0] == "Mixture of experts"
