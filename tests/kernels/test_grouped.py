"""The grouped product's Triton kernels, interpreted, against one product for each group."""

import pytest
import torch

pytest.importorskip("triton")

from ortmodule_kernels import grouped, grouped_kernels  # noqa: F401  (imported before the interpreter is on)
from triton_targets import TARGETS, compiling_for, interpreting, uses_tensor_cores

ENDS = torch.tensor([3, 3, 70, 75], dtype=torch.int32)  # an empty group, a long one, and rows that belong to none


def operands():
    return torch.randn(78, 40), torch.randn(4, 70, 40).mT, torch.randn(78, 70)


def test_values_and_gradients():
    x, weights, dy = operands()
    x.requires_grad_(), weights.requires_grad_()
    parts = [rows @ weight for rows, weight in zip(x.tensor_split(ENDS.tolist()), [*weights, 0 * weights[0]])]
    expected = (y := torch.cat(parts)), *torch.autograd.grad(y, (x, weights), dy)
    looped = (y := grouped.grouped_product(x, weights, ENDS)), *torch.autograd.grad(y, (x, weights), dy)
    x, weights = x.detach(), weights.detach()
    with interpreting():
        products = grouped.triton_product(x, weights, ENDS), grouped.triton_product(dy, weights.mT, ENDS)
        found = *products, grouped.triton_weight_gradient(x, weights, ENDS, dy)
    torch.testing.assert_close([looped, found], [expected] * 2, rtol=1e-4, atol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_it_compiles(target):
    x, weights, dy = operands()
    with compiling_for(target) as compiled:
        grouped.triton_product(x, weights, ENDS), grouped.triton_weight_gradient(x, weights, ENDS, dy)
    assert len(compiled) == 2 and all(map(uses_tensor_cores, compiled))
