"""Backward's matrix products on those rows of a gradient that are not zero.

    rows = NonzeroRows(dy)
    dx = RowProduct(dy, w, addend, rows)       dy[rows] @ w, among zeros or the addend's other rows
    dw = RowProduct(dy, x, addend, rows)       dy[rows].T @ x[rows]

The rows are read from the gradient itself on each call, so nothing is assumed about where its zeros come from. When
too few rows are zero, `rows` is None and the product is the ordinary one.
"""

import math

import onnx_ir as ir
from torch import Tensor

from ortmodule.graph.values import attributes_of, inputs_of, rank_of, shape_of
from ortmodule.operators.matmul import product_options
from ortmodule.operators.table import Call, Wants, binder, kernel
from ortmodule.operators.tally import Tally
from ortmodule_kernels import rows as row_kernels
from ortmodule_kernels.matmul import on_rows, prepare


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
def nonzero_rows(dy: Tensor, *, most: float, least_rows: int) -> on_rows.Rows | None:
    rows = row_kernels.nonzero_rows(dy, most) if dy.numel() >= least_rows * dy.shape[-1] else None
    return None if rows is None else on_rows.Rows(rows)


@binder("ortmodule::RowProduct")
def _bind_row_product(node: ir.Node) -> Call:
    position, tally = node.attributes["gradient"].as_int(), Tally()
    multiply, options = prepare(**product_options(node)), on_rows.Options(**product_options(node), gradient=position)
    weight = math.prod(weight_shape(node, position) or ())

    def run(a: Tensor, b: Tensor, addend: Tensor | None, rows: on_rows.Rows | None) -> Tensor:
        count = math.prod(a.shape[:-1])
        tally.add(count, count if rows is None else len(rows.numbers), weight)
        return multiply(a, b, addend) if rows is None else on_rows.multiply(a, b, addend, rows, options)

    run.__name__ = "matmul_weight_grad" if options.transpose_a else "matmul_input_grad"
    return Call(run, [Wants.TENSOR] * 4, tally=tally)
