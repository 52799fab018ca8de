"""Tells whether tensors are laid out like earlier ones, so that a place in a program can run the same launch again."""

from collections.abc import Callable, Hashable, Sequence

import torch

Test = Callable[..., bool]


def describe(tensors: Sequence[torch.Tensor]) -> tuple[Hashable, ...]:
    """All that a launch depends on. A lazy negation, as in a conjugate's imaginary part, does not show in memory."""
    return tuple([(x.shape, x.stride(), x.dtype, x.device, x.is_neg()) for x in tensors])


def like(*tensors: torch.Tensor) -> Test:
    """A test of as many other tensors, which keeps none alive. It passes only those that have the same description."""
    return _make_test(*tensors)


def compare_with(make_test: Callable[..., Test]) -> None:
    """For a caller that knows a quicker `like`, which may fail more tensors. One that passes too many is ignored."""
    global _make_test
    x = torch.empty(2, 2, dtype=torch.float32, device="cpu")
    others = x[:1], x.T, x.view(torch.int32), x.to("meta")
    is_like = make_test(x)
    if is_like(x) and not any(map(is_like, others)):
        _make_test = make_test


def _by_description(*tensors: torch.Tensor) -> Test:
    known = describe(tensors)
    return lambda *others: describe(others) == known


_make_test: Callable[..., Test] = _by_description
