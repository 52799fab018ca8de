"""The products of a mixture of experts. Group `g` has the rows `ends[g - 1]:ends[g]`, and later rows belong to none.

product(x, weights, ends)       each group's rows times `weights[g]`; zeros in the rows of no group
outer_product(a, b, ends)       for each group, its rows of `a`, transposed, times its rows of `b`
"""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..choice import Choice, bucket, random_like
from . import cpp, gpu

__all__ = ["looped_outer_product", "looped_product", "outer_product", "product"]

_SAMPLE_GROUPS, _SAMPLE_ROWS, _SAMPLE_SIDE = 4, 128, 500


def looped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    parts = [x[rows] @ weight for rows, weight in zip(_groups(ends), weights)]
    return torch.cat([*parts, x.new_zeros(len(x) - sum(map(len, parts)), weights.shape[2])])


def looped_outer_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    parts = [a[rows].T @ b[rows] for rows in _groups(ends)]
    return torch.stack(parts) if parts else a.new_zeros(0, a.shape[1], b.shape[1])


def _groups(ends: Tensor) -> Iterator[slice]:
    bounds = [0, *ends.tolist()]
    if bounds != sorted(bounds):
        raise RuntimeError(f"the offsets of a grouped product must ascend from zero, but are {bounds[1:]}")
    return itertools.starmap(slice, itertools.pairwise(bounds))


def _sample_sizes(a: Tensor, b: Tensor, ends: Tensor) -> tuple[int, int, int, int]:
    """The groups, the rows of each, and the two widths of a problem of this kind that is cheap to time."""
    sizes = len(ends), len(a) // max(len(ends), 1) + 1, a.shape[1], b.shape[-1]
    limits = (_SAMPLE_GROUPS, _SAMPLE_ROWS, _SAMPLE_SIDE, _SAMPLE_SIDE) if a.is_cpu else sizes
    groups, rows, inner, columns = map(min, sizes, limits)
    return groups, rows, inner, columns


def _size_class(a: Tensor, b: Tensor, ends: Tensor) -> Hashable:
    return str(a.device), a.dtype, b.stride(-1) == 1, *map(bucket, _sample_sizes(a, b, ends))


def _sample(a: Tensor, b: Tensor, ends: Tensor) -> Any:
    groups, rows, inner, columns = _sample_sizes(a, b, ends)
    a = a.new_empty(groups * rows, inner)
    b = b[:groups, :inner, :columns] if b.dim() == 3 else b.new_empty(len(a), columns)
    ends = torch.arange(1, groups + 1, dtype=ends.dtype, device=ends.device) * rows
    return (random_like(a), random_like(b, 1), ends), {}


product = Choice("grouped_product", looped_product, _size_class, _sample, may_draw=False)
outer_product = Choice("grouped_outer_product", looped_outer_product, _size_class, _sample, may_draw=False)
for _name, _kernels in {"cpp": cpp, "triton": gpu}.items():
    product.candidate(_name, _kernels.refusal)(_kernels.product)
    outer_product.candidate(_name, _kernels.refusal)(_kernels.outer_product)
