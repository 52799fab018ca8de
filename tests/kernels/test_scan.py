"""The linear recurrence against a loop, and against autograd's gradient of that."""

import pytest
import torch

from kernel_trials import AVX2, built_for, threads, x86_only
from ortmodule_kernels import scan
from ortmodule_kernels.scan import cpp, gpu

LAYOUTS = {
    "dense": lambda: torch.randn(2, 7, 3, 19),
    "time inside": lambda: torch.randn(2, 3, 5, 7, 17).movedim(3, 1),
    "time last": lambda: torch.randn(2, 5, 7).mT,
    "gaps": lambda: torch.randn(2, 7, 3, 40)[..., ::2],
    "one gate for all steps": lambda: (torch.randn(21).expand(7, 3, 21), torch.randn(7, 3, 21)),
    "numbers": lambda: torch.randn(2, 7),
    "one step": lambda: torch.randn(2, 1, 4),
    "for threads": lambda: torch.rand(2, 33, 70, 65),
}


def assert_like_a_loop(run, layout, has_start, reverse):
    a, b = LAYOUTS[layout]()
    start, dy = torch.randn(a.shape[1:]) if has_start else None, torch.randn(a.shape)
    y = run(a, b, start, reverse)
    leaves = [x.double().requires_grad_() for x in (a, b)]
    exact = scan.looped_forward(*leaves, start, reverse)
    expected = exact.detach(), *torch.autograd.grad(exact, leaves, dy, materialize_grads=True)
    for gradients in run(a, dy, start, reverse, y), scan.looped_backward(a, dy, start, reverse, y):
        torch.testing.assert_close((y, *gradients), expected, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("has_start", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cpp(layout, has_start, reverse):
    with threads(3):
        assert_like_a_loop(cpp.run, layout, has_start, reverse)


@pytest.mark.sweep
@x86_only
def test_avx2():
    with built_for(AVX2, cpp._kernel):
        assert_like_a_loop(cpp.run, "time inside", True, False)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_nothing_to_scan(shape):
    x = torch.empty(shape)
    assert [y.shape for y in (scan.forward(x, x, None, False), *scan.backward(x, x, None, False, x))] == [shape] * 3


@pytest.fixture
def triton_targets():
    pytest.importorskip("triton")
    import triton_targets
    from ortmodule_kernels.scan import gpu_kernels  # noqa: F401  (before the interpreter is on)

    return triton_targets


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("has_start", [False, True])
def test_triton(triton_targets, has_start, reverse):
    with triton_targets.interpreting():
        assert_like_a_loop(gpu.run, "time inside", has_start, reverse)


@pytest.mark.sweep
def test_triton_compiles(triton_targets):
    x = torch.randn(3, 5)
    for target in triton_targets.TARGETS:
        with triton_targets.compiling_for(target) as compiled:
            gpu.run(x, x, None, False), gpu.run(x, x, x[0], False, x), gpu.run(x[:, :1], x[:, :1], None, True)
        assert len(compiled) == 3
