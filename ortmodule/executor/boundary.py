"""What happens around a graph on each call: its arguments are picked, its writes applied and its views rebuilt."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ortmodule.executor.shards import unwrap_arguments, wrap_results
from ortmodule.graph.compiled import Argument, Boundary, Distributed, Output, Update, ViewOf
from ortmodule.operators.many import copy_all, write_all
from ortmodule.private import internals
from ortmodule.private.dtensor import local_of


def run_inside(boundary: Boundary, step: Callable[..., Any], keeps_inputs: bool, arguments: Sequence[Any]) -> Any:
    grad_mode = torch.is_grad_enabled()
    try:
        if not boundary.has_shards:
            return _run(boundary, step, keeps_inputs, arguments)
        results = _run(boundary, step, keeps_inputs, unwrap_arguments(boundary, arguments))
        return wrap_results(boundary, arguments, results)
    except BaseException:  # Ctrl-C can come between a switch of the mode and its `with` block
        internals.set_grad_mode(grad_mode)
        raise


def _run(boundary: Boundary, step: Callable[..., Any], keeps_inputs: bool, arguments: Sequence[Any]) -> Any:
    given, updates = list(arguments), boundary.updates
    if keeps_inputs and updates:  # backward needs what a changed argument held before
        _replace_by_copies(given, [update.position for update in updates])
    views = {index: functools.partial(_build, view, arguments) for index, view in boundary.views.items()}
    outputs, save = step([given[position] for position in boundary.positions], views)
    for index in views:  # those that no stage has taken
        outputs[index] = _build(boundary.views[index], arguments, outputs)
    if save:  # a checkpoint's second run ends when the last tensor is saved, and the writes after that stay undone
        _write([update for update in updates if not update.after_saving], arguments, outputs)
        save()
        updates = [update for update in updates if update.after_saving]
    if updates:
        _write(updates, arguments, outputs)
    results = [outputs[r.index] if type(r) is Output else _build(r, arguments, outputs) for r in boundary.results]
    if boundary.grad_mode is not None:
        torch.set_grad_enabled(boundary.grad_mode)
    return results


def writes_to_shared_memory(boundary: Boundary, arguments: Sequence[Any]) -> bool:
    """The graph takes its inputs for separate tensors. A write to one that overlaps another would be missed."""
    tensors = {position: local_of(x) for position, x in enumerate(arguments) if isinstance(x, Tensor) and x.numel()}
    storages = {position: x.untyped_storage().data_ptr() for position, x in tensors.items()}
    if len(set(storages.values())) == len(storages):
        return False
    return any(
        position != update.position and storage and _overlap(tensors[position], tensors[update.position])
        for update in boundary.updates
        for position, storage in storages.items()
        if storage == storages.get(update.position)
    )


def _write(updates: Sequence[Update], arguments: Sequence[Any], outputs: Sequence[Any]) -> None:
    targets, sources = [], []
    for update in updates:
        target = arguments[update.position] if update.counted else arguments[update.position].data
        if not update.recorded and _is_plain(target):
            targets.append(target)
            sources.append(outputs[update.index])
            continue
        with torch.set_grad_enabled(update.recorded):
            target.copy_(outputs[update.index])
    if targets:
        write_all(targets, sources)


def _replace_by_copies(arguments: list[Any], positions: Sequence[int]) -> None:
    plain = [position for position in positions if _is_plain(arguments[position])]
    copies = dict(zip(plain, copy_all(*map(arguments.__getitem__, plain)))) if plain else {}
    for position in positions:
        arguments[position] = copies[position] if position in copies else arguments[position].clone()


def _is_plain(x: Tensor) -> bool:
    """Such tensors are copied together, in one call and on a GPU in a launch for dozens."""
    return not x.requires_grad and x.layout == torch.strided


def _build(result: Any, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
    match result:
        case Argument(position):
            return arguments[position]
        case Output(index):
            return outputs[index]
        case list():
            return [_build(item, arguments, outputs) for item in result]
        case Distributed(parent, _, _, shape, stride):
            return _build([parent, shape, stride], arguments, outputs)
        case ViewOf(parent, operator, overload, options, index, detaches):
            op, given = internals.find_operator(operator, overload), _build([parent, *options], arguments, outputs)
            with torch.set_grad_enabled(not detaches):
                return internals.leaves(op(**dict(zip(internals.argument_names(op), given))))[index]
    return result


def _overlap(a: Tensor, b: Tensor) -> bool:
    def span(x: Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
        return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()

    (a_start, a_end), (b_start, b_end) = span(a), span(b)
    return a_start < b_end and b_start < a_end
