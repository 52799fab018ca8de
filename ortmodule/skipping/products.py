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

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import INT64, attributes_of, device_of, inputs_of, operator_of, rank_of, shape_of, type_of
from ortmodule.operators.matmul import product_options
from ortmodule.operators.table import Call, Wants, binder, kernel
from ortmodule.skipping.causes import MARK
from ortmodule.skipping.tally import tally_of
from ortmodule_kernels import rows as row_kernels
from ortmodule_kernels.matmul import prepare

COPY_COST = 40  # multiplications that take as long as copying one element
LEAST_WEIGHT = 1 << 13  # elements; by a smaller matrix a product is hardly more than a copy
LEAST_WORK = 1 << 24  # multiplications that take about fifty times as long as looking at their rows


def skip_zero_rows(graph: ir.Graph) -> None:
    """`graph` is a lowered range of backward. On a GPU, the host would have to wait for each count of rows."""
    searches: dict[ir.Value, ir.Node] = {}
    for node in graph:
        if operator_of(node) != "ortmodule::Product" or MARK not in node.metadata_props:
            continue
        position = int(node.metadata_props[MARK])
        gradient, weight = inputs_of(node)[position], _weight_shape(node, position)
        if weight is None or math.prod(weight) < LEAST_WEIGHT or device_of(gradient) != "cpu":
            continue
        if (source := _unreshaped(gradient)) not in searches:
            few = type_of(gradient)._replace(shape=(ir.SymbolicDim(None), shape_of(gradient)[-1]))
            types = [few._replace(dtype=INT64, shape=few.shape[:1]), few]
            size = math.prod(weight)
            options = {"most": size / (size + COPY_COST * sum(weight)), "least_rows": LEAST_WORK // size}
            searches[source] = Builder(graph, before=node).node("ortmodule::NonzeroRows", [gradient], types, **options)
        node.op_type = "RowProduct"
        node.attributes.add(ir.AttrInt64("gradient", position))
        node.resize_inputs(5)
        for index, value in enumerate(searches[source].outputs, start=3):
            node.replace_input_with(index, value)
    if searches:
        row_kernels.prepare()


def _weight_shape(node: ir.Node, position: int) -> list[int] | None:
    """Of the matrix that each row is multiplied by or adds to. None if the gradient's rows are not the product's."""
    (a, b, *_), options = inputs_of(node), attributes_of(node)
    if options["transA"]:
        weight = node.outputs[0] if rank_of(a) == rank_of(b) == 2 and not options["transB"] else None
    else:
        weight = b if position == 0 and rank_of(b) == 2 else None
    sizes = [dim for dim in shape_of(weight) if isinstance(dim, int)] if weight else []
    return sizes if len(sizes) == 2 else None


def _unreshaped(x: ir.Value) -> ir.Value:
    while (node := x.producer()) and operator_of(node) == "Reshape":
        if shape_of(inputs_of(node)[0])[-1:] != shape_of(x)[-1:]:
            break
        x = inputs_of(node)[0]
    return x


@kernel("ortmodule::NonzeroRows")
def nonzero_rows(dy: Tensor, *, most: float, least_rows: int) -> tuple[Tensor | None, Tensor | None]:
    rows = row_kernels.nonzero_rows(dy, most) if dy.numel() >= least_rows * dy.shape[-1] else None
    return rows, None if rows is None else row_kernels.take(dy, rows)


@binder("ortmodule::RowProduct")
def _bind_row_product(node: ir.Node) -> Call:
    options, position, tally = product_options(node), node.attributes["gradient"].as_int(), tally_of(node)
    in_place = options.pop("in_place")
    multiply, multiply_few = prepare(**options, in_place=in_place), prepare(**options)
    weight = math.prod(_weight_shape(node, position) or ())

    def input_gradient(dy: Tensor, w: Tensor, addend: Tensor | None, rows: Tensor | None, few: Tensor) -> Tensor:
        count = math.prod(dy.shape[:-1])
        tally.add(count, count if rows is None else len(rows), weight)
        if rows is None:
            return multiply(dy, w, addend)
        dx = multiply_few(few, w, None)
        return row_kernels.spread(dx, rows, (*dy.shape[:-1], dx.shape[1]), addend, in_place)

    def weight_gradient(a: Tensor, b: Tensor, addend: Tensor | None, rows: Tensor | None, few: Tensor) -> Tensor:
        tally.add(len(a), len(a if rows is None else rows), weight)
        if rows is not None:
            a, b = (few, row_kernels.take(b, rows)) if position == 0 else (row_kernels.take(a, rows), few)
        return multiply(a, b, addend)

    return Call(weight_gradient if options["transpose_a"] else input_gradient, [Wants.TENSOR] * 5)
