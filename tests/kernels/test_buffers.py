import copy
import io
import pickle
import random
import sys
import threading

import pytest
import torch

from kernel_trials import interrupt_everywhere
from ortmodule_kernels import buffers

MIB = 1 << 20


@pytest.fixture(autouse=True)
def arena(monkeypatch):
    monkeypatch.setattr(buffers, "_arena", buffers.Arena(256 * MIB))
    return buffers._arena


def large(size=MIB):
    return buffers.empty((size,), torch.uint8)


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x[5:],
        torch.Tensor.detach,
        torch.Tensor.numpy,
        torch.Tensor.untyped_storage,
        torch.Tensor.__dlpack__,
        lambda x: torch.ones(1, requires_grad=True) * x,  # saved for backward
    ],
)
def test_memory_is_reused_only_when_nothing_refers_to_it(hold):
    x = large()
    address, held = x.data_ptr(), hold(x)
    del x
    assert large().data_ptr() != address
    del held
    assert large().data_ptr() == address


def test_a_tensor_is_ordinary_to_its_user():
    x = buffers.empty((300, 500), torch.float32).normal_()
    assert x.is_contiguous() and x._base is None and x.data_ptr() % 64 == 0
    assert x.untyped_storage().nbytes() == x.nbytes
    file = io.BytesIO()
    torch.save(x, file)
    copies = torch.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(x)), copy.deepcopy(x)
    x.share_memory_()
    large().zero_()
    assert all(torch.equal(x, other) for other in copies)


def test_growing_in_place_cannot_reach_a_neighbour():
    x, neighbour = large().fill_(1), large().fill_(2)
    assert x.resize_(100).sum() == 100
    with pytest.raises(RuntimeError, match="not resizable"):
        x.resize_(2 * MIB)
    assert (neighbour == 2).all()


def test_changing_sizes_stay_near_the_peak(arena):
    rng, peak = random.Random(0), 0
    for _ in range(50):
        rows = rng.randint(300, 1000)
        saved = [large(rows * 1024 * width) for _ in range(10) for width in (1, 4, 1)]
        gradients = []
        while saved:
            temporary = large(saved[-1].nbytes)
            gradients.append(large())
            peak = max(peak, sum(x.nbytes for x in (*saved, *gradients, temporary)))
            saved.pop()
        del gradients, temporary
    assert peak <= arena.recent_top < 1.1 * peak


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux moves pages")
def test_holes_that_are_too_small_give_their_pages_to_a_larger_tensor():
    blocks = [large(16 * MIB).fill_(mark) for mark in range(1, 9)]
    del blocks[::2]
    new = large(32 * MIB)
    assert new.data_ptr() > blocks[-1].data_ptr()
    assert new.count_nonzero() >= 28 * MIB  # fresh pages would be zero
    new.fill_(9)
    again = [large(16 * MIB).fill_(10) for _ in range(4)]
    assert [x[::512].unique().tolist() for x in (*blocks, new, *again)] == [[2], [4], [6], [8], [9], *[[10]] * 4]


def test_live_tensors_never_overlap_across_threads_or_a_release():
    def churn(seed):
        rng, live = random.Random(seed), {}
        for step in range(200):
            live[rng.randrange(8)] = large(rng.randint(MIB // 4, 3 * MIB))[::4096].fill_(step), step
            if step % 20 == 0:
                buffers.release()
            intact.extend(bool((x == mark).all()) for x, mark in live.values())

    intact = []
    threads = [threading.Thread(target=churn, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(intact) > 4000 and all(intact)


def test_ctrl_c_at_any_point_neither_locks_the_arena_nor_loses_memory():
    def churn():
        live = [large(), large(2 * MIB)]
        del live[0]
        buffers.release()
        live.append(large(3 * MIB))

    kept = large().fill_(7)
    for _ in interrupt_everywhere(churn):
        assert large(254 * MIB).data_ptr() - kept.data_ptr() == MIB + 64  # everything after `kept` is one hole
    assert (kept == 7).all()


def test_idle_memory_goes_back_after_a_while(monkeypatch):
    monkeypatch.setattr(buffers, "_TRIM_PERIOD", 10)
    large(16 * MIB).fill_(1)
    assert large(16 * MIB).all()
    for _ in range(25):
        large()
    assert not large(16 * MIB)[4 * MIB : 14 * MIB].any()  # fresh pages are zero


def test_huge_block_that_is_marked_goes_back_when_it_is_freed():
    before, x, after = (large(size).fill_(1) for size in (3 * MIB, 40 * MIB, 3 * MIB))
    buffers.release_when_freed(x[1:])
    assert x.all()
    del x
    assert not large(40 * MIB)[2 * MIB : 38 * MIB].any() and before.all() and after.all()
    large(40 * MIB).fill_(1)
    assert large(40 * MIB).all()  # the mark was for that block alone


def test_torch_allocates_what_the_arena_cannot(arena):
    assert large(300 * MIB).untyped_storage().resizable() and arena.recent_top == 0
    assert buffers.empty((MIB,), torch.float32, "meta").is_meta
