"""Resizing and sampling of images."""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ortmodule.interchange.definitions.table import Ints, Kind, along, define

# Where in the input the output's element `i` lies, from the sizes of the input and the output and the factor.
_GRIDS = {
    "asymmetric": lambda i, old, new, scale: i / scale,
    "half_pixel": lambda i, old, new, scale: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, old, new, scale: (i + 0.5) / scale - 0.5 if new > 1 else i * 0,
    "half_pixel_symmetric": lambda i, old, new, scale: (i + 0.5 - new / 2) / scale + old / 2 - 0.5,
    "tf_half_pixel_for_nn": lambda i, old, new, scale: (i + 0.5) / scale,
    "align_corners": lambda i, old, new, scale: i * (old - 1) / (new - 1) if new > 1 else i * 0,
}
_ROUNDINGS = {
    "floor": lambda x: (x + 1e-9).floor(),  # a place that should be whole may have been computed a hair short
    "ceil": lambda x: (x - 1e-9).ceil(),
    "round_prefer_floor": lambda x: (x - 0.5 - 1e-9).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5 + 1e-9).floor(),
}


@define("Resize", kind=Kind.GROWING)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: list[float] | None = None,
    sizes: Ints | None = None,
    *,
    axes: Ints | None = None,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: Literal[
        "asymmetric",
        "half_pixel",
        "pytorch_half_pixel",
        "half_pixel_symmetric",
        "tf_half_pixel_for_nn",
        "align_corners",
    ] = "half_pixel",
    nearest_mode: Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"] = "round_prefer_floor",
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Tensor:
    axes = axes or list(range(x.dim()))
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    y = x if mode == "nearest" or x.is_floating_point() else x.float()
    for axis, (old, new, scale) in zip(axes, targets):
        if new == old and scale == 1:
            continue
        grid = _GRIDS[coordinate_transformation_mode]
        places = grid(torch.arange(new, device=x.device).double(), old, new, scale)
        if mode == "nearest":
            y = y.index_select(axis, _ROUNDINGS[nearest_mode](places).long().clamp(0, old - 1))
            continue
        squeeze = min(scale, 1) if antialias else 1
        reach = math.ceil((1 if mode == "linear" else 2) / squeeze)
        taps = places.floor() + torch.arange(1 - reach, reach + 1, device=x.device)[:, None]
        weights = _filter((taps - places).abs() * squeeze, mode, cubic_coeff_a)
        weights = weights * ((taps >= 0) & (taps < old)) if exclude_outside else weights
        pairs = zip(taps.long().clamp(0, old - 1), (weights / weights.sum(0)).to(y.dtype))
        first, *others = [y.index_select(axis, tap) * along(weight, axis, x.dim()) for tap, weight in pairs]
        y = sum(others, first)
    return y if y.dtype == x.dtype else y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max).to(x.dtype)


def _targets(old: Ints, scales: list[float] | None, sizes: Ints | None, policy: str) -> list[tuple[int, int, float]]:
    if not sizes:
        factors = [int(scale) if scale.is_integer() else scale for scale in scales or ()]
        return [(n, math.floor(n * factor), factor) for n, factor in zip(old, factors, strict=True)]
    if policy == "stretch":
        return [(n, size, 1 if size == n else size / n) for n, size in zip(old, sizes, strict=True)]
    scale = (min if policy == "not_larger" else max)(size / n for n, size in zip(old, sizes))
    return [(n, math.floor(n * scale + 0.5), scale) for n in old]


def _filter(distance: Tensor, mode: str, a: float) -> Tensor:
    if mode == "linear":
        return (1 - distance).clamp(min=0)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance <= 1, near, far * (distance < 2))


@define("GridSample")
def sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: int = 0,
) -> Any:
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return functional.grid_sample(x, grid, name, padding_mode, bool(align_corners))
