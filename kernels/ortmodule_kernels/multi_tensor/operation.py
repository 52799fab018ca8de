"""Runs an operation, batch by batch, on the best of C++, Triton and plain torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..choice import Choice
from ..toolchain import CPP_TYPES
from . import cpp, gpu
from .batch import Batch, Columns, batches

_SAMPLE_SIZES = [*range(1, 100, 3), 4096, 40_000]

Implementation = Callable[..., Tensor | None]


class Operation:
    """`reference(row, *scalars)` changes the `written` tensors of a row, and may give a number to sum over the rows.

    Autograd never saves the `state` columns, and `counters` holds single numbers.
    `example` gives the scalars with which the kernels are checked.
    """

    def __init__(
        self,
        reference: Implementation,
        written: list[int],
        example: tuple[Any, ...],
        state: Sequence[int] = (),
        counters: int | None = None,
    ) -> None:
        self._state = state
        self._reference, self._written, self._example, self._counters = reference, written, example, counters
        self._choice = Choice(
            f"multi_tensor_{reference.__name__}",
            _on_copies_in_trials(lambda batch, *scalars: self._row_by_row(batch.columns, scalars)),
            size_class=lambda batch, *_, **__: (batch.device, batch.dtypes),
            sample=self._sample,
            timed=False,  # one launch always beats several for each tensor
            may_draw=False,
        )
        self._add_kernel("cpp", "cpu", cpp.launch)
        self._add_kernel("triton", "cuda", gpu.launch)

    def __call__(self, columns: Columns, *scalars: Any) -> list[Tensor]:
        """The result of each batch. Mismatched rows are refused before anything is written."""
        if not any(columns):
            return []
        full = [index for index in range(len(columns)) if index != self._counters]
        with torch.no_grad():
            results = [self._run(batch, full, _moved(scalars, batch.device)) for batch in batches(columns, full)]
        return [result for result in results if result is not None]

    def _run(self, batch: Batch, full: list[int], scalars: Sequence[Any]) -> Tensor | None:
        columns = batch.columns
        if not batch.has_memory():
            return self._row_by_row(columns, scalars)
        written = [index for index in self._written if index < len(columns)]
        write_backs = batch.flatten(full, written)
        result = self._choice(batch, *scalars)
        for view, copy in write_backs:
            view.copy_(copy)
        for index in set(written).difference(self._state):  # autograd cannot see what a kernel writes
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


def _moved(scalars: Sequence[Any], device: torch.device) -> list[Any]:
    return [scalar.to(device) if isinstance(scalar, Tensor) else scalar for scalar in scalars]
