"""Renders a group as Triton and launches it.

A program takes tiles of ROWS rows, and walks each pass over them in blocks of BLOCK columns. When one block holds the
row, the loops have one turn each, and Triton's compiler keeps the row in registers between them.
"""

import functools
import linecache
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from .. import cache
from .group import Group
from .layout import Layout
from .primitives import FLOATS, PRIMITIVES
from .schedule import Pass, needs_rounding, schedule

_TILE = 1024  # elements, unless a row that is reduced needs more
_LONGEST_BLOCK = 8192
_PROGRAMS_THAT_SUM = 512  # each has its own row of partial sums, so that no atomic makes the result vary


def bind(group: Group, layout: Layout) -> Callable[[Sequence[torch.Tensor], Sequence[Any]], None]:
    """A function of the operands followed by the float32 sums, and of the numbers."""
    kernel = _load(group, len(layout.leading))
    block = min(1 << (layout.columns - 1).bit_length(), _TILE if group.is_pointwise else _LONGEST_BLOCK)
    rows = max(1, _TILE // block)
    tiles = -(-layout.rows // rows) * (-(-layout.columns // block) if group.is_pointwise else 1)
    sum_widths = [layout.columns if output.wide else 1 for output in group.outputs if output.summed]
    programs = min(tiles, _PROGRAMS_THAT_SUM if sum_widths else 2**30)
    sizes = [tiles, layout.rows, layout.columns, *layout.leading[1:], *(s for own in layout.strides for s in own)]
    options = {
        "ROWS": rows,
        "BLOCK": block,
        "ONE_BLOCK": block >= layout.columns,
        "num_warps": min(max(block // 512, 4), 16),
        "enable_fp_fusion": False,  # products are rounded as in eager
        "debug": bool(group.indices),  # compiles their checks
        "sanitize_overflow": False,
    }
    operands = len(layout.strides)

    def call(tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> None:
        device = tensors[0].device
        partials = [torch.zeros(programs, width, dtype=torch.float32, device=device) for width in sum_widths]
        with torch.cuda.device(device if device.type == "cuda" else -1):
            kernel[(programs,)](*tensors[:operands], *partials, *numbers, *sizes, **options)
        for partial, total in zip(partials, tensors[operands:]):
            torch.sum(partial, 0, out=total.view(-1))

    return call


@functools.cache
def _load(group: Group, rank: int) -> Any:
    from . import triton_library

    source = render(group, rank)
    filename = f"<generated {cache.key(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # Triton reads it
    scope = {name: getattr(triton_library, name) for name in triton_library.__all__} | {"__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    return scope["generated_" + group.name]


def render(group: Group, rank: int) -> str:
    """The kernel for operands with `rank` leading axes."""
    return "\n".join(_Renderer(group, rank).function()) + "\n"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


class _Renderer:
    def __init__(self, group: Group, rank: int) -> None:
        self.group, self.axes = group, range(rank)
        self.operands = [f"in{index}" for index in group.tensors]
        self.operands += [f"out{position}" for position, output in enumerate(group.outputs) if not output.summed]

    def function(self) -> Iterator[str]:
        group = self.group
        sums = [f"sum{position}" for position, output in enumerate(group.outputs) if output.summed]
        numbers = [f"number{index}" for index in group.numbers]
        sizes = [f"size{axis}" for axis in self.axes[1:]]
        strides = [f"{name}_stride{axis}" for name in self.operands for axis in self.axes]
        parameters = [*self.operands, *sums, *numbers, "tiles", "rows", "columns", *sizes, *strides]
        yield f"@triton.jit(do_not_specialize={[*numbers, 'tiles', 'rows', *sizes]})"
        yield f"def generated_{group.name}("
        yield f"    {', '.join(parameters)},"
        yield "    ROWS: tl.constexpr, BLOCK: tl.constexpr, ONE_BLOCK: tl.constexpr,"
        yield "):"
        yield "    program = tl.program_id(0).to(tl.int64)"
        yield "    for tile in range(program, tiles, tl.num_programs(0)):"
        yield from _indented(_indented(self.tile()))

    def tile(self) -> Iterator[str]:
        yield "place = tl.cast(tile, tl.int64)"
        if self.group.is_pointwise:
            yield "blocks = (columns + BLOCK - 1) // BLOCK"
            yield "start = place % blocks * BLOCK"
            yield "place = place // blocks"
        yield "row = place * ROWS + tl.arange(0, ROWS)[:, None]"
        yield "row_exists = row < rows"
        yield "at0 = row"
        for axis in reversed(self.axes[1:]):
            yield f"at{axis} = at0 % size{axis}"
            yield f"at0 = at0 // size{axis}"
        for name in self.operands:
            yield f"{name}_row = {name} + {' + '.join(f'at{axis} * {name}_stride{axis}' for axis in self.axes)}"
        for one in schedule(self.group):
            yield from map(self.define, one.narrow)
            for index in sorted(self.group.indices.intersection(one.narrow)):
                yield f'tl.device_assert((v{index} >= 0) & (v{index} < columns) | (row >= rows), "index out of bounds")'
            if self.group.is_pointwise:
                yield from self.block(one)
            elif one.reductions or one.outputs:
                yield from self.loop(one)
        for position, output in enumerate(self.group.outputs):
            if not output.wide:
                yield from self.write(position)
        if any(output.summed for output in self.group.outputs):
            yield "tl.debug_barrier()  # another thread may add to these sums next"

    def loop(self, one: Pass) -> Iterator[str]:
        for index in one.reductions:
            step = self.group.steps[index]
            identity = 'float("-inf")' if step.op == "max" else "0"
            yield f"r{index} = tl.full((ROWS, BLOCK), {identity}, tl.float32)"
        yield "for start in range(0, BLOCK if ONE_BLOCK else columns, BLOCK):"
        yield from _indented(self.block(one))
        yield from map(self.define, one.reductions)

    def block(self, one: Pass) -> Iterator[str]:
        yield "column = start + tl.arange(0, BLOCK)[None, :]"
        yield "exists = row_exists & (column < columns)"
        yield from map(self.define, one.wide)
        for index in one.reductions:
            op, _, (x, *label), _ = self.group.steps[index]
            combined = f"tl.maximum(r{index}, v{x}, tl.PropagateNan.ALL)" if op == "max" else f"r{index} + v{x}"
            counts = f"exists & (column == v{label[0]})" if label else "exists"
            yield f"r{index} = tl.where({counts}, {combined}, r{index})"
        for position in one.outputs:
            yield from self.write(position)

    def write(self, position: int) -> Iterator[str]:
        output = self.group.outputs[position]
        exists = "exists" if output.wide else "row_exists"
        for place, part in enumerate(output.parts):
            if not output.summed:
                offset = f"{f' + {place} * columns' * (place > 0)} + column" * output.wide
                yield f"tl.store(out{position}_row{offset}, v{part}, {exists})"
                continue
            total = f"tl.sum(tl.where({exists}, v{part}, 0.0), 0, keep_dims=True)"
            if output.wide:
                address = f"sum{position} + program * columns + column"
                yield f"tl.store({address}, tl.load({address}, column < columns) + {total}, column < columns)"
            else:
                yield f"tl.store(sum{position} + program, tl.load(sum{position} + program) + tl.sum({total}))"

    def define(self, index: int) -> str:
        step = self.group.steps[index]
        value = self.expression(index)
        if needs_rounding(self.group, step):
            value = f"round_to_{str(step.dtype).removeprefix('torch.')}({value})"
        return f"v{index} = {value}"

    def expression(self, index: int) -> str:
        """Every value has two axes, of which either may be 1."""
        step = self.group.steps[index]
        operands = [f"v{operand}" for operand in step.operands]
        held = "tl.float32" if step.dtype in FLOATS else "tl.int1" if step.dtype == torch.bool else "tl.int64"
        match step.op:
            case "wide_input":
                return f"tl.load(in{index}_row + column, exists).to({held})"
            case "narrow_input":
                return f"tl.load(in{index}_row, row_exists).to({held})"
            case "number":
                return f"tl.full((1, 1), number{index}, {held})"
            case "constant":
                if step.dtype in FLOATS and (step.value == 0 or not math.isfinite(step.value)):
                    bits = torch.tensor(step.value, dtype=torch.float32).view(torch.int32).item()
                    return f"tl.full((1, 1), {bits}, tl.int32).to(tl.float32, bitcast=True)  # {step.literal}"
                return f"tl.full((1, 1), {step.literal}, {held})"
            case "keep":
                return f"keep_mask({operands[0]}, row * columns + column, {operands[1]})"
            case "is_column":
                return f"column == {operands[0]}"
            case "sum" | "pick":
                return f"tl.sum(r{index}, 1, keep_dims=True)"
            case "mean":
                return f"tl.div_rn(tl.sum(r{index}, 1, keep_dims=True), tl.full((1, 1), columns, tl.float32))"
            case "max":
                return f"largest(r{index})"
        return PRIMITIVES[step.op].triton.format(*operands)
