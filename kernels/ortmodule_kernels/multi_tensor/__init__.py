"""In-place operations on whole lists of tensors, for optimizers and loss scaling.

Lists are read side by side, and the tensors at one position have one shape and one device. Strides and dtypes are
free. Scalars that depend on data stay tensors, so nothing here waits for a GPU. reference.py has the formulas.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import reference
from .describe import describe
from .operation import Operation
from .reference import AdamNumbers

__all__ = ["AdamNumbers", "adam", "adopt", "describe", "scale", "sum_of_squares"]

_NUMBERS = AdamNumbers(0.5, 0.1, 0.2, math.log(0.9), math.log(0.8), 0.1, 0.0, 0.1, 0.9, 0.8)
_scale = Operation(reference.scale, written=[1], example=(torch.tensor(0.3, device="cpu"), 1.0))
_sum_of_squares = Operation(reference.sum_of_squares, written=[], example=(torch.tensor(0.3, device="cpu"),))
_adopt = Operation(reference.adopt, written=[0], example=())
_adam = Operation(
    reference.adam,
    written=[0, 2, 3, 5],
    state=[2, 3],
    counters=4,
    example=(torch.tensor(0.3, device="cpu"), torch.tensor(0.0, device="cpu"), *_NUMBERS),
)


def scale(sources: Sequence[Tensor], targets: Sequence[Tensor], factor: Tensor, *, add: bool = False) -> Tensor:
    """Writes or adds `source * factor` to each target, which may be the source. True if a source is not all finite."""
    return _total(_scale([sources, targets], factor, float(add)), factor.device) > 0


def sum_of_squares(tensors: Sequence[Tensor], factor: Tensor) -> Tensor:
    """Of all elements, each multiplied by `factor` first. The same for any number of threads."""
    return _total(_sum_of_squares([tensors], factor), factor.device)


def adopt(masters: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    """Where a copy is not its master rounded, the master takes the copy's value."""
    _adopt([masters, copies])


def adam(columns: Sequence[Sequence[Tensor]], factor: Tensor, skip: Tensor, numbers: AdamNumbers) -> None:
    """Updates `[parameters, gradients, exp_avgs, exp_avg_sqs, steps]` with each `gradient * factor`, unless `skip`.

    A step is one number, which counts this step already. A sixth list holds 16-bit copies of the parameters, which are
    adopted before the update and written after it.
    """
    _adam(columns, factor, skip, *numbers)


def _total(parts: list[Tensor], device: torch.device) -> Tensor:
    first, *others = [part.to(device) for part in parts] or [torch.zeros((), dtype=torch.float32, device=device)]
    return sum(others, first)
