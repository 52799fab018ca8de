"""Operators that read sizes, rearrange a tensor, or make one from nothing."""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ortmodule.interchange.definitions.table import DTYPES, DataType, Ints, Kind, define


@define("Flatten", kind=Kind.MOVING)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@define("Tile", kind=Kind.GROWING)
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@define("Pad", kind=Kind.GROWING)
def pad(
    x: Tensor,
    pads: Ints,
    fill: Tensor | float | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    count = len(pads) // 2
    widths = {axis % x.dim(): (pads[i], pads[i + count]) for i, axis in enumerate(axes or range(count))}
    if mode == "constant":
        if any(n < 0 for n in pads) and any(
            n > 0 for n in pads
        ):  # grow first: a cut may go past the elements, into the padding
            return pad(pad(x, [max(n, 0) for n in pads], fill, axes), [min(n, 0) for n in pads], None, axes)
        flat = [width for axis in reversed(range(x.dim())) for width in widths.get(axis, (0, 0))]
        if isinstance(fill, Tensor):
            inside = functional.pad(torch.ones_like(x, dtype=torch.bool), flat)
            return torch.where(inside, functional.pad(x, flat), fill.reshape(()))
        return functional.pad(x, flat, value=fill)
    for axis, (before, after) in widths.items():
        if before < 0 or after < 0:
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        if before > 0 or after > 0:
            last = x.shape[axis] - 1
            places = torch.arange(-max(before, 0), last + 1 + max(after, 0), device=x.device)
            if mode == "wrap":
                places = places % (last + 1)
            elif mode == "reflect" and last > 0:
                places = last - (places % (2 * last) - last).abs()
            x = x.index_select(axis, places.clamp(0, last))
    return x


@define("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


@define("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    y = functional.pixel_unshuffle(x, blocksize)
    return y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else y


@define("ConstantOfShape", kind=Kind.GROWING)
def constant_of_shape(shape: Ints, *, device: torch.device, value: Any = None) -> Tensor:
    fill, dtype = (0, torch.float32) if value is None else (value.items[0], value.dtype)
    return torch.full(shape, fill, dtype=dtype, device=device)


@define("Range", kind=Kind.GROWING)
def arange(start: float, limit: float, delta: float, *, device: torch.device, input_dtype: torch.dtype) -> Tensor:
    if (limit <= start) if delta > 0 else (limit >= start):
        return torch.empty(0, dtype=input_dtype, device=device)
    return torch.arange(start, limit, delta, dtype=input_dtype, device=device)


@define("EyeLike")
def eye_like(x: Tensor, *, dtype: Literal[None, DataType] = None, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (columns - rows[:, None] == k).to(x.dtype if dtype is None else DTYPES[dtype])


@define("RandomUniformLike", kind=Kind.TENSORS_ONLY)
def uniform_like(x: Tensor, *, dtype: Literal[None, DataType] = None, low: float = 0.0, high: float = 1.0) -> Tensor:
    return torch.rand_like(x, dtype=None if dtype is None else DTYPES[dtype]) * (high - low) + low


@define("RandomNormalLike", kind=Kind.TENSORS_ONLY)
def normal_like(x: Tensor, *, dtype: Literal[None, DataType] = None, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    return torch.randn_like(x, dtype=None if dtype is None else DTYPES[dtype]) * scale + mean


@define("RandomUniform", kind=Kind.TENSORS_ONLY)
def uniform(*, shape: Ints, device: torch.device, dtype: DataType = 1, low: float = 0.0, high: float = 1.0) -> Tensor:
    return uniform_like(torch.empty(shape, device=device), dtype=dtype, low=low, high=high)


@define("RandomNormal", kind=Kind.TENSORS_ONLY)
def normal(*, shape: Ints, device: torch.device, dtype: DataType = 1, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    return normal_like(torch.empty(shape, device=device), dtype=dtype, mean=mean, scale=scale)
