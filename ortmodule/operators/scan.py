"""`LinearScan(a, b, start)` is `y[t] = a[t] * y[t - 1] + b[t]` along the first axis, from its end if `reverse`."""

from collections.abc import Sequence

import onnx_ir as ir
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import Dim, Type, attributes_of, rank_of, shape_of, type_of
from ortmodule.operators.table import gradient, kernel, translation
from ortmodule.operators.views import END
from ortmodule.private.affine_scan import affine_scan
from ortmodule_kernels import scan

LINEAR_SCAN, LINEAR_SCAN_GRAD = "ortmodule::LinearScan", "ortmodule::LinearScanGrad"


def add_scan(g: Builder, a: ir.Value, b: ir.Value, start: ir.Value | None, reverse: bool) -> ir.Value:
    """`a` and `start` are broadcast, and may be constants."""

    def spread(x: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        return x if shape_of(x) == shape else g.full(type_of(b)._replace(shape=tuple(shape)), x)

    operands = spread(a, shape_of(b)), b, start and spread(start, shape_of(b)[1:])
    return g.op(LINEAR_SCAN, *operands, reverse=int(reverse), like=b)


@translation(affine_scan)
def _affine_scan(g: Builder, out: list[Type], a: ir.Value, b: ir.Value, axis: int, reverse: bool) -> list[ir.Value]:
    perm = [axis, *(other for other in range(rank_of(a)) if other != axis)]
    a, b = (g.transpose(g.widen(x), perm) for x in (a, b))
    products = add_scan(g, a, g.full(a, 0), g.constant(1, a.dtype), reverse)
    return [g.transpose(y, [*map(perm.index, sorted(perm))]) for y in (products, add_scan(g, a, b, None, reverse))]


@kernel(LINEAR_SCAN)
def linear_scan_in_torch(a: Tensor, b: Tensor, start: Tensor | None = None, *, reverse: int) -> Tensor:
    return scan.looped_forward(a, b, start, bool(reverse))


@kernel(LINEAR_SCAN, fast=True)
def linear_scan(a: Tensor, b: Tensor, start: Tensor | None = None, *, reverse: int) -> Tensor:
    return scan.forward(a, b, start, bool(reverse))


@kernel(LINEAR_SCAN_GRAD)
def linear_scan_grad_in_torch(
    dy: Tensor, y: Tensor, a: Tensor, start: Tensor | None = None, *, reverse: int
) -> tuple[Tensor, Tensor]:
    return scan.looped_backward(a, dy, start, bool(reverse), y)


@kernel(LINEAR_SCAN_GRAD, fast=True)
def linear_scan_grad(
    dy: Tensor, y: Tensor, a: Tensor, start: Tensor | None = None, *, reverse: int
) -> tuple[Tensor, Tensor]:
    return scan.backward(a, dy, start, bool(reverse), y)


@gradient(LINEAR_SCAN)
def _scan_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value | None]:
    (a, _, start, *_), (y,) = (*node.inputs, None), node.outputs
    da, db = g.node(LINEAR_SCAN_GRAD, [dy, y, a, start], [type_of(y)] * 2, **attributes_of(node)).outputs
    if start is None:
        return [da, db]
    bounds = ([-1], [END]) if node.attributes.get_int("reverse") else ([0], [1])
    first = (g.Slice(x, *bounds, [0], [1], shape=(1, *shape_of(start))) for x in (a, db))
    return [da, db, g.reduce("ReduceSum", g.Mul(*first), [0])]
