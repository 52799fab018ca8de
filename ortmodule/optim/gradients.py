"""What the optimizers share about gradients."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from ortmodule.private import internals


class Scaling(NamedTuple):
    """How an optimizer reads gradients that still carry a loss scale. Its 16-bit parameters then have masters."""

    factor: Tensor  # unscales and clips
    skip: Tensor  # 1.0 after an overflow, else 0.0


def zero_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    if set_to_none:
        for parameter in parameters:
            parameter.grad = None
    elif gradients := [gradient for parameter in parameters if (gradient := parameter.grad) is not None]:
        for gradient in gradients:
            if gradient.requires_grad:  # after a backward with create_graph
                gradient.detach_()
        internals.zero_each(gradients)
