"""`Tensor.backward` for fake `cuda` tensors. Torch's engine asks the driver for streams, so its nodes are called here."""

import collections
import heapq
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def backward(loss: Tensor) -> None:
    root: Any = loss.grad_fn
    waiting = _count_users(root)
    arrived: dict[Any, dict[int, Tensor]] = collections.defaultdict(dict)
    arrived[root][loss.output_nr] = torch.ones_like(loss)
    ready = [(0, 0, root)]
    while ready:
        *_, node = heapq.heappop(ready)
        for (target, slot), gradient in zip(node.next_functions, _call(node, arrived.pop(node, {}))):
            if target is None:
                continue
            if gradient is not None:
                expected, slots = target._input_metadata[slot], arrived[target]
                if list(gradient.shape) != list(expected.shape):
                    gradient = gradient.sum_to_size(expected.shape)
                gradient = gradient.to(expected.dtype)
                slots[slot] = slots[slot] + gradient if slot in slots else gradient
            waiting[target] -= 1
            if not waiting[target]:
                heapq.heappush(ready, (-target._sequence_nr(), id(target), target))


def _count_users(root: Any) -> collections.Counter[Any]:
    users: collections.Counter[Any] = collections.Counter()
    stack = [root]
    while stack:
        for target, _ in stack.pop().next_functions:
            if target is not None:
                users[target] += 1
                stack += [target] * (users[target] == 1)
    return users


def _call(node: Any, arrived: dict[int, Tensor]) -> list[Tensor | None]:
    if hasattr(node, "variable"):
        _accumulate(node.variable, arrived.get(0))
        return []
    gradients = [arrived.get(slot) for slot in range(len(node._input_metadata))]
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        results = node(*gradients)
        return list(results) if isinstance(results, tuple) else [results]
    results = node.apply(*gradients)
    # A Python function answers for all its arguments, and has edges for its tensors only.
    wanted = (
        x for x, needed in zip(results if isinstance(results, tuple) else [results], node.needs_input_grad) if needed
    )
    return [None if target is None else next(wanted) for target, _ in node.next_functions]


def _accumulate(leaf: Tensor, gradient: Tensor | None) -> None:
    if gradient is None:
        return
    if leaf.grad is not None:
        leaf.grad.add_(gradient)
    elif all(size == 1 or a == b for size, a, b in zip(leaf.shape, leaf.stride(), gradient.stride())):
        leaf.grad = gradient
    else:
        leaf.grad = torch.empty_like(leaf).copy_(gradient)
