"""The multiplications of a matrix product, convolution, attention or recurrent layer, from its ATen call."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

# The position of the left operand, whose last axis is summed over.
_PRODUCTS = dict.fromkeys(("mm", "bmm", "mv", "matmul", "linear", "_grouped_mm"), 0)
_PRODUCTS |= dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "addmv"), 1)
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "mkldnn_rnn_layer", "_cudnn_rnn")


def matrix_work(op: Any, arguments: Sequence[Any], result: Any) -> int:
    name = op.__name__.partition(".")[0]
    if name in _PRODUCTS:
        return elements(result.shape) * elements(arguments[_PRODUCTS[name]].shape[-1:])
    if name.startswith(("convolution", "conv1d", "conv2d", "conv3d", "conv_transpose")) and isinstance(result, Tensor):
        return elements(result.shape) * elements(arguments[1].shape[1:])
    if "scaled_dot_product" in name and "backward" not in name:
        return 2 * elements(arguments[0].shape) * elements(arguments[1].shape[-2:-1])
    if name in _RECURRENT:
        given = [x for item in arguments[1:] for x in (item if isinstance(item, list | tuple) else [item])]
        weights = [x for x in given if isinstance(x, Tensor) and x.dim() == 2]
        return elements(arguments[0].shape[:-1]) * sum(elements(x.shape) for x in weights)
    return 0


def elements(shape: Sequence[Any]) -> int:
    return math.prod(map(hint, shape))


def hint(size: Any) -> int:
    known = size if isinstance(size, int) else size.node.hint
    return 2 if known is None else known
