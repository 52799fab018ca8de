"""What a kernel does around its generated code: layouts, sharing, checks, and doing without a compiler."""

import pytest
import torch

from ortmodule_kernels import toolchain
from ortmodule_kernels.generated import Builder, Kernel, Output, cpp, kernel_for

F32 = torch.float32


def binary(op="add", wide=True, name="fused"):
    builder = Builder()
    result = builder.apply(op, builder.tensor(F32), builder.tensor(F32, wide))
    return builder.finish([Output((result,), F32)], name)


def sums():
    builder = Builder()
    x = builder.tensor(F32)
    return builder.finish([Output((builder.apply("sum", x),), F32, wide=False), Output((x,), F32, summed=True)])


def test_equal_groups_share_a_kernel_and_new_shapes_compile_nothing(monkeypatch):
    kernel = kernel_for(binary(name="one"), "cpu")
    assert kernel is kernel_for(binary(name="other"), "cpu")
    kernel(torch.ones(4, 5), torch.ones(5))
    monkeypatch.setattr(toolchain, "load_all", None)
    for shape in [(), (1,), (7, 1), (2, 3, 40), (0, 3)]:
        x = torch.randn(shape)
        assert torch.equal(kernel(x, x)[0], x + x)
    assert kernel.is_generated


def test_results_are_laid_out_as_in_eager():
    x, scale = torch.randn(2, 64, 33, 35).contiguous(memory_format=torch.channels_last), torch.randn(64, 1, 1)
    (found,) = kernel_for(binary("mul", wide=False), "cpu")(x, scale)
    assert torch.equal(found, x * scale) and found.stride() == x.stride() and found._base is None


def test_long_sums_stay_accurate():
    kernel, x = kernel_for(sums(), "cpu"), torch.full((4_000_000,), 0.1)
    torch.testing.assert_close(kernel(x)[0], torch.tensor([4e5]), rtol=2e-5, atol=0)
    torch.testing.assert_close(kernel(x.view(-1, 16))[1], torch.full((16,), 25000.0), rtol=5e-5, atol=0)


@pytest.mark.parametrize("threads", [1, 3])
def test_sums_repeat_exactly_on_any_number_of_threads(threads, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    kernel, x = kernel_for(sums(), "cpu"), torch.randn(1000, 300)
    torch.testing.assert_close(kernel(x)[1], x.sum(0), rtol=0, atol=1e-4)
    assert torch.equal(kernel(x)[1], kernel(x)[1])


def test_a_scaled_row_minus_its_maximum_reaches_zero_exactly():
    builder = Builder()
    scaled = builder.apply("mul", builder.tensor(F32), builder.constant(0.3))
    group = builder.finish([Output((builder.apply("sub", scaled, builder.apply("max", scaled)),), F32)])
    assert (kernel_for(group, "cpu")(torch.randn(8, 40) * 1e30)[0].amax(-1) == 0).all()


@pytest.mark.parametrize("label", [-1, 5])
def test_picking_outside_the_row_raises(label):
    builder = Builder()
    picked = builder.apply("pick", builder.tensor(F32), builder.tensor(torch.int64, wide=False))
    kernel, labels = kernel_for(builder.finish([Output((picked,), F32, wide=False)]), "cpu"), torch.zeros(9, 1).long()
    labels[7] = label
    with pytest.raises(IndexError, match="out of bounds"):
        kernel(torch.randn(9, 5), labels)


@pytest.mark.parametrize(
    ("operands", "error"),
    [
        ((torch.ones(3), torch.ones(3).double()), TypeError),
        ((torch.ones(3), torch.ones(3, device="meta")), TypeError),
        ((torch.ones(3), torch.ones(4)), ValueError),
    ],
)
def test_operands_that_do_not_fit_are_refused(operands, error):
    with pytest.raises(error):
        kernel_for(binary(), "cpu")(*operands)


def test_a_lazy_negation_is_not_missed():
    kernel, x = kernel_for(binary(), "cpu"), torch.randn(4, 5, dtype=torch.complex64)
    for y in (x.imag, x.conj().imag):
        assert torch.equal(kernel(x.real, y)[0], x.real + y)


def test_freed_storage_is_an_error_not_a_crash():
    kernel, x = kernel_for(binary(), "cpu"), torch.randn(4, 5)
    kernel(x, x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no storage"):
        kernel(x, x)


def test_a_name_cannot_carry_code():
    with pytest.raises(ValueError, match="cannot name"):
        binary(name="f():\n  pass")


def test_wrong_code_is_caught_on_first_use():
    kernel = Kernel(binary("add"), lambda _, layout: cpp.bind(binary("sub"), layout))
    x, y = torch.randn(2, 4, 5)
    with pytest.warns(UserWarning, match="results differ"):
        assert torch.equal(kernel(x, y)[0], x + y)
    assert not kernel.is_generated


def test_a_sum_that_cancels_does_not_reject_right_code():
    builder = Builder()
    product = builder.apply("mul", builder.tensor(F32), builder.tensor(F32))
    group = builder.finish([Output((builder.apply("sum", product),), F32, wide=False, summed=True)])
    for _ in range(100):
        kernel, (x, y) = Kernel(group, cpp.bind), torch.randn(2, 3, 5)
        kernel(x - y * (x * y).sum() / (y * y).sum(), y)
        assert kernel.is_generated


@pytest.mark.filterwarnings("ignore:ortmodule uses PyTorch's slower kernels")
def test_torch_takes_over_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(cpp, "_load", cpp._load.__wrapped__)
    kernel, (x, y) = Kernel(binary("minimum"), cpp.bind), torch.randn(2, 4, 5)
    assert torch.equal(kernel(x, y)[0], torch.minimum(x, y))
    assert not kernel.is_generated
