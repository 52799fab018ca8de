"""How the gradients of a graph's inputs lie in memory in eager, and when they are complete. That follows from each
operator's backward, and from the gradients of the results, so Dynamo's graph is run on fake tensors to find out.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ortmodule.capture.symbols import memory_order
from ortmodule.graph.compiled import Boundary, Output, Reader, root_of
from ortmodule.private import internals
from ortmodule.private.dynamo.traced import Traced
from ortmodule.private.fakes import FakeTensorMode


class _Layout(NamedTuple):
    order: tuple[int, ...]
    repeated: tuple[bool, ...]  # for each axis, whether its stride is 0

    @classmethod
    def of(cls, strides: Sequence[int]) -> "_Layout":
        order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
        return cls(tuple(order), tuple(not stride for stride in strides))

    def like(self, y: Tensor) -> Tensor:
        shape = [1 if repeated else size for size, repeated in zip(y.shape, self.repeated)]
        return torch.empty_permuted(shape, self.order, dtype=y.dtype, device=y.device).expand(y.shape)


class GradientLayouts:
    def __init__(self, traced: Traced, boundary: Boundary) -> None:
        self._traced, self._boundary = traced, boundary
        self._known: dict[Any, dict[int, list[int]]] = {}
        self.makers: list[Callable[[], Any]] | None = None

    def observe(self, arguments: Sequence[Any]) -> None:
        """Of the first call."""
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        self._autocasts = {device: torch.get_autocast_dtype(device) for device in devices}
        self.makers = list(map(_maker_of, arguments))

    def orders(self, strides: Mapping[int, Sequence[int]]) -> dict[int, list[int]]:
        """From the strides of the gradients that have arrived, by output, to an order of axes by input."""
        if self._boundary.has_shards:  # their gradients lie as the local tensors do
            return {}
        arrived = frozenset((index, _Layout.of(found)) for index, found in strides.items())
        if arrived not in self._known:
            with ThreadPoolExecutor(1) as pool:  # a new thread has none of this one's modes and hooks
                search = pool.submit(self._find, dict(arrived))
            self._known[arrived] = {} if search.exception() else search.result()  # a backward may need real data
        return self._known[arrived]

    def first_readers(self, weights: Sequence[int]) -> list[Reader]:
        """Of the inputs at these indices, in the order of forward."""
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self._find_readers, weights).result()

    def _run_forward(self) -> tuple[list[Any], list[Any], Sequence[Any]]:
        """The arguments, what they have become, and the results."""
        arguments = [make() for make in self.makers or ()]
        written = {update.position for update in self._boundary.updates}
        given = [x.clone() if position in written else x for position, x in enumerate(arguments)]
        with contextlib.ExitStack() as stack:
            for device, dtype in self._autocasts.items():
                stack.enter_context(torch.autocast(device, dtype))
            return arguments, given, self._traced.module.forward(*given)

    def _find_readers(self, weights: Sequence[int]) -> list[Reader]:
        boundary = self._boundary
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
            arguments, given, results = self._run_forward()
        ends = [(r.index, y) for r, y in zip(map(root_of, boundary.results), results) if type(r) is Output]
        reached_by = collections.defaultdict(set)
        for output, y in [*ends, *((update.index, given[update.position]) for update in boundary.updates)]:
            for node in internals.nodes_behind([getattr(y, "grad_fn", None)]):
                reached_by[node].add(output)
        inputs = {id(arguments[boundary.positions[index]]): index for index in weights}
        readers, covered = [], collections.defaultdict[int, set[int]](set)
        for node in sorted(reached_by, key=internals.node_number):
            read = (inputs.get(id(getattr(following, "variable", node))) for following, _ in node.next_functions)
            if new := [i for i in dict.fromkeys(read) if i is not None and not reached_by[node] <= covered[i]]:
                readers.append(Reader(new, sorted(reached_by[node])))
                for index in new:
                    covered[index] |= reached_by[node]
        return readers

    def _find(self, arrived: Mapping[int, _Layout]) -> dict[int, list[int]]:
        boundary = self._boundary
        with FakeTensorMode(allow_non_fake_inputs=True), torch.autograd.set_multithreading_enabled(False):
            arguments, _, results = self._run_forward()
            ends = [(y, result) for y, result in zip(results, boundary.results) if _requires_grad(y)]
            given = {y: arrived[r.index].like(y) for y, r in ends if type(r) is Output and r.index in arrived}
            given = given or {y: y.new_empty(y.shape) for y, _ in ends}  # the results are views of what arrived
            inputs = {index: x for index, at in enumerate(boundary.positions) if _requires_grad(x := arguments[at])}
            found = torch.autograd.grad([*given], [*inputs.values()], [*given.values()], allow_unused=True)
        return {index: memory_order(dx) for index, dx in zip(inputs, found) if dx is not None and not dx.is_sparse}


def _requires_grad(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _maker_of(x: Any) -> Callable[[], Any]:
    """Makes the like of an argument, and does not hold it."""
    if not isinstance(x, Tensor):
        return lambda: x
    if x.is_cpu and x.dtype == torch.float64 and not (x.dim() or x.requires_grad):  # a Python float, which is read
        return functools.partial(torch.tensor, x.item(), dtype=x.dtype)
    options = {"dtype": x.dtype, "device": x.device, "requires_grad": x.requires_grad}
    return functools.partial(torch.empty_strided, x.shape, x.stride(), **options)  # type: ignore[arg-type]
