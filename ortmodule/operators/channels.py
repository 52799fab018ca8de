"""Batch and group normalization in parts, so that generated kernels can join them with any neighbours.

`ortmodule_kernels/convolution/norms.py` has the formulas. `groups` is 0 for batch normalization.
"""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.sizes import product_of
from ortmodule.graph.values import attributes_of, inputs_of, shape_of, type_of
from ortmodule.operators.table import Call, Wants, binder, gradient, kernel
from ortmodule_kernels.convolution import norms

# From x, weight and bias to y and the results of STATISTICS. It exists only to be differentiated.
NORMALIZATION = "ortmodule::Normalization"
STATISTICS, COEFFICIENTS, PIXEL_SUM = (
    f"ortmodule::{name}" for name in ("NormStatistics", "NormCoefficients", "PixelSum")
)


@kernel(PIXEL_SUM)
def pixel_sum(x: Tensor, *, by_sample: int) -> Tensor:
    """For each channel. Unlike a ReduceSum, it tells fusion which axis holds them."""
    axes = [*range(1 - by_sample), *range(2, x.dim())]
    return x.sum(axes, keepdim=True) if axes else x.clone()


def _bind(name: str, function: Callable[..., Any], node: ir.Node) -> Call:
    groups, epsilon = node.attributes.get_int("groups"), node.attributes.get_float("epsilon")

    def run(*inputs: Any) -> Any:
        return function(*inputs, groups, epsilon)

    run.__name__ = name
    return Call(run, [*[Wants.TENSOR] * 4, Wants.PYTHON][: len(node.inputs)])


for _name, _choice in (STATISTICS, norms.statistics), (COEFFICIENTS, norms.coefficients):
    binder(_name)(functools.partial(_bind, _choice.name, _choice.reference.run))
    binder(_name, fast=True)(lambda node, choice=_choice: _bind(choice.name, choice.prepare(), node))


@gradient(NORMALIZATION)
def _normalization_gradient(g: Builder, node: ir.Node, dy: ir.Value, *statistics: None) -> list[ir.Value]:
    (x, weight, _), (_, mean, variance, scale, _) = inputs_of(node), node.outputs
    by_sample, shape = int(bool(node.attributes.get_int("groups"))), shape_of(x)
    dy, centered = g.widen(dy), g.Sub(g.widen(x), mean)
    sums = [g.op(PIXEL_SUM, terms, by_sample=by_sample, like=mean) for terms in (dy, g.Mul(dy, centered))]
    operands = [*sums, weight, variance, g.size(product_of(shape[by_sample:1] + shape[2:]))]
    types = list(map(type_of, [mean, mean, weight, weight]))
    offset, slope, dweight, dbias = g.node(COEFFICIENTS, operands, types, **attributes_of(node)).outputs
    return [g.Sub(g.Mul(dy, scale), g.Add(g.Mul(centered, slope), offset)), dweight, dbias]
