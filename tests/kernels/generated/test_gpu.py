"""How Triton kernels are launched, and what they compile to."""

import os
from unittest import mock

import pytest
import torch

from ortmodule_kernels import rng
from ortmodule_kernels.generated import Builder, Kernel, Output, gpu, kernel
from ortmodule_kernels.generated.launcher import Launcher

pytest.importorskip("triton")

import ortmodule_kernels.generated.triton_library  # noqa: F401  (before the interpreter is switched on)
import triton_targets


def scaled_dropout(*summed):
    b = Builder()
    x, seed = b.tensor(torch.bfloat16), b.tensor(torch.int64, wide=False)
    keep = b.apply("keep", seed, b.number(torch.int64))
    y = b.apply("where", keep, b.apply("mul", x, b.number(torch.bfloat16)), b.constant(0, torch.bfloat16))
    return b.finish([Output((y,), torch.bfloat16), *(Output((y,), dtype, summed=True) for dtype in summed)])


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(Kernel, "_check", lambda *_: None)


@pytest.mark.parametrize("longest_block", [16, 64])
def test_a_seed_is_read_from_its_tensor_and_all_sums_share_a_launch(longest_block, unchecked, monkeypatch):
    monkeypatch.setattr(gpu, "_TILE", 64)
    monkeypatch.setattr(gpu, "_LONGEST_BLOCK", longest_block)
    monkeypatch.setattr(gpu, "_PROGRAMS_THAT_SUM", 3)
    monkeypatch.setattr(gpu, "_SUMS_TILE", {"ROWS": 2, "BLOCK": 16})
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, size, **options: x.new_full((size,), 77, **options))
    x, seed, group = torch.randn(17, 40).bfloat16(), 2**62 + 5, scaled_dropout(torch.float32, torch.bfloat16)
    counted = mock.patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__)
    with triton_targets.interpreting(), mock.patch.dict(os.environ, TRITON_INTERPRET="0"), counted as launch:
        found = Kernel(group, gpu.bind)(x, torch.tensor(seed), rng.drop_threshold(0.3), 2.0)
    y = x * 2 * rng.keep_mask(seed, x.shape, 0.3, "cpu")
    torch.testing.assert_close(found, [y, y.float().sum(0), y.float().sum(0).bfloat16()])
    assert launch.call_count == 2


def test_contiguous_operands_load_vectors_and_one_binary_takes_any_number(unchecked):
    x, run = torch.zeros(64, 96, dtype=torch.bfloat16), Kernel(scaled_dropout(), gpu.bind)
    with triton_targets.compiling_for(triton_targets.TARGETS[1]) as compiled:
        for numbers in [(1, 1), (2**40, 0.5)]:
            run(x, torch.tensor(0), *numbers)
    assert compiled[0].hash == compiled[1].hash
    assert "ld.global.v4" in compiled[0].asm["ptx"] and "st.global.v4" in compiled[0].asm["ptx"]


def test_only_aligned_calls_on_the_same_device_skip_tritons_binding(monkeypatch):
    triton_kernel, current = mock.MagicMock(), [None]
    bound = triton_kernel.__getitem__.return_value
    direct = bound.return_value.__getitem__.return_value
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[0])
    launch, x = Launcher(triton_kernel, 7, [5], {"BLOCK": 8}), torch.zeros(9)
    for tensors, counts in [([x, x[1:]], (1, 0)), ([x, x], (2, 0)), ([x, x[4:]], (2, 1)), ([x[1:], x], (3, 1))]:
        launch(tensors, [0.5])
        assert (bound.call_count, direct.call_count) == counts
    direct.assert_called_with(x.data_ptr(), x.data_ptr() + 16, 0.5, 5, 8)
    current[0] = 1
    launch([x, x], [0.5])
    assert (bound.call_count, direct.call_count) == (4, 1)
    current[0], direct.side_effect = None, TypeError
    for _ in range(2):
        launch([x, x], [0.5])
    assert (bound.call_count, direct.call_count) == (6, 2)


def test_the_probe_passes_where_kernels_run():
    with triton_targets.interpreting(), mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        gpu.probe("cpu")
    with mock.patch.object(Launcher, "__call__"), pytest.raises(RuntimeError, match="a kernel gave"):
        gpu.probe("cpu")


def test_triton_that_cannot_launch_is_found_out_once(monkeypatch):
    monkeypatch.setattr(gpu, "probe", probe := mock.Mock(side_effect=RuntimeError("no C compiler")))
    with pytest.warns(UserWarning, match="no C compiler"):
        assert not kernel.can_compile("cuda:77") and not kernel.can_compile("cuda:77")
    assert probe.call_count == 1
