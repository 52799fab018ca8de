"""Message passing: `Propagate(x, source, weight, target, rows)` is `out[target[e]] += weight[e] * x[source[e]]`.

Without a target it is a gather, and without a source a scatter. Its gradient is itself, along the reversed edges.
The attributes `take` and `put` name the ATen operators that it stands for, which differ on an index outside the rows.
"""

from collections.abc import Callable

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import shape_of
from ortmodule.operators.table import gradient, kernel, traits
from ortmodule_kernels import edges

PROPAGATE, EDGE_DOTS = "ortmodule::Propagate", "ortmodule::EdgeDots"

traits(PROPAGATE, EDGE_DOTS, needs_host=True)

_TAKES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "index": lambda x, index: x[index],
    "index_select": lambda x, index: x.index_select(0, index),
}
_PUTS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "index_put": lambda x, index, new: x.index_put((index,), new, accumulate=True),
    "index_add": lambda x, index, new: x.index_add(0, index, new),
    "scatter_add": lambda x, index, new: x.scatter_add(0, index.view(-1, *[1] * (x.dim() - 1)).expand_as(new), new),
}


@kernel(PROPAGATE)
def propagate_in_torch(
    x: Tensor, source: Tensor | None, weight: Tensor | None, target: Tensor | None, rows: int, *, take: str, put: str
) -> Tensor:
    messages = x if source is None else _TAKES[take](x, source)
    messages = messages if weight is None else messages * weight
    return messages if target is None else _PUTS[put](x.new_zeros(rows, *x.shape[1:]), target, messages)


@kernel(PROPAGATE, fast=True)
def propagate(
    x: Tensor, source: Tensor | None, weight: Tensor | None, target: Tensor | None, rows: int, *, take: str, put: str
) -> Tensor:
    out = edges.propagate(x, source, weight, target, rows)
    return propagate_in_torch(x, source, weight, target, rows, take=take, put=put) if out is None else out


@kernel(EDGE_DOTS)
def edge_dots_in_torch(a: Tensor, a_index: Tensor, b: Tensor, b_index: Tensor, shape: list[int]) -> Tensor:
    return torch.mul(a[a_index], b[b_index]).sum_to_size(shape)


@kernel(EDGE_DOTS, fast=True)
def edge_dots(a: Tensor, a_index: Tensor, b: Tensor, b_index: Tensor, shape: list[int]) -> Tensor:
    out = edges.edge_dots(a, a_index, b, b_index, shape)
    return edge_dots_in_torch(a, a_index, b, b_index, shape) if out is None else out


@gradient(PROPAGATE)
def _propagate_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value | None]:
    x, source, weight, target, _ = node.inputs
    assert x is not None
    take = "index" if node.attributes.get_string("put") == "index_put" else "index_select"
    put = "index_put" if node.attributes.get_string("take") == "index" else "index_add"
    dx = g.op(PROPAGATE, dy, target, weight, source, g.size(shape_of(x)[0]), take=take, put=put, like=x)
    return [dx, None, weight and g.op(EDGE_DOTS, dy, target, x, source, shape_of(weight), like=weight)]
