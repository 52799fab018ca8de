"""The operands of one pass over the logits, narrowed to some of their rows and cut into blocks of classes."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import rows as row_kernels
from .definition import Operands, Options

# On a CPU a block stays in the cache between its three products.
CPU_BLOCK_ELEMENTS = 1 << 21
LEAST_CLASSES = 768  # of a block: narrower ones slow the products down
# On a GPU each block costs launches, and a pass over `x` and its gradient. So their number does not grow with the rows.
GPU_BLOCK_ELEMENTS = 1 << 27
MOST_GPU_BLOCKS = 8


def growth() -> int:
    """Of blocks on a CPU, so that each of many threads has more to do than to wait for the others."""
    return min(max(torch.get_num_threads() // 8, 1), 4)


class Problem:
    def __init__(self, operands: Operands, options: Options, rows: Tensor, step: int | None = None) -> None:
        self.operands, self.options, self.rows = operands, options, rows
        self.classes, self.is_whole = len(operands.weight), len(rows) == len(operands.labels)
        self.step = step or self._classes_in_a_block()
        self.room: Tensor | None = None  # [classes, any]: memory where the blocks' products are kept, as far as it goes
        self.is_filled = False  # whether they are there already

    def _classes_in_a_block(self) -> int:
        rows = max(len(self.rows), 1)
        if self.rows.is_cpu:
            return max(1, CPU_BLOCK_ELEMENTS * growth() // (rows * LEAST_CLASSES)) * LEAST_CLASSES
        count = min(-(-rows * self.classes // GPU_BLOCK_ELEMENTS), MOST_GPU_BLOCKS)
        return -(-self.classes // (count * 256)) * 256

    def blocks(self) -> Iterator[slice]:
        starts = range(0, self.classes if len(self.rows) else 0, self.step)
        return (slice(start, min(start + self.step, self.classes)) for start in starts)

    def place(self, classes: slice) -> Tensor | None:
        """Of a block in `room`. The block's own rows of `room` overlap the place of no later one."""
        if self.room is None:
            return None
        memory, shape = self.room.view(-1).view(self.x.dtype), (len(self.rows), classes.stop - classes.start)
        start = classes.start * max(len(self.rows), len(memory) // self.classes)
        place = memory[start : start + shape[0] * shape[1]]
        return place.view(shape) if len(place) == shape[0] * shape[1] else None

    @functools.cached_property
    def x(self) -> Tensor:
        return self.take(self.operands.x)

    def take(self, matrix: Tensor) -> Tensor:
        if self.is_whole:
            return matrix
        if self.rows.is_cpu and len(self.rows) and self.rows[-1] - self.rows[0] < len(self.rows):  # they ascend
            return matrix[int(self.rows[0]) : int(self.rows[-1]) + 1]
        return row_kernels.take(matrix, self.rows)

    def spread(self, few: Tensor) -> Tensor:
        return few if self.is_whole else row_kernels.spread(few, self.rows, (len(self.operands.labels), few.shape[1]))
