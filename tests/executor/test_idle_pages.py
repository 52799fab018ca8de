"""What becomes of the memory of a huge output that the caller drops before backward."""

import pytest
import torch
from torch import nn

from ortmodule import ORTModule
from ortmodule_kernels import buffers
from ortmodule_kernels.pages import Pages


class TwoOutputs(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return (y[:, :1] * y[:1, :]).tanh(), y.sum()


@pytest.mark.parametrize("has_own_loss", [True, False])
def test_pages_go_back_only_if_the_caller_computes_from_the_output(monkeypatch, has_own_loss):
    released, release = [], Pages.release
    monkeypatch.setattr(buffers, "_arena", buffers.Arena(512 << 20))
    monkeypatch.setattr(Pages, "release", lambda self, spans: (released.extend(spans), release(self, spans)))
    model, x = TwoOutputs(4, 4096), torch.randint(-2, 3, (2048, 4)).float()  # whose sums are exact

    def gradient(net):
        huge, total = net(x)
        return torch.autograd.grad(huge.square().mean() if has_own_loss else total, model.weight)

    expected, wrapped = gradient(model), ORTModule(model)
    for _ in range(3):
        torch.testing.assert_close(gradient(wrapped), expected)
    assert [(end - start) >> 20 for start, end in released] == [32, 32] * has_own_loss
