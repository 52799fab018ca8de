"""Control flow, sequences and optional values. A subgraph arrives as a function that gives a list."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ortmodule.interchange.definitions.table import Ints, Kind, define, define_each
from ortmodule.private.opaque import driver

Subgraph = Callable[..., list[Any]]


@define("If", kind=Kind.TENSORS_ONLY)
@driver
def branch(condition: bool, *, then_branch: Subgraph, else_branch: Subgraph, outputs: int) -> Any:
    return tuple(then_branch() if condition else else_branch())


@define("Loop", kind=Kind.DYNAMIC)
@driver
def loop(trips: int | None, condition: Any = None, *state: Any, body: Any, outputs: int, device: torch.device) -> Any:
    going, carried, rows = torch.tensor(True, device=device) if condition is None else condition, len(state), []
    for trip in itertools.count() if trips is None else range(trips):
        if (condition is not None or trips is None) and not going:  # a plain count ignores what the body says
            break
        going, *results = body(torch.tensor(trip, device=device), going, *state)
        state = tuple(results[:carried])
        rows.append(results[carried:])
    return *state, *_stacked(rows, body.empty_outputs(device)[1 + carried :] if not rows else [])


@define("Scan", kind=Kind.DYNAMIC)
@driver
def scan(
    *inputs: Tensor,
    body: Any,
    outputs: int,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> Any:
    carried, zeros, rows = len(inputs) - num_scan_inputs, itertools.repeat(0), []
    state = inputs[:carried]
    sources = zip(inputs[carried:], scan_input_axes or zeros, scan_input_directions or zeros)
    for slices in zip(
        *[(x.flip(axis) if backwards else x).unbind(axis) for x, axis, backwards in sources], strict=True
    ):
        results = body(*state, *slices)
        state = tuple(results[:carried])
        rows.append(results[carried:])
    columns = _stacked(rows, body.empty_outputs(inputs[0].device)[carried:] if not rows else [])
    targets = zip(columns, scan_output_axes or zeros, scan_output_directions or zeros)
    return *state, *[(y.flip(0) if backwards else y).movedim(0, axis) for y, axis, backwards in targets]


def _stacked(rows: list[list[Tensor]], empty: list[Tensor]) -> list[Tensor]:
    return [torch.stack(column) for column in zip(*rows)] if rows else empty


@define("SequenceConstruct", kind=Kind.TENSORS_ONLY)
def construct(*tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@define("SplitToSequence", kind=Kind.TENSORS_ONLY)
def split_to_sequence(x: Tensor, sizes: Ints | None = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    if sizes is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(sizes[0] if len(sizes) == 1 else sizes, axis))


@define("SequenceAt", kind=Kind.TENSORS_ONLY)
def element(sequence: list[Tensor], position: int) -> Tensor:
    return sequence[position]


@define("ConcatFromSequence", kind=Kind.TENSORS_ONLY)
def join(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@define("SequenceInsert", kind=Kind.DYNAMIC)
def insert(sequence: list[Tensor], x: Tensor, position: int | None = None) -> list[Tensor]:
    return [*sequence, x] if position is None else [*sequence[:position], x, *sequence[position:]]


@define("SequenceErase", kind=Kind.DYNAMIC)
def erase(sequence: list[Tensor], position: int | None = None) -> list[Tensor]:
    rest = list(sequence)
    del rest[-1 if position is None else position]
    return rest


define_each(
    {
        "SequenceEmpty": lambda *, dtype=1: [],
        "SequenceLength": lambda sequence, *, device: torch.tensor(len(sequence), device=device),
        "Optional": lambda x=None, *, type=None: x,
        "OptionalGetElement": lambda x: x,
        "OptionalHasElement": lambda x=None, *, device: torch.tensor(x is not None, device=device),
    },
    Kind.DYNAMIC,
)
