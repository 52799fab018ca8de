"""How the gradients of a graph's inputs lie in memory in eager. That follows from each operator's backward, and from
how the gradients of the results lie, so Dynamo's graph is run forward and backward on fake tensors to find out.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ortmodule.capture.symbols import memory_order
from ortmodule.graph.compiled import Boundary, Output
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

    def _find(self, arrived: Mapping[int, _Layout]) -> dict[int, list[int]]:
        boundary, module = self._boundary, self._traced.module
        with FakeTensorMode(allow_non_fake_inputs=True), torch.autograd.set_multithreading_enabled(False):
            arguments = [make() for make in self.makers or ()]
            written = {update.position for update in boundary.updates}
            with contextlib.ExitStack() as stack:
                for device, dtype in self._autocasts.items():
                    stack.enter_context(torch.autocast(device, dtype))
                results = module.forward(*(x.clone() if i in written else x for i, x in enumerate(arguments)))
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
