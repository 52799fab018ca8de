"""The grouped products against one product for each group."""

import pytest
import torch

from kernel_trials import threads
from ortmodule_kernels import grouped
from ortmodule_kernels.grouped import cpp, gpu

ENDS = torch.tensor([3, 3, 70, 75], dtype=torch.int32)  # an empty group, a long one, and rows that belong to none


def operands(rows=78, inner=40, columns=70, groups=4):
    return torch.randn(rows, inner), torch.randn(groups, columns, inner).mT, torch.randn(rows, columns)


def results(product, outer_product, x, weights, dy, ends):
    return product(x, weights, ends), product(dy, weights.mT, ends), outer_product(x, dy, ends)


def expected(x, weights, dy, ends):
    x, weights = (operand.double().requires_grad_() for operand in (x, weights))
    y = grouped.looped_product(x, weights, ends)
    return [found.detach().to(dy.dtype) for found in (y, *torch.autograd.grad(y, (x, weights), dy.double()))]


@pytest.mark.parametrize("team", [1, 2, 9])
@pytest.mark.parametrize(
    ("sizes", "ends"),
    [
        ((78, 40, 70), ENDS.tolist()),
        ((301, 131, 257), [1, 300, 300, 400]),
        ((200, 33, 1), list(range(3, 190, 3))),
        ((5, 7, 3), [0, 0]),
        ((0, 7, 3), [0, 0]),
        ((5, 0, 3), [2, 5]),
    ],
)
def test_cpp(sizes, ends, team):
    given = *operands(*sizes, len(ends)), torch.tensor(ends)
    with threads(team):
        found = results(cpp.product, cpp.outer_product, *given)
    torch.testing.assert_close(found, expected(*given), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.sweep)])
def test_cpp_with_gaps(dtype):
    x, weights, dy = (operand.to(dtype) for operand in operands(78, 80, 73, 8))
    given = x[:, ::2], weights[::2, :40, 3:], dy[:1, :70].expand(78, 70), ENDS
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    found = results(cpp.product, cpp.outer_product, *given)
    torch.testing.assert_close(found, expected(*given), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("product", [cpp.product, grouped.looped_product])
@pytest.mark.parametrize("ends", [[3, 2, 9, 9], [-1, 2, 9, 9]])
def test_offsets_must_ascend(product, ends):
    with pytest.raises(RuntimeError, match="must ascend"):
        product(*operands()[:2], torch.tensor(ends))


@pytest.fixture
def triton_targets():
    pytest.importorskip("triton")
    import triton_targets
    from ortmodule_kernels.grouped import gpu_kernels  # noqa: F401  (before the interpreter is on)

    return triton_targets


def test_triton(triton_targets):
    given = *operands(), ENDS
    with triton_targets.interpreting():
        found = results(gpu.product, gpu.outer_product, *given)
    torch.testing.assert_close(found, expected(*given), rtol=1e-4, atol=1e-4)


@pytest.mark.sweep
def test_triton_compiles(triton_targets):
    x, weights, dy = operands()
    for target in triton_targets.TARGETS:
        with triton_targets.compiling_for(target) as compiled:
            gpu.product(x, weights, ENDS), gpu.outer_product(x, dy, ENDS)
        assert len(compiled) == 2 and all(map(triton_targets.uses_tensor_cores, compiled))
