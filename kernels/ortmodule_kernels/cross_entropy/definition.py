"""The operands and options of a projected cross entropy, and their meaning in plain, differentiable torch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Options:
    """The logits are `scale * (x @ weight.T + bias)`. With a `cap`, they are `cap` times the tanh of that."""

    reduction: str = "mean"
    ignore_index: int = -100
    smoothing: float = 0.0
    scale: float = 1.0
    cap: float = 0.0
    wide_bias: bool = False  # it is added in float32, to a product of 16 bits
    less_entropy: bool = False  # that of the targets, which leaves their divergence from the softmax
    has_logits: bool = False
    has_targets: bool = False
    skips_rows: bool = True


class Operands(NamedTuple):
    x: Tensor  # [rows, width]
    weight: Tensor  # [classes, width], rounded to the dtype of `x` as it is read
    bias: Tensor | None
    labels: Tensor  # [rows]
    class_weights: Tensor | None
    logits: Tensor | None  # [rows, classes], after scaling and capping
    targets: Tensor | None = None  # [rows, classes]: soft labels. `labels` then only tell which rows are ignored


def reference(operands: Operands, options: Options) -> Tensor:
    x, weight, bias, labels, class_weights, logits, targets = operands
    if logits is None:
        inner_bias = None if bias is None or options.wide_bias else bias.to(x.dtype)
        logits = torch.nn.functional.linear(x, weight.to(x.dtype), inner_bias).float()
        logits = (logits + bias if bias is not None and options.wide_bias else logits) * options.scale
        logits = options.cap * logits.tanh() if options.cap else logits
    if targets is not None:
        count = labels != options.ignore_index
        losses = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
        losses = (losses + targets.xlogy(targets).sum(1) if options.less_entropy else losses).where(count, 0)
        return (
            losses
            if options.reduction == "none"
            else losses.sum() / (count.sum() if options.reduction == "mean" else 1)
        )
    return torch.nn.functional.cross_entropy(
        logits.float(),
        labels,
        None if class_weights is None else class_weights.float(),
        ignore_index=options.ignore_index,
        reduction=options.reduction,
        label_smoothing=options.smoothing,
    )
