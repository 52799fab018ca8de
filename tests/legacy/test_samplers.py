import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortmodule.legacy.samplers import LoadBalancingDistributedBatchSampler, LoadBalancingDistributedSampler


def samplers(data, ranks, **options):
    return [LoadBalancingDistributedSampler(data, int, ranks, rank, **options) for rank in range(ranks)]


def test_sorts_deals_and_wraps_round():
    data = [50, 10, 40, 20, 30]
    assert [list(s) for s in samplers(data, 2, shuffle=False)] == [[1, 4, 0], [3, 2, 1]]
    assert [list(s) for s in samplers(data, 2, shuffle=False, drop_last=True)] == [[1, 4], [3, 2]]
    assert [list(s) for s in samplers(data, 1, shuffle=False, group_size=3)] == [[1, 2, 0, 3, 4]]


@given(
    data=st.lists(st.integers(0, 99), max_size=20),
    ranks=st.integers(1, 4),
    group_size=st.none() | st.integers(1, 7),
    random_level=st.sampled_from([0, 0.3, 1]),
    drop_last=st.booleans(),
)
def test_ranks_share_the_data_evenly_on_every_pass(data, ranks, **options):
    everyone = samplers(data, ranks, **options)
    shares = [list(sampler) for sampler in everyone]
    assert shares == [list(sampler) for sampler in everyone]
    assert {len(share) for share in shares} == {len(everyone[0])}
    seen = {index for share in shares for index in share}
    assert len(seen) == len(data) - (len(data) % ranks if options["drop_last"] else 0)


def test_epochs_shuffle_runs_and_noise_mixes_them():
    def runs(epoch, **options):
        pair = samplers(range(40), 2, **options)
        for sampler in pair:
            sampler.set_epoch(epoch)
        return list(zip(*pair))

    assert runs(0) != runs(1) == runs(0, seed=1)
    assert sorted(runs(1)) == [(i, i + 1) for i in range(0, 40, 2)] != sorted(runs(1, random_level=0.5))


def test_ranks_get_equally_many_batches():
    def batches(drop_last):
        def batch_fn(indices):
            return [indices] if 0 in indices else [[index] for index in indices]

        pair = [
            LoadBalancingDistributedBatchSampler(s, batch_fn, drop_last) for s in samplers(range(6), 2, shuffle=False)
        ]
        assert all(len(sampler) == len(list(sampler)) for sampler in pair)
        return [list(sampler) for sampler in pair]

    assert batches(False) == [[[0, 2, 4]] * 3, [[1], [3], [5]]]
    assert batches(True) == [[[0, 2, 4]], [[1]]]


def test_bad_arguments():
    for options in {"rank": 2}, {"rank": 0, "random_level": 2}, {"rank": 0, "group_size": 0}:
        with pytest.raises(ValueError, match=list(options)[-1]):
            LoadBalancingDistributedSampler([1], int, 2, **options)
    for sampler in [1], samplers([1], 1, drop_last=True)[0]:
        with pytest.raises(ValueError, match="drop_last is False"):
            LoadBalancingDistributedBatchSampler(sampler, list)
