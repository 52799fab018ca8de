"""The two kernels that pass over a block of logits. Both are generated, in C++ or in Triton."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..generated import Builder, Group, Output, kernel_for
from .definition import Options

_FLOAT = torch.float32
LOWEST = torch.finfo(_FLOAT).min  # of a peak, since a block may be all -inf


class Block(NamedTuple):
    z: Tensor  # [rows, classes]. Unless the options say that the logits are given, not yet scaled or capped
    labels: Tensor  # [rows, 1], as floats
    numbers: Tensor  # [classes], as floats
    weights: Tensor | None  # [classes], if smoothing reads them; or the targets, [rows, classes]

    def dtypes(self) -> tuple[torch.dtype, torch.dtype | None]:
        return self.z.dtype, None if self.weights is None else self.weights.dtype

    def run(self, group: Group, *more: Tensor) -> list[Tensor]:
        return kernel_for(group, self.z.device.type)(*(x for x in self if x is not None), *more)


def statistics(block: Block, options: Options) -> list[Tensor]:
    """Of each row: its peak, the sum of exp(z - peak), the label's logit or 0, and for smoothing the weighted sum.

    With targets, the last two are their sum, and their sum times z - peak, or times z - peak - log(target).
    """
    return block.run(statistics_group(*block.dtypes(), options))


def statistics_and_shares(block: Block, peak: Tensor, options: Options, dtype: torch.dtype) -> list[Tensor]:
    """`statistics` with a peak of at least `peak`. Then exp(z - peak) times the cap's slope, and 0 at the label."""
    return block.run(statistics_group(*block.dtypes(), options, dtype), peak)


def gradient(
    block: Block, factors: list[Tensor], options: Options, dtype: torch.dtype, through_cap: bool, with_sums: bool
) -> list[Tensor]:
    """`for_softmax * exp(z - peak) - for_label * (class is label) - for_all * weights`, and perhaps its column sums.

    `factors` are `peak`, `for_softmax`, `for_label` and `for_all`. With `through_cap` it is the gradient of the
    projection's own result, before that was scaled and capped.
    """
    return block.run(gradient_group(*block.dtypes(), options, dtype, through_cap, with_sums), *factors)


@functools.cache
def statistics_group(
    dtype: torch.dtype, weights_dtype: torch.dtype | None, options: Options, shares_dtype: torch.dtype | None = None
) -> Group:
    b = Builder()
    z, is_label, weights = _inputs(b, dtype, weights_dtype, options)
    peak = b.apply("maximum", b.apply("max", z), b.tensor(_FLOAT, wide=False) if shares_dtype else b.constant(LOWEST))
    summands = [b.apply("exp", centred := b.apply("sub", z, peak))]
    if options.has_targets and weights is not None:
        if options.less_entropy:
            positive = b.apply("where", b.apply("eq", weights, b.constant(0)), b.constant(1), weights)
            centred = b.apply("sub", centred, b.apply("log", positive))
        summands += [weights, b.apply("mul", centred, weights)]
    else:
        summands.append(b.apply("where", is_label, z, b.constant(0)))
    if options.smoothing:
        summands.append(z if weights is None else b.apply("mul", z, weights))
    results = [peak, *(b.apply("sum", summand) for summand in summands)]
    outputs = [Output((result,), _FLOAT, wide=False) for result in results]
    if shares_dtype:
        shares = b.apply("where", is_label, b.constant(0), _times_slope(b, summands[0], z, options))
        outputs.append(Output((b.cast(shares, shares_dtype),), shares_dtype))
    return b.finish(outputs, "loss_statistics")


@functools.cache
def gradient_group(
    dtype: torch.dtype,
    weights_dtype: torch.dtype | None,
    options: Options,
    out_dtype: torch.dtype,
    through_cap: bool,
    with_sums: bool,
) -> Group:
    b = Builder()
    z, is_label, weights = _inputs(b, dtype, weights_dtype, options)
    peak, for_softmax, for_label, for_all = (b.tensor(_FLOAT, wide=False) for _ in range(4))
    dz = b.apply("mul", b.apply("exp", b.apply("sub", z, peak)), for_softmax)
    if not options.has_targets:
        dz = b.apply("sub", dz, b.apply("where", is_label, for_label, b.constant(0)))
    if options.smoothing or options.has_targets:
        dz = b.apply("sub", dz, for_all if weights is None else b.apply("mul", for_all, weights))
    if through_cap:
        dz = _times(b, _times_slope(b, dz, z, options), options.scale * (options.cap or 1))
    sums = [Output((dz,), _FLOAT, summed=True)] if with_sums else []
    return b.finish([Output((b.cast(dz, out_dtype),), out_dtype), *sums], "loss_gradient")


def _inputs(
    b: Builder, dtype: torch.dtype, weights_dtype: torch.dtype | None, options: Options
) -> tuple[int, int, int | None]:
    """The finished logits, whether a class is the row's label, and the class weights."""
    z = b.cast(b.tensor(dtype), _FLOAT)
    is_label = b.apply("eq", b.tensor(_FLOAT, wide=False), b.tensor(_FLOAT))
    weights = None if weights_dtype is None else b.cast(b.tensor(weights_dtype), _FLOAT)
    if not options.has_logits:
        z = _times(b, z, options.scale)
        z = _times(b, b.apply("tanh", z), options.cap) if options.cap else z
    return z, is_label, weights


def _times_slope(b: Builder, x: int, z: int, options: Options) -> int:
    """That of the cap's tanh, at the finished logits `z`."""
    if not options.cap:
        return x
    tanh = _times(b, z, 1 / options.cap)
    return b.apply("mul", x, b.apply("sub", b.constant(1), b.apply("mul", tanh, tanh)))


def _times(b: Builder, x: int, factor: float) -> int:
    return x if factor == 1 else b.apply("mul", x, b.constant(factor))
