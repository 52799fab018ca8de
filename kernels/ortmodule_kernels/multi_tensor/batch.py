"""Rows of tensors that one launch can work through."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Columns = Sequence[Sequence[Tensor]]

SUMMING = {"scale", "sum_of_squares"}  # the operations that give a number


class Batch:
    """Each column has one dtype, and all have one device. The tensors of a row lie flat, in the same order."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.device: torch.device = columns[0][0].device
        self.dtypes = tuple(column[0].dtype for column in columns)

    @functools.cached_property
    def layout(self) -> np.ndarray:
        """A line of sizes, and then a line of addresses for each column."""
        addresses = [list(map(Tensor.data_ptr, column)) for column in self.columns]
        return np.array([list(map(Tensor.numel, self.columns[0])), *addresses], np.int64)

    def repeats_a_tensor(self, column: int) -> bool:
        addresses = self.layout[1 + column][self.layout[0] > 0].tolist()
        return len(set(addresses)) < len(addresses)


def chunk_table(layout: np.ndarray, chunk: int) -> np.ndarray:
    """What a kernel reads: `layout` below a line that counts the chunks up to each row's end."""
    return np.concatenate([np.cumsum((layout[:1] + (chunk - 1)) // chunk, axis=1), layout])
