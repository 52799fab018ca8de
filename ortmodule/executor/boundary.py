"""What happens around a graph on each call: its arguments are picked, its writes applied and its views rebuilt."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ortmodule.capture import internals


@dataclass(frozen=True)
class Argument:
    position: int


@dataclass(frozen=True)
class Output:
    index: int


@dataclass(frozen=True, eq=False)
class ViewOf:
    parent: Any
    op: Any
    arguments: list[Any]
    index: int
    detaches: bool


@dataclass(frozen=True)
class Update:
    """The argument at `position` ends the call holding the output at `index`."""

    position: int
    index: int
    recorded: bool  # whether autograd sees the write
    counted: bool  # whether the version counter does
    after_saving: bool  # whether eager has saved all that it saves by then


@dataclass
class Boundary:
    positions: list[int]  # of the graph's inputs among the arguments
    updates: list[Update]
    results: list[Any]  # each an Argument, an Output, a ViewOf or a constant
    views: dict[int, ViewOf]  # the outputs for which a view of another stands in
    grad_mode: bool | None  # what the graph leaves it at, if it changes it

    def run(self, step: Callable[..., Any], arguments: Sequence[Any], keeps_inputs: bool) -> Any:
        grad_mode = torch.is_grad_enabled()
        try:
            return self._run(step, arguments, keeps_inputs)
        except BaseException:  # Ctrl-C can come between a switch of the mode and its `with` block
            internals.set_grad_mode(grad_mode)
            raise

    def _run(self, step: Callable[..., Any], arguments: Sequence[Any], keeps_inputs: bool) -> Any:
        given = list(arguments)
        if keeps_inputs:  # backward needs what a changed argument held before
            for update in self.updates:
                given[update.position] = given[update.position].clone()
        views = {index: functools.partial(_build, view, arguments) for index, view in self.views.items()}
        outputs, save = step([given[position] for position in self.positions], views)
        for index in views:  # those that no stage has taken
            outputs[index] = _build(self.views[index], arguments, outputs)
        updates = self.updates
        if save:  # a checkpoint's second run ends when the last tensor is saved, and the writes after that stay undone
            _write([update for update in updates if not update.after_saving], arguments, outputs)
            save()
            updates = [update for update in updates if update.after_saving]
        if updates:
            _write(updates, arguments, outputs)
        results = [outputs[r.index] if type(r) is Output else _build(r, arguments, outputs) for r in self.results]
        if self.grad_mode is not None:
            torch.set_grad_enabled(self.grad_mode)
        return results

    def writes_to_shared_memory(self, arguments: Sequence[Any]) -> bool:
        """The graph takes its inputs for separate tensors. A write to one that overlaps another would be missed."""
        tensors = {position: x for position, x in enumerate(arguments) if isinstance(x, Tensor) and x.numel()}
        storages = {position: x.untyped_storage().data_ptr() for position, x in tensors.items()}
        if len(set(storages.values())) == len(storages):
            return False
        return any(
            position != update.position and storage and _overlap(tensors[position], tensors[update.position])
            for update in self.updates
            for position, storage in storages.items()
            if storage == storages.get(update.position)
        )


def root_of(result: Any) -> Any:
    return root_of(result.parent) if isinstance(result, ViewOf) else result


def _write(updates: Sequence[Update], arguments: Sequence[Any], outputs: Sequence[Any]) -> None:
    for update in updates:
        with torch.set_grad_enabled(update.recorded):
            target = arguments[update.position]
            (target if update.counted else target.data).copy_(outputs[update.index])


def _build(result: Any, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
    match result:
        case Argument(position):
            return arguments[position]
        case Output(index):
            return outputs[index]
        case list():
            return [_build(item, arguments, outputs) for item in result]
        case ViewOf(parent, op, options, index, detaches):
            given = _build([parent, *options], arguments, outputs)
            with torch.set_grad_enabled(not detaches):
                return internals.leaves(op(**dict(zip(internals.argument_names(op), given))))[index]
    return result


def _overlap(a: Tensor, b: Tensor) -> bool:
    def span(x: Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
        return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()

    (a_start, a_end), (b_start, b_end) = span(a), span(b)
    return a_start < b_end and b_start < a_end
