"""Matrix products."""

from typing import Any

import onnx_ir as ir
import torch

from ortmodule.graph.builder import Builder, broadcast
from ortmodule.graph.sizes import product_of
from ortmodule.graph.values import (
    FLOAT,
    FLOATS,
    TORCH_DTYPES,
    Type,
    attributes_of,
    dtype_of,
    inputs_of,
    is_private,
    operator_of,
    rank_of,
    shape_of,
    type_of,
)
from ortmodule.operators.elementwise import promote
from ortmodule.operators.table import Call, Wants, aten, binder, gradient, kernel, traits, translation
from ortmodule_kernels.matmul import prepare


def product(g: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    (*left, rows, _), (*right, _, columns) = shape_of(a), shape_of(b)
    return g.MatMul(a, b, shape=(*broadcast(left, right), rows, columns))


def flip(g: Builder, x: ir.Value) -> ir.Value:
    """`x` with its last two axes swapped."""
    rank = rank_of(x)
    return g.transpose(x, [*range(rank - 2), rank - 1, rank - 2])


@translation(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def _matmul(g: Builder, out: Type, a: ir.Value, b: ir.Value) -> ir.Value | None:
    if not a.dtype == b.dtype == out.dtype or out.dtype not in FLOATS:
        return None
    a = a if rank_of(a) > 1 else g.reshape(a, (1, *shape_of(a)))
    b = b if rank_of(b) > 1 else g.reshape(b, (*shape_of(b), 1))
    return g.reshape(product(g, a, b), out.shape)


@translation(aten.linear.default)
def _linear(g: Builder, out: Type, x: ir.Value, weight: ir.Value, bias: ir.Value | None) -> ir.Value | None:
    if rank_of(weight) != 2 or (bias is not None and bias.dtype != out.dtype):
        return None
    y = _matmul(g, out, x, g.Transpose(weight, perm=[1, 0], shape=shape_of(weight)[::-1]))
    return y if y is None or bias is None else g.Add(y, bias)


@translation(aten.addmm.default, aten.baddbmm.default)
def _addmm(g: Builder, out: Type, bias: ir.Value, a: ir.Value, b: ir.Value, beta: Any, alpha: Any) -> ir.Value | None:
    if bias.dtype != out.dtype or isinstance(beta, ir.Value):
        return None
    is_scaled = isinstance(alpha, ir.Value) or alpha != 1
    if is_scaled and a.dtype == b.dtype == out.dtype == ir.DataType.FLOAT16:  # torch scales before it can overflow
        a, b, out = g.widen(a), g.widen(b), out._replace(dtype=FLOAT)
    if (y := _matmul(g, out, a, b)) is None:
        return None
    if is_scaled:
        y = g.Mul(*promote(g, out.dtype, y, alpha))
    if beta == 0:  # the bias is not read: it may hold NaN
        return g.op("ortmodule::Assign", g.expand(bias, out.shape), y, like=y)
    return g.Add(*promote(g, out.dtype, y, bias if beta == 1 else g.Mul(*promote(g, out.dtype, bias, beta))))


def _flops(node: ir.Node, y: torch.Tensor, a: torch.Tensor, *_: Any) -> int:
    return 2 * y.numel() * a.shape[-2 if node.attributes.get_int("transA") else -1]


kernel("MatMul")(torch.matmul)
traits("MatMul", importable=True, flops=_flops)
traits("ortmodule::Product", flops=_flops)


@binder("ortmodule::Product")
def _bind_product(node: ir.Node) -> Call:
    """`a @ b + addend`, of operands that are transposed as the attributes say and cast to `precision`."""
    return Call(prepare(**product_options(node)), [Wants.TENSOR] * 3)


def product_options(node: ir.Node) -> dict[str, Any]:
    attributes, (result,), addend = attributes_of(node), node.outputs, node.inputs[2]
    is_running_sum = (
        addend is not None
        and operator_of(addend.producer()) == operator_of(node)
        and type_of(addend) == type_of(result)
        and is_private(addend)
    )
    return {
        "transpose_a": bool(attributes["transA"]),
        "transpose_b": bool(attributes["transB"]),
        "dtype": TORCH_DTYPES[attributes["precision"]],
        "out_dtype": TORCH_DTYPES[dtype_of(result)],
        "in_place": is_running_sum,
    }


@gradient("MatMul")
def _matmul_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    a, b = inputs_of(node)
    da = product(g, dy, flip(g, b))
    if rank_of(b) == 2 < rank_of(a):  # one product over all rows, not one for each batch and a sum
        a, dy = _rows(g, a), _rows(g, dy)
    if operator_of(b.producer()) == "Transpose":  # the gradient is born in the layout of the weight behind it
        return [da, flip(g, product(g, flip(g, dy), a))]
    return [da, product(g, flip(g, a), dy)]


def _rows(g: Builder, x: ir.Value) -> ir.Value:
    *batch, width = shape_of(x)
    return g.reshape(x, (product_of(batch), width))
