"""Lets backward's matrix products skip the rows of a gradient that are zero."""

import math

import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import INT64, Type, device_of, inputs_of, operator_of, set_inputs, shape_of, source_of
from ortmodule.operators.rows import weight_shape
from ortmodule.settings import Settings
from ortmodule_kernels import rows as row_kernels

COPY_COST = 40  # multiplications that take as long as copying one element
LEAST_WEIGHT = 1 << 13  # elements; by a smaller matrix a product is hardly more than a copy
LEAST_WORK = 1 << 24  # multiplications that take about fifty times as long as looking at their rows


def skip_zero_rows(graph: ir.Graph, _: Settings) -> None:
    """On a GPU, the host would have to wait for each count of rows."""
    searches: dict[ir.Value, ir.Node] = {}
    for node in graph:
        if operator_of(node) != "ortmodule::Product" or (position := facts(node).zero_rows) is None:
            continue
        gradient, weight = inputs_of(node)[position], weight_shape(node, position)
        if weight is None or math.prod(weight) < LEAST_WEIGHT or device_of(gradient) != "cpu":
            continue
        if (source := _unreshaped(gradient)) not in searches:
            types = [Type(INT64, (ir.SymbolicDim(None),), "cpu")]
            size = math.prod(weight)
            options = {"most": size / (size + COPY_COST * sum(weight)), "least_rows": LEAST_WORK // size}
            searches[source] = Builder.beside(node).node("ortmodule::NonzeroRows", [gradient], types, **options)
        node.op_type = "RowProduct"
        node.attributes.add(ir.AttrInt64("gradient", position))
        set_inputs(node, [*node.inputs, *searches[source].outputs])
    if searches:
        row_kernels.prepare()


def _unreshaped(x: ir.Value) -> ir.Value:
    while (source := source_of(x, "Reshape")) and shape_of(source)[-1:] == shape_of(x)[-1:]:
        x = source
    return x
