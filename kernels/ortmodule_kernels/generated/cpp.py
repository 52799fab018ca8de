"""Renders a group as C++ and launches it on CPU tensors."""

import contextlib
import ctypes
import functools
import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import toolchain
from .group import Group
from .layout import Layout
from .primitives import PRIMITIVES
from .schedule import Pass, cost_of, needs_rounding, schedule

DRIVER = Path(__file__).with_name("driver.cpp").read_text()
_SPILL_ABOVE = 4  # a store and a load from the first-level cache are worth about this many operations
_LONG = 30  # operations in a loop, from which on interleaving four vectors repays the compiler's time
_WORK_PER_THREAD = 150_000  # elements times operations: several microseconds, which is what waking a thread costs
_TYPES = {torch.float32: "float", torch.bfloat16: "bf16", torch.float16: "f16", torch.bool: "bool", torch.int64: "i64"}
_FAILURES = {  # by the driver's status
    1: (IndexError, "An index is out of bounds for size {}"),
    2: (MemoryError, "there is no memory for rows of {} elements"),
    3: (RuntimeError, "a tensor has no storage to read; it may have been freed or sharded"),
}


class Source(NamedTuple):
    text: str
    spills: int
    cost: int  # operations for each element


def has_compiler() -> bool:
    """Whether one works. If not, the user is told once."""
    with contextlib.suppress(toolchain.Unavailable):
        toolchain.load(DRIVER)
        return True
    return False


def start(group: Group) -> None:
    """Compile in the background."""
    toolchain.start([DRIVER, render(group).text])


