"""`torch.ops.ortmodule.affine_scan`, which takes the place of an associative scan that composes maps `a * y + b`."""

import torch
from torch import Tensor

from ortmodule.private.fakes import FakeTensor
from ortmodule_kernels.scan import looped_forward


def _affine_scan(a: Tensor, b: Tensor, axis: int, reverse: bool) -> tuple[Tensor, Tensor]:
    """Both parts of each composition. It runs only where a graph steps aside."""
    if isinstance(a, FakeTensor):  # a loop would fix the length
        return a * a, a * b
    a, b = a.movedim(axis, 0), b.movedim(axis, 0)
    products = a.flip(0).cumprod(0).flip(0) if reverse else a.cumprod(0)
    return products.movedim(0, axis), looped_forward(a.expand_as(b), b, None, reverse).movedim(0, axis)


_library = torch.library.Library("ortmodule", "FRAGMENT")
_library.define("affine_scan(Tensor a, Tensor b, int axis, bool reverse) -> (Tensor, Tensor)")
_library.impl("affine_scan", _affine_scan, "CompositeImplicitAutograd")

affine_scan = torch.ops.ortmodule.affine_scan.default
