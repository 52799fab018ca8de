"""A group as a function of tensors: lays the operands out, checks the generated code once, and launches it."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .. import buffers, likeness, toolchain
from . import cpp, gpu
from .group import Group, Output
from .layout import Layout, Result, broadcast_shape, plan_layout
from .primitives import REDUCTIONS
from .reference import evaluate, sum_pixels

Tensors = Sequence[torch.Tensor]
Launch = Callable[[Tensors, Sequence[Any]], list[torch.Tensor]]

_MOST_LAUNCHES = 256  # remembered for each kernel, one for each set of sizes and strides
_SAMPLE_COLUMNS, _SAMPLE_CHANNELS = 333, 85
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def can_compile(device: str) -> bool:
    if device == "cpu":
        return cpp.has_compiler()
    return device.partition(":")[0] == "cuda" and _triton_works(device)


@functools.cache
def _triton_works(device: str) -> bool:
    """Triton may import and still lack a C compiler, a driver's library or support for the GPU."""
    with ThreadPoolExecutor(1) as thread:  # the caller may be tracing, and torch's modes belong to a thread
        error = thread.submit(gpu.probe, device).exception()
    if error is not None and not isinstance(error, ModuleNotFoundError):
        warnings.warn(
            f"ortmodule generates no kernels for {device}, because Triton failed with {error!r}", stacklevel=2
        )
    return error is None


@functools.cache
def kernel_for(group: Group, device_type: str) -> "Kernel":
    """The one kernel that equal groups share. On the CPU it starts compiling at once, beside the others."""
    if device_type == "cpu":
        cpp.start(group)
    return Kernel(group, {"cpu": cpp.bind, "cuda": gpu.bind}.get(device_type))


