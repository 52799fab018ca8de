"""A kernel of your own for an existing operator. It runs only where it proves right and faster."""

import itertools

import torch
from torch import nn

import ortmodule


def accepts(x, axis):
    return None if x.dim() == 2 and axis in (0, -2) and x.is_floating_point() else "not down the columns of a matrix"


@ortmodule.register_kernel("CumSum", "by_rows", accepts)
def running_sum(x, axis):
    """Adding whole rows reads memory in order."""
    sums = x.clone(memory_format=torch.contiguous_format)
    for above, row in itertools.pairwise(sums):
        row += above
    return sums


class Totals(nn.Module):
    def forward(self, x):
        return x.cumsum(0)


model, x = ortmodule.ORTModule(Totals()), torch.randn(16, 50_000)
torch.testing.assert_close(model(x), x.cumsum(0), atol=1e-4, rtol=1e-4)
print("chosen:", *ortmodule.explain(model).kernels)
