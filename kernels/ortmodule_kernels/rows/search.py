"""Finds the rows of padded batches that a call has to compute: those that are read, and the keys that they attend to.

A grid is a batch of sequences, whose rows are numbered through both. Attention takes one span of each sequence, so
holes are computed too. More rows than needed are never wrong.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..attention import Options

# Softmax gives a key whose score is lowered by HIDDEN no weight, beside one that is lowered by half of that at most.
# For that to fail, scores would have to be so large that float32 rounds them to multiples of 4.
HIDDEN = -(2.0**27)
MOST_ROWS = 0.98  # of a grid. Rounder sizes are worth more than the rest.


def reach(
    bias: Tensor | None, keep: Tensor | None, sizes: Sequence[int], options: Options, device: torch.device
) -> Tensor:
    """[B, M, 2]: for each query, the first key that may have weight in any head, and the one after the last."""
    batch, queries, keys = sizes
    seen = clear = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device) if keep is None else _four_axes(keep)
    if bias is not None:
        bias = _four_axes(bias.detach())
        seen, clear = seen & ~(bias.amax(1, True).float() < HIDDEN), clear & (bias.amin(1, True).float() > HIDDEN / 2)
    row = torch.arange(queries, device=device)
    window = options.window or queries + keys
    low, high = (row - (window - 1)).clamp_(min=0), (row + (1 if options.causal else window)).clamp_(max=keys)
    first, end = _bounds(seen.any(1), keys)
    first, end = torch.maximum(first, low), torch.minimum(end, high)
    if bias is not None or options.fill != -math.inf or options.nan_rows:  # a query that sees nothing weighs all alike
        one, last = _bounds(clear.all(1), keys)
        sees = ((low <= one) & (one < high)) | ((low < last) & (last <= high))
        first, end = first * sees, end.masked_fill(~sees, keys)
    return torch.stack([first, end], -1).expand(batch, queries, 2)


def _four_axes(x: Tensor) -> Tensor:
    return x[(None,) * (4 - x.dim())]


def _bounds(chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of each row's True values; `count` and 0 if it has none."""
    marks = chosen.expand(-1, -1, count).to(torch.uint8)
    (found, first), last = marks.max(-1), marks.flip(-1).argmax(-1)
    return first.masked_fill(found == 0, count), (count - last) * found


class Link(NamedTuple):
    queries: int  # the index of their grid; -1 if every query is computed
    keys: int
    reach: Tensor


class Rows(NamedTuple):
    spans: Tensor  # the numbers of the rows in all spans
    table: Tensor  # as in `attention.Spans`
    read: Tensor  # the numbers of those that are read
    picks: Tensor  # where these lie among `spans`


def find(
    grids: Sequence[Sequence[int]], reads: Sequence[tuple[int, Tensor]], links: Sequence[Link], device: torch.device
) -> list[Rows]:
    """`reads` pairs the index of a grid with numbers of its rows, among which -1 stands for none."""
    if device.type == "meta" or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return [_every_row(batch, length, device) for batch, length in grids]
    given = [*(numbers for _, numbers in reads), *(link.reach for link in links)]
    on_host = torch.cat([x.flatten() for x in given]).cpu()  # on a GPU, the host waits here
    arrays = [x.numpy() for x in on_host.split([x.numel() for x in given])]
    is_read = [np.zeros(shape, bool) for shape in grids]
    for (grid, _), numbers in zip(reads, arrays):
        is_read[grid].flat[numbers[numbers >= 0]] = True
    for marks in is_read:
        marks.flat[: int(not marks.any())] = True  # no kernel has to take an empty batch
    reaches = [array.reshape(link.reach.shape) for link, array in zip(links, arrays[len(reads) :])]
    found = [part for pair in zip(is_read, _close(is_read, links, reaches)) for part in _rows(*pair)]
    parts = torch.from_numpy(np.concatenate([x.ravel() for x in found])).to(device, non_blocking=True)
    tensors = [part.view(x.shape) for part, x in zip(parts.split([x.size for x in found]), found)]
    return [Rows(*tensors[start : start + 4]) for start in range(0, len(tensors), 4)]


def _close(is_read: list[np.ndarray], links: Sequence[Link], reaches: list[np.ndarray]) -> list[np.ndarray]:
    """The smallest spans that hold what is read, and every key that a query in them reaches."""
    inside, count = list(map(_spanning, is_read)), -1
    while count < (count := sum(map(np.count_nonzero, inside))):
        for (queries, keys, _), bounds in zip(links, reaches):
            (first, end), column = bounds.transpose(2, 0, 1), np.arange(inside[keys].shape[1])
            asks = (first < end) & (queries < 0 or inside[queries])
            first = first.min(1, where=asks, initial=len(column), keepdims=True)
            end = end.max(1, where=asks, initial=0, keepdims=True)
            inside[keys] = _spanning(inside[keys] | ((first <= column) & (column < end)))
    return inside


def _spanning(marks: np.ndarray) -> np.ndarray:
    return _rounded(np.maximum.accumulate(marks, 1) & np.maximum.accumulate(marks[:, ::-1], 1)[:, ::-1])


def _rounded(marks: np.ndarray) -> np.ndarray:
    return marks | (np.count_nonzero(marks) > MOST_ROWS * marks.size)


def _rows(is_read: np.ndarray, inside: np.ndarray) -> list[np.ndarray]:
    is_read, counts = _rounded(is_read), inside.sum(1)
    table = np.stack([counts.cumsum() - counts, inside.argmax(1), counts], 1)
    return [np.flatnonzero(inside), table, np.flatnonzero(is_read), np.flatnonzero(is_read[inside])]


def _every_row(batch: int, length: int, device: torch.device) -> Rows:
    """For meta tensors, and while a CUDA graph is recorded: the host can then neither read nor send."""
    rows, offsets = torch.arange(batch * length, device=device), torch.arange(batch, device=device) * length
    return Rows(rows, torch.stack([offsets, offsets * 0, torch.full_like(offsets, length)], 1), rows, rows)