class Kernel:
    """Call it with the group's tensors, then its numbers. It returns a list of new tensors, or of `spare` ones.

    Those are the positions of tensors that it may write over.
    """

    def __init__(self, group: Group, bind: Callable[[Group, Layout], Callable[..., None]] | None) -> None:
        self.group = group
        self._bind = bind
        self._tensor_count = len(group.tensors)
        self._launches: dict[tuple[Any, ...], Launch] = {}
        self._variants: dict[tuple[bool, ...], Group] = {}
        self._checked: set[tuple[bool, ...]] = set()

    @property
    def is_generated(self) -> bool:
        """False once plain torch has had to take over."""
        return self._bind is not None

    def __call__(self, *arguments: Any, spare: tuple[int, ...] = ()) -> list[torch.Tensor]:
        tensors, numbers = arguments[: self._tensor_count], arguments[self._tensor_count :]
        return self._launch_for(tensors, numbers, spare)(tensors, numbers)

    def prepare(self, spare: tuple[int, ...] = ()) -> Callable[..., Any]:
        """This kernel for one place in a program. A single result comes without a list."""
        count, is_single = self._tensor_count, len(self.group.outputs) == 1
        last: tuple[Any, ...] = None, None, None

        def run(*arguments: Any) -> Any:
            nonlocal last
            tensors, numbers = arguments[:count], arguments[count:]
            bind, is_like, launch = last
            if not (launch and bind is self._bind and is_like(*tensors)):
                launch = self._launch_for(tensors, numbers, spare)
                last = self._bind, likeness.like(*tensors), launch
            results = launch(tensors, numbers)
            return results[0] if is_single else results

        run.__name__ = self.group.name
        return run

    def _launch_for(self, tensors: Tensors, numbers: Sequence[Any], spare: tuple[int, ...]) -> Launch:
        key = spare, likeness.describe(tensors)
        if (launch := self._launches.get(key)) is None:
            if len(self._launches) >= _MOST_LAUNCHES:
                self._launches.clear()
            launch = self._launches[key] = self._plan_launch(tensors, numbers, spare)
        return launch

    def _plan_launch(self, tensors: Tensors, numbers: Sequence[Any], spare: Sequence[int]) -> Launch:
        expected = [self.group.steps[index].dtype for index in self.group.tensors]
        if [tensor.dtype for tensor in tensors] != expected or len({tensor.device for tensor in tensors}) > 1:
            found = ", ".join(f"{tensor.dtype} on {tensor.device}" for tensor in tensors)
            raise TypeError(f"{self.group.name} takes tensors of {expected} on one device, not {found}")
        if self.group.sums_pixels and not _has_channels_last(tensors):
            return self._summing_afterwards()
        if self.is_generated and all(tensor.numel() and not tensor.is_neg() for tensor in tensors):
            layout = self._layout(tensors)
            if layout.wide not in self._checked:
                self._check(tensors, numbers)
                self._checked.add(layout.wide)
            if self.is_generated:
                return self._launcher(layout, tensors[0].device, self._overwritten(layout, tensors, spare))
        return lambda tensors, numbers: evaluate(self.group, [*tensors, *numbers])

    def _summing_afterwards(self) -> Launch:
        """For images in planes, which would have to be copied. The terms are written, and torch adds them."""
        steps, outputs = self.group.steps, self.group.outputs
        if len(steps) == 1:
            return lambda tensors, numbers: evaluate(self.group, tensors)
        terms = kernel_for(Group(steps, tuple(Output(o.parts, o.dtype) for o in outputs), self.group.name), "cpu")
        return lambda tensors, numbers: [
            sum_pixels(result, output) if output.summed else result
            for result, output in zip(terms(*tensors, *numbers), outputs)
        ]

    def _layout(self, tensors: Tensors) -> Layout:
        return plan_layout(self.group, [tuple(t.shape) for t in tensors], [t.stride() for t in tensors])

    def _overwritten(self, layout: Layout, tensors: Tensors, spare: Sequence[int]) -> dict[int, int]:
        """For some results, the input whose memory they take. A second pass over a row would read it again."""
        free = [] if self.group.find(*REDUCTIONS) or layout.copies else list(spare)
        taken = {}
        for position, (output, result) in enumerate(zip(self.group.outputs, layout.results)):
            fitting = (
                i for i in free if (tensors[i].shape, tensors[i].stride(), tensors[i].dtype) == (*result, output.dtype)
            )
            if not output.summed and len(output.parts) == 1 and (found := next(fitting, None)) is not None:
                taken[position] = found
                free.remove(found)
        return taken

    def _launcher(self, layout: Layout, device: torch.device, overwritten: Mapping[int, int]) -> Launch:
        assert self._bind
        if layout.wide not in self._variants:
            self._variants[layout.wide] = self.group.with_wide_inputs(layout.wide)
        call = self._bind(self._variants[layout.wide], layout)
        outputs = self.group.outputs
        order = sorted(range(len(outputs)), key=lambda position: outputs[position].summed)
        dtypes = [torch.float32 if output.summed and self._bind is cpp.bind else output.dtype for output in outputs]
        allocators = [_allocator(layout.results[position], dtypes[position], device) for position in order]
        sources = list(zip(allocators, map(overwritten.get, order)))

        def launch(tensors: Tensors, numbers: Sequence[Any]) -> list[torch.Tensor]:
            results = [allocate() if own is None else tensors[own] for allocate, own in sources]
            call([*tensors, *results], numbers)
            return results

        def launch_with_copies(tensors: Tensors, numbers: Sequence[Any]) -> list[torch.Tensor]:
            tensors = list(tensors)
            for position, strides in layout.copies.items():
                tensor = tensors[position]
                tensors[position] = _allocator(Result(tensor.shape, strides), tensor.dtype, device)().copy_(tensor)
            results = dict(zip(order, launch(tensors, numbers)))
            return [results[position].to(output.dtype) for position, output in enumerate(outputs)]

        direct = not layout.copies and order == sorted(order) and dtypes == [output.dtype for output in outputs]
        return launch if direct else launch_with_copies

    def _check(self, tensors: Tensors, numbers: Sequence[Any]) -> None:
        """Compares a corner of the real operands with plain torch, and leaves the work to torch if they differ."""
        corner = [self._corner(tensor, max(x.ndim for x in tensors)) for tensor in tensors]
        try:
            results = self._launcher(self._layout(corner), corner[0].device, {})(corner, numbers)
        except (IndexError, MemoryError, torch.OutOfMemoryError):
            raise
        except toolchain.Unavailable:  # the toolchain has told the user
            self._bind = None
        except Exception as error:
            self._give_up(f"it failed with {error!r}")
        else:
            tolerance = max(_TOLERANCES.get(step.dtype, 0.0) for step in self.group.steps)
            rounded, exact = (evaluate(_with_terms(self.group), [*corner, *numbers], exact) for exact in (False, True))
            errors = [_largest(a.double() - b.double()) for a, b in zip(rounded, exact)]
            last_bits = [_largest(terms) * 2**-23 for terms in exact[len(results) :]]  # exact terms round when added
            noises = map(max, errors, errors[len(results) :], last_bits)
            if not all(_agrees(*each, tolerance) for each in zip(results, rounded, exact, noises)):
                self._give_up("its results differ from PyTorch's")

    def _corner(self, tensor: torch.Tensor, rank: int) -> torch.Tensor:
        limits = [3] * tensor.ndim
        if self.group.sums_pixels:  # the sizes are counted from the last axis, as in broadcasting
            limits = [3, _SAMPLE_CHANNELS, *[5] * (rank - 2)][rank - tensor.ndim :]
        elif limits:
            limits[-1] = tensor.shape[-1] if self.group.indices else _SAMPLE_COLUMNS
        return tensor[tuple(map(slice, limits))]

    def _give_up(self, reason: str) -> None:
        self._bind = None
        self._launches.clear()
        warnings.warn(f"ortmodule does not use its kernel {self.group.name}, because {reason}", stacklevel=2)


def _has_channels_last(tensors: Tensors) -> bool:
    whole = broadcast_shape([tensor.shape for tensor in tensors])
    return whole[1] > 1 and any(tensor.shape == whole and tensor.stride(1) == 1 for tensor in tensors)


def _with_terms(group: Group) -> Group:
    """After the results come the terms of each: a sum that cancels is no more exact than they are."""

    def term(index: int) -> int:
        return group.steps[index].operands[0] if group.steps[index].op in ("sum", "mean") else index

    terms = [Output(tuple(map(term, output.parts)), torch.float32) for output in group.outputs]
    return Group(group.steps, (*group.outputs, *terms))


def _largest(tensor: torch.Tensor) -> float:
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item()


def _agrees(found: torch.Tensor, rounded: torch.Tensor, exact: torch.Tensor, noise: float, tolerance: float) -> bool:
    """Whether `found` is as near to torch's `rounded` result as rounding, in any order, can explain."""
    found, rounded, exact = found.double(), rounded.double(), exact.double()
    allowed = tolerance * _largest(rounded) + 8 * noise + 1e-37
    near = [torch.isclose(found, other, rtol=0, atol=allowed, equal_nan=True) for other in (rounded, exact)]
    return bool((near[0] | near[1]).all())


def _allocator(result: Result, dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    shape, strides = result
    if device.type == "cpu":
        return buffers.allocator(shape, dtype, strides)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)  # faster than `empty`
