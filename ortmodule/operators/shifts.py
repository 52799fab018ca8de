"""`Roll`, and the cut into windows that follows or precedes it in a network with shifted windows."""

import functools
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import Type, attributes_of, rank_of
from ortmodule.operators.table import aten, gradient, kernel, translation
from ortmodule_kernels import rows

ROLL = "ortmodule::Roll"


@translation(aten.roll.default)
def _roll(g: Builder, out: Type, x: ir.Value, shifts: list[Any], axes: list[int]) -> ir.Value | None:
    if not (axes and rank_of(x) and all(isinstance(shift, int) for shift in shifts)):
        return None
    return g.op(ROLL, x, shifts=list(shifts), axes=[axis % rank_of(x) for axis in axes], like=out)


@kernel(ROLL)
def roll(x: Tensor, *, shifts: list[int], axes: list[int]) -> Tensor:
    return x.roll(shifts, axes)


@gradient(ROLL)
def _roll_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    given = attributes_of(node)
    return [g.op(ROLL, dy, shifts=[-shift for shift in given["shifts"]], axes=given["axes"])]


@kernel("ortmodule::ShiftWindows")
def shift_windows(
    x: Tensor, split: list[int], shape: list[int], *, perm: list[int], shifts: list[int], axes: list[int], first: int
) -> Tensor:
    """`x.reshape(split).permute(perm).reshape(shape)`, rolled `first` or else last. The last axis is left alone."""
    sizes = (tuple(each[:-1]) for each in (x.shape, split, perm, shape))
    order = _order_of_rows(*sizes, tuple(shifts), tuple(axes), first)
    return rows.take(x, order.view(-1)).view(*order.shape, x.shape[-1])


@functools.lru_cache(32)
def _order_of_rows(*sizes: Any) -> Tensor:
    given, split, perm, shape, shifts, axes, first = sizes
    order = torch.arange(torch.Size(given).numel(), device="cpu").view(given)
    order = (order.roll(shifts, axes) if first else order).reshape(split).permute(perm).reshape(shape)
    return (order if first else order.roll(shifts, axes)).contiguous()
