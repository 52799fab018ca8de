"""Sorts rows of tensors into batches, and runs each on the best of C++, Triton and plain torch."""

import collections
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..choice import Choice
from ..toolchain import CPP_TYPES
from . import cpp, gpu
from .batch import Batch, Columns

_kind_of = operator.attrgetter("dtype", "device")
_shape_of = operator.attrgetter("shape")
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}  # a subclass may have no memory of its own
_SAMPLE_SIZES = [*range(1, 100, 3), 4096, 40_000]

Implementation = Callable[..., Tensor | None]


class Operation:
    """`reference(row, *scalars)` changes the `written` tensors of a row, and may give a number to sum over the rows.

    The column `counters` holds single numbers. `example` gives the scalars with which the kernels are checked.
    """

    def __init__(
        self, reference: Implementation, written: list[int], example: tuple[Any, ...], counters: int | None = None
    ) -> None:
        self._reference, self._written, self._example, self._counters = reference, written, example, counters
        self._choice = Choice(
            f"multi_tensor_{reference.__name__}",
            _on_copies_in_trials(lambda batch, *scalars: self._row_by_row(batch.columns, scalars)),
            size_class=lambda batch, *_, **__: (batch.device, batch.dtypes),
            sample=self._sample,
        )
        self._add_kernel("cpp", "cpu", cpp.launch)
        self._add_kernel("triton", "cuda", gpu.launch)

    def __call__(self, columns: Columns, *scalars: Any) -> list[Tensor]:
        """The result of each batch. Mismatched rows are refused before anything is written."""
        if not columns:
            return []
        shaped = [index for index in range(len(columns)) if index != self._counters]
        if not _all_equal(list(map(_shape_of, columns[index])) for index in shaped):
            raise ValueError("the lists of tensors differ in their lengths or their shapes")
        with torch.no_grad():
            results = [self._run(group, shaped, scalars) for group in _by_kind(columns)]
        return [result for result in results if result is not None]

    def _run(self, columns: Columns, shaped: list[int], scalars: Sequence[Any]) -> Tensor | None:
        scalars = _moved(scalars, columns[0][0].device)
        if not all(_PLAIN_TYPES.issuperset(map(type, column)) for column in columns):
            return self._row_by_row(columns, scalars)
        written = [index for index in self._written if index < len(columns)]
        flat, write_backs = _flattened(columns, shaped, written)
        result = self._choice(Batch(flat), *scalars)
        for view, copy in write_backs:
            view.copy_(copy)
        for index in written:  # autograd cannot see what a kernel writes
            torch.autograd.graph.increment_version(columns[index])
        return result

    def _row_by_row(self, columns: Columns, scalars: Sequence[Any]) -> Tensor | None:
        results: list[Any] = [self._reference(row, *scalars) for row in zip(*columns)]
        return None if results[0] is None else torch.stack(results).sum()

    def _add_kernel(self, name: str, device_type: str, launch: Implementation) -> None:
        def refusal(batch: Batch, *_: Any, **__: Any) -> str | None:
            if batch.device.type != device_type or not CPP_TYPES.keys() >= set(batch.dtypes):
                return f"not float32 or 16-bit tensors on {device_type}"
            return "a tensor is written twice" if any(map(batch.repeats_a_tensor, self._written[:1])) else None

        run = _on_copies_in_trials(lambda batch, *scalars: launch(self._reference.__name__, batch, scalars))
        self._choice.candidate(name, refusal)(run)

    def _sample(self, batch: Batch, *_: Any) -> tuple[list[Any], dict[str, Any]]:
        """The real tensors are too large to copy, and may be full of infinities."""
        random = torch.Generator().manual_seed(0)
        columns = []
        for index, dtype in enumerate(batch.dtypes):
            sizes = [()] * len(_SAMPLE_SIZES) if index == self._counters else [(size,) for size in _SAMPLE_SIZES]
            values = (torch.rand(size, generator=random, device="cpu") + 1 for size in sizes)
            columns.append([value.to(batch.device, dtype) for value in values])
        return [Batch(columns), *_moved(self._example, batch.device)], {"trial": True}


def _on_copies_in_trials(implementation: Implementation) -> Callable[..., Any]:
    """`Choice` runs every candidate on the same arguments, and compares what they return."""

    def run(batch: Batch, *scalars: Any, trial: bool = False) -> Any:
        if not trial:
            return implementation(batch, *scalars)
        copies = Batch([[tensor.clone() for tensor in column] for column in batch.columns])
        return implementation(copies, *scalars), copies.columns

    return run


def _by_kind(columns: Columns) -> list[Columns]:
    kinds = [list(map(_kind_of, column)) for column in columns]
    groups: list[Columns]
    if all(kind and kind.count(kind[0]) == len(kind) for kind in kinds):
        groups = [columns]
    else:
        rows = collections.defaultdict(list)
        for kind, row in zip(zip(*kinds), zip(*columns), strict=True):
            rows[kind].append(row)
        groups = [list(zip(*group)) for group in rows.values()]
    for group in groups:
        if not _all_equal(devices := [column[0].device for column in group]):
            raise ValueError(f"tensors that belong together are on {' and '.join(sorted(set(map(str, devices))))}")
    return groups


def _flattened(columns: Columns, shaped: list[int], written: list[int]) -> tuple[Columns, list[tuple[Tensor, Tensor]]]:
    """Contiguous tensors, and the pairs to copy back afterwards. A row that is dense in any one order is not copied."""
    odd_rows: set[int] = set()
    for index in shaped:
        if not all(contiguous := list(map(Tensor.is_contiguous, columns[index]))):
            odd_rows.update(row for row, fits in enumerate(contiguous) if not fits)
    flat, write_backs = [list(column) for column in columns], []
    for row in odd_rows:
        strides = columns[written[0] if written else 0][row].stride()
        order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
        for index in shaped:
            view = columns[index][row].permute(order)
            flat[index][row] = copy = view.contiguous()
            if copy is not view and index in written:
                write_backs.append((view, copy))
    return flat, write_backs


def _moved(scalars: Sequence[Any], device: torch.device) -> list[Any]:
    return [scalar.to(device) if isinstance(scalar, Tensor) else scalar for scalar in scalars]


def _all_equal(items: Iterable[Any]) -> bool:
    first, *others = items
    return all(other == first for other in others)
