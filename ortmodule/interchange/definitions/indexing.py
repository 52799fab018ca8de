"""Look-ups and writes by index, and the operators whose results' sizes depend on values."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ortmodule.interchange.definitions.table import Kind, along, define

Reduction = Literal["none", "add", "mul", "max", "min"]
_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}


def _from_start(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index.long() + size, index.long())


@define("Gather", kind=Kind.MOVING)
def gather(x: Tensor, index: Tensor | int, *, axis: int = 0) -> Tensor:
    axis %= x.dim()
    if not isinstance(index, Tensor):
        return x.select(axis, index)
    index = _from_start(index, x.shape[axis])
    if axis == 0 and x.dim() == 2:
        return functional.embedding(index, x)
    return x.index_select(axis, index.reshape(-1)).reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


@define("GatherElements")
def gather_elements(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(index, x.shape[axis]))


@define("GatherND")
def gather_nd(x: Tensor, index: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [along(torch.arange(x.shape[axis], device=x.device), axis, index.dim() - 1) for axis in range(batch_dims)]
    return x[(*batch, *index.long().unbind(-1))]


@define("ScatterElements")
def scatter_elements(x: Tensor, index: Tensor, new: Tensor, *, axis: int = 0, reduction: Reduction = "none") -> Tensor:
    index = _from_start(index, x.shape[axis])
    if reduction in _REDUCTIONS:
        return x.scatter_reduce(axis, index, new, _REDUCTIONS[reduction])
    return x.scatter_add(axis, index, new) if reduction == "add" else x.scatter(axis, index, new)


@define("ScatterND")
def scatter_nd(x: Tensor, index: Tensor, new: Tensor, *, reduction: Reduction = "none") -> Tensor:
    places = index.long().unbind(-1)
    if reduction not in _REDUCTIONS:
        return x.index_put(places, new, accumulate=reduction == "add")
    numbers = torch.arange(x.numel(), device=x.device).reshape(x.shape)[places]
    return scatter_elements(x.flatten(), numbers.flatten(), new.flatten(), reduction=reduction).reshape(x.shape)


@define("TensorScatter")
def write_to_cache(
    cache: Tensor,
    new: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    places = along(torch.arange(new.shape[axis], device=new.device), axis, new.dim())
    places = places if starts is None else places + along(starts, 0, new.dim())
    return cache.scatter(axis, (places % cache.shape[axis] if mode == "circular" else places).expand_as(new), new)


@define("OneHot", kind=Kind.GROWING)
def one_hot(index: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = along(torch.arange(int(depth), device=index.device), axis, index.dim() + 1)
    return torch.where(_from_start(index.long(), int(depth)).unsqueeze(axis) == classes, values[1], values[0])


@define("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    time = along(torch.arange(x.shape[time_axis], device=x.device), time_axis, x.dim())
    lengths = along(lengths.long(), batch_axis, x.dim())
    return x.gather(time_axis, torch.where(time < lengths, lengths - 1 - time, time).expand_as(x))


@define("TopK", outputs=2)
def top(x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """Of equal elements the first must win, which `torch.topk` does not promise."""
    return tuple(part.narrow(axis, 0, k) for part in x.sort(dim=axis, descending=bool(largest), stable=True))


@define("NonZero", kind=Kind.DYNAMIC)
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero().T


@define("Compress", kind=Kind.DYNAMIC)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return (x.flatten() if axis is None else x).index_select(axis or 0, condition.nonzero()[:, 0])


@define("Unique", kind=Kind.DYNAMIC, outputs=4)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Any:
    x = x.flatten() if axis is None else x
    _, inverse, counts = x.detach().unique(dim=axis, return_inverse=True, return_counts=True)
    places = torch.arange(len(inverse), device=x.device)
    first = torch.zeros_like(counts).scatter_reduce(0, inverse, places, "amin", include_self=False)
    if not sorted:
        first, order = first.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return x.index_select(axis or 0, first), first, inverse, counts
