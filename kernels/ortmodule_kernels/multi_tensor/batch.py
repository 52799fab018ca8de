"""Sorts rows of tensors into batches that one launch can work through."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .describe import SCATTERED, Facts, describe

Columns = Sequence[Sequence[Tensor]]

SUMMING = {"scale", "sum_of_squares"}  # the operations that give a number


class Batch:
    """Rows in which each column has one dtype, and all have one device."""

    def __init__(self, columns: Columns, facts: Facts | None = None) -> None:
        self.columns, self.facts = columns, facts or describe(columns)
        self.device: torch.device = columns[0][0].device
        self.dtypes = tuple(column[0].dtype for column in columns)

    @property
    def layout(self) -> np.ndarray:
        """A line of sizes, and then a line of addresses for each column."""
        return np.concatenate([self.facts.size[:1], self.facts.address])

    def has_memory(self) -> bool:
        return not ((self.facts.address == 0) & (self.facts.size > 0)).any()

    def repeats_a_tensor(self, column: int) -> bool:
        addresses = np.sort(self.facts.address[column][self.facts.size[column] > 0])
        return bool((addresses[1:] == addresses[:-1]).any())

    def flatten(self, full: list[int], written: list[int]) -> list[tuple[Tensor, Tensor]]:
        """Stand copies in, so that the tensors of each row lie alike and without gaps. Gives the pairs to copy back."""
        orders = self.facts.order[full]
        odd_rows = ((orders != orders[0]) | (orders == SCATTERED)).any(axis=0).nonzero()[0].tolist()
        if not odd_rows:
            return []
        self.columns = columns = [list(column) for column in self.columns]
        write_backs = []
        for row in odd_rows:
            strides = columns[written[0] if written else 0][row].stride()
            order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
            for index in full:
                view = columns[index][row].permute(order)
                columns[index][row] = copy = view.contiguous()
                self.facts.address[index, row] = copy.data_ptr()
                if copy is not view and index in written:
                    write_backs.append((view, copy))
        return write_backs


def batches(columns: Columns, full: list[int]) -> list[Batch]:
    """One for each mix of dtypes and device. In a row, the tensors of the columns `full` must have one shape."""
    facts = describe(columns)
    if (
        unlike := (facts.shape[full] != facts.shape[0]).any(axis=0) | (facts.device != facts.device[0]).any(axis=0)
    ).any():
        row = [f"{list(tensor.shape)} on {tensor.device}" for tensor in (columns[i][unlike.argmax()] for i in full)]
        raise ValueError(f"tensors that belong together differ in their shapes or devices: {', '.join(row)}")
    kinds = facts.device[0]
    for dtypes in facts.dtype:
        kinds = kinds << 8 | dtypes
    if (kinds == kinds[0]).all():
        return [Batch(columns, facts)]
    found = []
    for kind in dict.fromkeys(kinds.tolist()):
        rows = (kinds == kind).nonzero()[0]
        own_columns = [list(map(column.__getitem__, rows.tolist())) for column in columns]
        found.append(Batch(own_columns, Facts(*(line.take(rows, axis=1) for line in facts))))
    return found


def chunk_table(layout: np.ndarray, chunk: int) -> np.ndarray:
    """What a kernel reads: `layout` below a line that counts the chunks up to each row's end."""
    return np.ascontiguousarray(np.concatenate([((layout[:1] + (chunk - 1)) // chunk).cumsum(axis=1), layout]))
