"""A place in a program repeats its last launch only for tensors that are laid out the same."""

import weakref

import pytest
import torch

import ortmodule.private.internals  # noqa: F401  (installs torch's quicker test)
from ortmodule_kernels import likeness


@pytest.fixture(params=["quick", "plain"], autouse=True)
def each_test(request, monkeypatch):
    assert likeness._make_test is not likeness._by_description
    if request.param == "plain":
        monkeypatch.setattr(likeness, "_make_test", likeness._by_description)


def test_each_difference_is_seen():
    first, pairs = torch.zeros(2), torch.zeros(3, 3, dtype=torch.complex64)
    is_like = likeness.like(first, x := pairs.imag)
    assert is_like(torch.ones(2), pairs.real)
    for other in x[:2], x[None], x.T, x.contiguous(), x.view(torch.int32), pairs.to("meta").imag, pairs.conj().imag:
        assert not is_like(first, other)


def test_no_tensor_is_kept_alive():
    is_like, reference = likeness.like(x := torch.zeros(2)), weakref.ref(x)
    del x
    assert reference() is None and is_like(torch.ones(2))


def test_a_lax_comparison_is_not_taken():
    likeness.compare_with(lambda x: lambda other: other.shape == x.shape)
    assert not likeness.like(x := torch.zeros(2, 2))(x.T)
