"""The products of a mixture of experts, in which group `g` has the rows `ends[g - 1]:ends[g]`.

    GroupedProduct(x, weights, ends)    each group's rows times `weights[g]`
    GroupedOuter(a, b, ends)            for each group, its rows of `a`, transposed, times its rows of `b`

Their gradients are made of the same two. In backward they skip a gradient's rows of zeros, as `RowProduct` does.
"""

import math

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import inputs_of, operator_of
from ortmodule.operators.matmul import flip
from ortmodule.operators.table import Call, Wants, binder, gradient, kernel, traits
from ortmodule.operators.tally import Tally
from ortmodule_kernels import grouped
from ortmodule_kernels import rows as row_kernels

GROUPED_PRODUCT, GROUPED_OUTER = "ortmodule::GroupedProduct", "ortmodule::GroupedOuter"

_MOST_ROWS = 0.9  # the share above which taking them out costs more than it saves

traits(GROUPED_PRODUCT, GROUPED_OUTER, needs_host=True)
kernel(GROUPED_PRODUCT)(grouped.looped_product)
kernel(GROUPED_OUTER)(grouped.looped_outer_product)


def _rows_to_use(dy: Tensor, skips: bool, weight: int, tally: Tally) -> Tensor | None:
    rows = row_kernels.nonzero_rows(dy, _MOST_ROWS) if skips else None
    tally.add(len(dy), len(dy if rows is None else rows), weight)
    return rows


@binder(GROUPED_PRODUCT, fast=True)
def _bind_product(node: ir.Node) -> Call:
    skips, tally = facts(node).zero_rows == 0, Tally()

    def grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        if (rows := _rows_to_use(x, skips, math.prod(weights.shape[1:]), tally)) is None:
            return grouped.product(x, weights, ends)
        few = grouped.product(row_kernels.take(x, rows), weights, torch.searchsorted(rows, ends))
        return row_kernels.spread(few, rows, (len(x), few.shape[1]))

    return Call(grouped_product, [Wants.TENSOR] * 3, tally=tally)


@binder(GROUPED_OUTER, fast=True)
def _bind_outer(node: ir.Node) -> Call:
    position, tally = facts(node).zero_rows, Tally()

    def grouped_weight_grad(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        rows = _rows_to_use(b if position else a, position is not None, a.shape[1] * b.shape[1], tally)
        if rows is not None:
            a, b, ends = row_kernels.take(a, rows), row_kernels.take(b, rows), torch.searchsorted(rows, ends)
        return grouped.outer_product(a, b, ends)

    return Call(grouped_weight_grad, [Wants.TENSOR] * 3, tally=tally)


@gradient(GROUPED_PRODUCT)
def _product_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    x, weights, ends = inputs_of(node)
    dx = g.op(GROUPED_PRODUCT, dy, flipped := flip(g, weights), ends, like=x)
    if operator_of(weights.producer()) == "Transpose":  # the gradient is born in the layout of the weights behind it
        return [dx, flip(g, g.op(GROUPED_OUTER, dy, x, ends, like=flipped))]
    return [dx, g.op(GROUPED_OUTER, x, dy, ends, like=weights)]
