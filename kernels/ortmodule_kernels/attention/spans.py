"""Packed rows: of each padded sequence only one span is stored, and the spans lie end to end."""

from typing import NamedTuple

import torch
from torch import Tensor


class Spans(NamedTuple):
    """Where the rows of a packed [1, H, T, D] tensor lie in the padded [B, H, length, D] one."""

    table: Tensor  # int64 [B, 3]: a span's first packed row, its first padded position, and its count of rows
    length: int

    @classmethod
    def whole(cls, batch: int, length: int, device: torch.device) -> "Spans":
        offset = torch.arange(batch, device=device) * length
        return cls(torch.stack([offset, torch.zeros_like(offset), torch.full_like(offset, length)], 1), length)

    def covers(self, rows: int) -> bool:
        end = 0
        for offset, first, count in self.table.tolist():
            if offset != end or not 0 <= first <= first + count <= self.length:
                return False
            end += count
        return end == rows

    def positions(self, rows: int) -> Tensor:
        """The index of each of the T packed rows among the B * length padded ones."""
        offset, first, count = self.table.unbind(1)
        row = torch.arange(rows, device=offset.device)
        batch = torch.searchsorted(offset + count, row, right=True)
        return batch * self.length + (first - offset)[batch] + row


def unpack(x: Tensor, spans: Spans | None, fill: float = 0.0) -> Tensor:
    if spans is None:
        return x
    batch, (_, heads, rows, size) = len(spans.table), x.shape
    padded = x.new_full((batch * spans.length, heads, size), fill)
    padded.index_copy_(0, spans.positions(rows), x[0].transpose(0, 1))
    return padded.view(batch, spans.length, heads, size).transpose(1, 2)


def pack(x: Tensor, spans: Spans | None, rows: int) -> Tensor:
    if spans is None:
        return x
    return x.transpose(1, 2).flatten(0, 1).index_select(0, spans.positions(rows))[None].transpose(1, 2)