def bind(group: Group, layout: Layout) -> Callable[[Sequence[torch.Tensor], Sequence[Any]], None]:
    """A function of the operands followed by the float32 sums, and of the numbers."""
    run, kernel, source = _load(group)
    inputs = [(group.steps[index].dtype.itemsize, wide) for index, wide in zip(group.tensors, layout.wide)]
    operands = inputs + [(output.dtype.itemsize, output.wide) for output in group.outputs if not output.summed]
    sum_widths = [layout.columns if output.wide else 1 for output in group.outputs if output.summed]
    work = layout.rows * layout.columns * (4 * len(operands) + source.cost)
    words = [kernel, len(layout.leading), layout.columns, len(operands), len(sum_widths), source.spills]
    words += [max(1, work // _WORK_PER_THREAD), group.is_pointwise, layout.samples, *layout.leading]
    for along_axis in zip(*layout.strides):
        words += [stride * itemsize for stride, (itemsize, _) in zip(along_axis, operands)]
    words += [itemsize * wide for itemsize, wide in operands] + sum_widths
    words += [layout.samples if output.by_sample else 1 for output in group.outputs if output.summed]
    launch = struct.pack(f"{len(words)}q", *words)
    number_codes = "".join("q" if group.steps[index].dtype == torch.int64 else "d" for index in group.numbers)
    pack = struct.Struct(f"{len(operands) + len(sum_widths)}Q{number_codes}").pack
    address, threads = torch.Tensor.data_ptr, torch.get_num_threads

    def call(tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> None:
        if status := run(launch, pack(*map(address, tensors), *numbers), threads()):
            error, message = _FAILURES[status]
            raise error(message.format(layout.columns))

    return call


@functools.cache
def _load(group: Group) -> tuple[Callable[[bytes, bytes, int], int], int | None, Source]:
    source = render(group)
    driver, library = toolchain.load_all([DRIVER, source.text])
    return driver.run, ctypes.cast(library.kernel, ctypes.c_void_p).value, source


@functools.cache
def render(group: Group) -> Source:
    renderer = _Renderer(group)
    lines = [
        toolchain.FREESTANDING,
        '#include "generated.h"',
        "",
        'extern "C" __attribute__((flatten)) bool kernel(const Tile& tile) {',
        "  const i64 columns = tile.columns;",
        "  for (i64 row = 0; row < tile.rows; row++) {",
        *(f"    {line}" for line in renderer.row()),
        "  }",
        "  return true;",
        "}",
    ]
    return Source("\n".join(lines) + "\n", len(renderer.spilled), sum(map(cost_of, group.steps)))


class _Renderer:
    def __init__(self, group: Group) -> None:
        self.group, self.indices = group, group.indices
        self.passes = schedule(group, _SPILL_ABOVE)
        self.spilled = [index for one in self.passes for index in one.spills]

    def row(self) -> Iterator[str]:
        group = self.group
        pointers = [(f"in{index}", f"const {_TYPES[group.steps[index].dtype]}") for index in group.tensors]
        pointers += [(f"out{i}", _TYPES[output.dtype]) for i, output in enumerate(group.outputs) if not output.summed]
        for operand, (name, element) in enumerate(pointers):
            yield f"auto* {name} = tile.row<{element}>({operand}, row);"
        sums = [f"out{position}" for position, output in enumerate(group.outputs) if output.summed]
        for slot, name in enumerate(sums + [f"spill{index}" for index in self.spilled]):
            yield f"float* {name} = tile.buffer({slot});"
        if group.is_random:
            yield "const i64 first_index = tile.first_index + row * tile.pitch;"
        for one in self.passes:
            yield from map(self.define, one.narrow)
            if one.reductions or one.outputs:
                yield from self.loop(one)
        for position, output in enumerate(group.outputs):
            if not output.wide:
                yield from self.write(position, "0", "1")

    def loop(self, one: Pass) -> Iterator[str]:
        steps = self.group.steps
        for index in one.reductions:
            if steps[index].op == "pick":
                yield f"Pick r{index}{{v{steps[index].operands[1]}}};"
            else:
                yield f"{'Max' if steps[index].op == 'max' else 'Sum'} r{index};"
        body = list(self.body(one))
        if sum(cost_of(steps[index]) + 3 * needs_rounding(self.group, steps[index]) for index in one.wide) < _LONG:
            yield "sweep(columns, EACH_VECTOR {"
        else:
            own = re.compile(rf"\b({'|'.join(['column', *(f'v{index}' for index in one.reloads + one.wide)])})\b")
            yield "sweep(columns, EACH_FOUR {"
            yield from ("  " + own.sub(rf"\1_{way}", line) for line in body for way in "abcd")
            yield "}, EACH_VECTOR {"
        yield from (f"  {line}" for line in body)
        yield "});"
        yield from map(self.define, one.reductions)

    def body(self, one: Pass) -> Iterator[str]:
        steps = self.group.steps
        for index in one.reloads:
            cast = "(vint)" * (steps[index].dtype == torch.bool)
            yield f"const auto v{index} = {cast}load(spill{index} + column);"
        yield from map(self.define, one.wide)
        yield from (f"store(spill{index} + column, (vfloat)v{index});" for index in one.spills)
        yield from (f"r{index}.add(v{steps[index].operands[0]}, column, count);" for index in one.reductions)
        for position in one.outputs:
            yield from self.write(position, "column", "count")

    def write(self, position: int, column: str, count: str) -> Iterator[str]:
        output = self.group.outputs[position]
        for place, part in enumerate(output.parts):
            address = f"out{position}{f' + {place} * columns' * (place > 0)} + {column}"
            yield f"accumulate({address}, v{part});" if output.summed else f"put({address}, v{part}, {count});"

    def define(self, index: int) -> str:
        step = self.group.steps[index]
        value = self.expression(index)
        if needs_rounding(self.group, step):
            value = f"nearest_{_TYPES[step.dtype]}({value})"
        check = f" if ((u64)v{index} >= (u64)columns) return false;" * (index in self.indices)
        return f"const auto v{index} = {value};{check}"

    def expression(self, index: int) -> str:
        step = self.group.steps[index]
        operands = [f"v{operand}" for operand in step.operands]
        match step.op:
            case "wide_input":
                return f"load(in{index} + column, count)"
            case "narrow_input":
                return f"load_narrow(in{index})"
            case "number":
                number = f"tile.numbers[{self.group.numbers.index(index)}]"
                return f"{number}.integer" if step.dtype == torch.int64 else f"splat({number}.real)"
            case "constant":
                return _literal(step.value, step.dtype)
            case "keep":
                return f"keep_mask(random_key({operands[0]}), first_index + column, {operands[1]})"
            case "is_column":
                return f"is_column({operands[0]}, column)"
            case "mean":
                return f"r{index}.result() / (float)columns"
            case "sum" | "max" | "pick":
                return f"r{index}.result()"
        return PRIMITIVES[step.op].cpp.format(*operands)


def _literal(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"as_mask({'true' if value else 'false'})"
    if dtype == torch.int64:
        return f"(i64){value % 2**64}ull"
    if math.isfinite(value):
        return f"splat({value!r}f)"
    return f"splat({'NOT_A_NUMBER' if math.isnan(value) else 'INF' if value > 0 else '-INF'})"
