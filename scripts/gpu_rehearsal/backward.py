"""Backward for fake `cuda` tensors. Torch's engine asks the driver for streams, so its nodes are called from here."""

import collections
import heapq
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge


@torch.no_grad()
def backward(loss: Tensor) -> None:
    for node, arrived in _run([get_gradient_edge(loss)], [torch.ones_like(loss)]):
        leaf, gradient = node.variable, arrived[0]
        if leaf.grad is not None:
            leaf.grad.add_(gradient)
        elif all(size == 1 or a == b for size, a, b in zip(leaf.shape, leaf.stride(), gradient.stride())):
            leaf.grad = gradient
        else:
            leaf.grad = torch.empty_like(leaf).copy_(gradient)


def run_engine(original: Any, outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of the engine behind `torch.autograd.grad`, which ATen nodes and torch.compile call."""
    if not any(gradient is not None and gradient.is_cuda for gradient in gradients):
        return original(outputs, gradients, *args, **kwargs)
    starts, ends = ([get_gradient_edge(x) if isinstance(x, Tensor) else x for x in xs] for xs in (outputs, args[2]))
    with torch.no_grad():
        found = dict(_run(starts, gradients, {end.node for end in ends}))
    return tuple(found.get(end.node, {}).get(end.output_nr) for end in ends)


def _run(edges: Sequence[GradientEdge], gradients: Sequence[Tensor], ends: Container[Any] = ()) -> Iterator[Any]:
    """The node of each leaf, and each of `ends`, with its gradients. As in the engine, the latest node goes first."""
    waiting = _count_users([edge.node for edge in edges])
    arrived: dict[Any, dict[int, Tensor]] = collections.defaultdict(dict)
    ready: list[tuple[int, int, Any]] = []

    def send(target: Any, slot: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            expected, slots = target._input_metadata[slot], arrived[target]
            gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
            slots[slot] = slots[slot] + gradient if slot in slots else gradient
        waiting[target] -= 1
        if not waiting[target]:
            heapq.heappush(ready, (-target._sequence_nr(), id(target), target))

    for edge, gradient in zip(edges, gradients):
        send(edge.node, edge.output_nr, gradient)
    while ready:
        *_, node = heapq.heappop(ready)
        given = arrived.pop(node, {})
        if hasattr(node, "variable") or node in ends:
            yield from [(node, given)] if given else []
            continue
        for (target, slot), gradient in zip(node.next_functions, _call(node, given)):
            if target is not None:
                send(target, slot, gradient)


def _count_users(roots: list[Any]) -> collections.Counter[Any]:
    users = collections.Counter(roots)
    stack = list(users)
    while stack:
        for target, _ in stack.pop().next_functions:
            if target is not None:
                users[target] += 1
                stack += [target] * (users[target] == 1)
    return users


def _call(node: Any, arrived: dict[int, Tensor]) -> list[Tensor | None]:
    gradients = [arrived.get(slot) for slot in range(len(node._input_metadata))]
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        results = node(*gradients)
        return list(results) if isinstance(results, tuple) else [results]
    if node.name() == "CompiledFunctionBackward":  # torch.compile's, which wants zeros for the results that are unused
        for slot, like in enumerate(node._input_metadata):
            if gradients[slot] is None and like.shape:
                gradients[slot] = torch.zeros(like.shape, dtype=like.dtype, device="cuda")
    results = node.apply(*gradients)
    # A Python function answers for all its arguments, and has edges for its tensors only.
    wanted = (
        x for x, needed in zip(results if isinstance(results, tuple) else [results], node.needs_input_grad) if needed
    )
    return [None if target is None else next(wanted) for target, _ in node.next_functions]
