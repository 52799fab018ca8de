"""Backward's matrix products on those rows of a gradient that are not zero.

    rows, few = NonzeroRows(dy)
    dx = RowProduct(dy, w, addend, rows, few)       few @ w, spread out over zeros or the addend
    dw = RowProduct(dy, x, addend, rows, few)       few.T @ x[rows]

The rows are read from the gradient itself on each call, so nothing is assumed about where its zeros come from. When
too few rows are zero, `rows` and `few` are None and the product is the ordinary one.
"""

import math

import onnx_ir as ir
from torch import Tensor

from ortmodule.graph.values import attributes_of, inputs_of, rank_of, shape_of
from ortmodule.operators.matmul import product_options
from ortmodule.operators.table import Call, Wants, binder, kernel
from ortmodule.operators.tally import Tally
from ortmodule_kernels import rows as row_kernels
from ortmodule_kernels.matmul import prepare


def weight_shape(node: ir.Node, position: int) -> list[int] | None:
    """Of the matrix that each row is multiplied by or adds to. None if the gradient's rows are not the product's."""
    (a, b, *_), options = inputs_of(node), attributes_of(node)
    if options["transA"]:
        weight = node.outputs[0] if rank_of(a) == rank_of(b) == 2 and not options["transB"] else None
    else:
        weight = b if position == 0 and rank_of(b) == 2 else None
    sizes = [dim for dim in shape_of(weight) if isinstance(dim, int)] if weight else []
    return sizes if len(sizes) == 2 else None


@kernel("ortmodule::NonzeroRows")
def nonzero_rows(dy: Tensor, *, most: float, least_rows: int) -> tuple[Tensor | None, Tensor | None]:
    rows = row_kernels.nonzero_rows(dy, most) if dy.numel() >= least_rows * dy.shape[-1] else None
    return rows, None if rows is None else row_kernels.take(dy, rows)


@binder("ortmodule::RowProduct")
def _bind_row_product(node: ir.Node) -> Call:
    options, position, tally = product_options(node), node.attributes["gradient"].as_int(), Tally()
    in_place = options.pop("in_place")
    multiply, multiply_few = prepare(**options, in_place=in_place), prepare(**options)
    weight = math.prod(weight_shape(node, position) or ())

    def matmul_input_grad(dy: Tensor, w: Tensor, addend: Tensor | None, rows: Tensor | None, few: Tensor) -> Tensor:
        count = math.prod(dy.shape[:-1])
        tally.add(count, count if rows is None else len(rows), weight)
        if rows is None:
            return multiply(dy, w, addend)
        dx = multiply_few(few, w, None)
        return row_kernels.spread(dx, rows, (*dy.shape[:-1], dx.shape[1]), addend, in_place)

    def matmul_weight_grad(a: Tensor, b: Tensor, addend: Tensor | None, rows: Tensor | None, few: Tensor) -> Tensor:
        tally.add(len(a), len(a if rows is None else rows), weight)
        if rows is not None:
            a, b = (few, row_kernels.take(b, rows)) if position == 0 else (row_kernels.take(a, rows), few)
        return multiply(a, b, addend)

    return Call(matmul_weight_grad if options["transpose_a"] else matmul_input_grad, [Wants.TENSOR] * 5, tally=tally)
