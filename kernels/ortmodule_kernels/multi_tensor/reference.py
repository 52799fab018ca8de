"""What each operation does to one row of tensors, in plain torch. The kernels have the same names and arguments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class AdamNumbers(NamedTuple):
    """The variants of Adam differ only in these."""

    lr: float
    rate1: float  # 1 - beta1, which float32 could not work out accurately
    rate2: float
    log_beta1: float  # -inf turns bias correction off
    log_beta2: float
    eps: float  # added to the root of the second moment after its bias correction
    early_eps: float  # and before it
    l2: float  # times the parameter, added to the gradient
    decay_before: float  # factors on the parameter, on either side of the update
    decay_after: float


def scale(row: Sequence[Tensor], factor: Tensor, add: float) -> Tensor:
    source, target = row
    not_finite = ~source.isfinite().all()
    scaled = _wide(source) * factor
    target.copy_(target + scaled if add else scaled)
    return not_finite.float()


def sum_of_squares(row: Sequence[Tensor], factor: Tensor) -> Tensor:
    return (_wide(row[0]) * factor).square().sum().float()


def adopt(row: Sequence[Tensor]) -> None:
    row[0].copy_(_adopted(*row))


def adam(row: Sequence[Tensor], factor: Tensor, skip: Tensor, *scalars: float) -> None:
    parameter, gradient, exp_avg, exp_avg_sq, step, *copy = row
    numbers = AdamNumbers(*scalars)
    p, m, v = _wide(_adopted(parameter, *copy) if copy else parameter), _wide(exp_avg), _wide(exp_avg_sq)
    g = _wide(gradient) * factor
    if numbers.l2:
        g = g + numbers.l2 * p
    m = m + numbers.rate1 * (g - m)
    v = (1 - numbers.rate2) * v + numbers.rate2 * g * g
    correction1, correction2 = (-torch.expm1(step.to(p.dtype) * log) for log in (numbers.log_beta1, numbers.log_beta2))
    root = (v.sqrt() + numbers.early_eps) / correction2.sqrt() + numbers.eps
    p = (p * numbers.decay_before - numbers.lr / correction1 * m / root) * numbers.decay_after
    for tensor, value in zip((parameter, exp_avg, exp_avg_sq, *copy), (p, m, v, p)):
        tensor.copy_(torch.where(skip != 0, tensor, value))


def _adopted(master: Tensor, copy: Tensor) -> Tensor:
    return torch.where(master.to(copy.dtype) == copy, master, copy)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
