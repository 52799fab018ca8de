"""The copies around attention: of its gradients into one tensor, and of shifted windows."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import ortmodule
from ortmodule.operators.pooled import concat_pooled, copy_pooled, reshape_pooled
from ortmodule_kernels import buffers
from parity import assert_parity, randn, train_step

H, D = 2, 8


class Around(nn.Module):
    def __init__(self, function, width):
        super().__init__()
        self.function, self.linear, self.bias = function, nn.Linear(6, width), nn.Parameter(torch.randn(H, 5, 5))

    def forward(self, x):
        return self.function(self.linear(x), self.bias).sin()


def kernels(model, *shape):
    """Of a step that matches eager, at two sizes of the batch."""

    def run(net):
        for batch in 3, 4:
            yield train_step(net, randn(batch, *shape))

    net = assert_parity(ortmodule.ORTModule, model, run)
    profile = ortmodule.explain(net).profile(lambda: train_step(net, randn(4, *shape)))
    return {row.kernel for row in profile.rows}


def heads(x):
    return x.unflatten(-1, (-1, D)).transpose(1, 2)


def stack(x):
    return x.unflatten(-1, (3, H, D)).permute(2, 0, 3, 1, 4)


def attending(parts):
    return lambda x, bias: functional.scaled_dot_product_attention(*parts(x), bias, enable_gqa=True)


JOINED = {
    "chunk": lambda x: map(heads, x.chunk(3, -1)),
    "unbind": lambda x: stack(x).unbind(),
    "index": lambda x: [(parts := stack(x))[0], parts[1], parts[2]],
    "by head": lambda x: x.unflatten(-1, (H, 3 * D)).transpose(1, 2).chunk(3, -1),
}
APART = {
    "another order": lambda x: stack(x).unbind()[::-1],
    "rotated": lambda x: [part.cos() for part in stack(x).unbind()],
    "one part twice": lambda x: [(parts := stack(x))[0], parts[1], parts[1]],
    "grouped": lambda x: heads(x[..., : 4 * D]).split([2, 1, 1], 1),
    "other views": lambda x: [heads((parts := x.chunk(3, -1))[0]), heads(parts[1]), parts[2].reshape(-1, H, 5, D)],
}
QUICK = "chunk", "index", "another order", "one part twice", "other views"
sweep = pytest.mark.sweep


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=sweep) for name in JOINED | APART]
)
def test_the_gradients_of_one_projection_are_written_into_one_tensor(name):
    found = kernels(Around(attending((JOINED | APART)[name]), 3 * H * D), 5, 6)
    assert ("stacked_attention_grad" in found) == (name in JOINED)
    assert name in APART or not found & {"concat_pooled", "slice_grad"}


@sweep
def test_multihead_attention_joins_them_too():
    layer = nn.TransformerEncoderLayer(16, 2, 8, dropout=0.0, batch_first=True)
    assert "stacked_attention_grad" in kernels(layer, 5, 16)


def shifted_windows(shifts, axes, perm=(0, 1, 3, 2, 4, 5)):
    def function(x, _):
        batch, *_, width = x.shape
        cut = functional.pad(x.roll(shifts, axes), (0, 0, 0, 0)).view(batch, 2, 2, 3, 2, width).permute(perm)
        mixed = cut.contiguous().view(-1, 2, 2, width).view(-1, 4, width).cumsum(1).view(cut.shape)
        return mixed.permute(perm).reshape(x.shape).roll([-shift for shift in shifts], axes)

    return function


@pytest.mark.parametrize(
    ("shifts", "axes", "perm", "is_one_copy"),
    [
        ((-1, -1), (1, 2), (0, 1, 3, 2, 4, 5), True),
        ((9, 1, 2), (-2, 0, -2), (0, 1, 3, 2, 4, 5), True),
        ((1, 1), (1, 3), (0, 1, 3, 2, 4, 5), False),
        ((1, 1), (1, 2), (0, 1, 2, 3, 5, 4), False),
    ],
)
def test_a_shift_and_a_cut_into_windows_are_one_copy(shifts, axes, perm, is_one_copy):
    found = kernels(Around(shifted_windows(shifts, axes, perm), 2), 4, 6, 6)
    assert found & {"roll", "shift_windows", "pad"} == {"shift_windows" if is_one_copy else "roll"}


def test_a_reshape_copies_exactly_where_torch_does(monkeypatch):
    monkeypatch.setattr(buffers, "MIN_BYTES", 1)
    whole = torch.randn(2, 3, 1, 8)
    bases = whole[..., :4], whole[:1, ..., ::2].expand(2, -1, -1, -1)
    for base, perm in itertools.product(bases, itertools.permutations(range(4))):
        x = base.permute(perm)
        for shape in [24], [6, 4], [2, 12], [4, 1, 6], [2, 3, 2, 2], [3, 8]:
            ours, eager = reshape_pooled(x, shape, allowzero=1), x.reshape(shape)
            assert torch.equal(ours, eager) and ours.stride() == eager.stride()
            assert (ours.data_ptr() == x.data_ptr()) == (eager.data_ptr() == x.data_ptr())


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (2, 3, 1, 4, 2)])
def test_joins_and_copies_in_the_arena_are_laid_out_as_torchs(shape, monkeypatch):
    monkeypatch.setattr(buffers, "MIN_BYTES", 1)
    x = torch.randn(shape)
    forms = x, x.movedim(1, -1).contiguous().movedim(-1, 1), x.mT.contiguous().mT, x[:1].expand(shape)
    for parts, axis in itertools.product(itertools.product(forms, repeat=2), (0, 1, -1)):
        ours, eager = concat_pooled(*parts, axis=axis), torch.cat(parts, axis)
        assert torch.equal(ours, eager) and ours.stride() == eager.stride()
    order = list(range(x.dim()))[::-1]
    copied, joined = copy_pooled(x, order=order), concat_pooled(x, x, axis=0)
    assert torch.equal(copied, x) and copied.permute(order).is_contiguous()
    assert not copied.untyped_storage().resizable()
    assert x.stride(1) == 1 or not joined.untyped_storage().resizable()
