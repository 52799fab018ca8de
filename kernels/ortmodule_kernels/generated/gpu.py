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
from .group import Builder, Group, Output
from .launcher import Launcher
from .layout import Layout, plan_layout
from .primitives import FLOATS, PRIMITIVES
from .schedule import Pass, needs_rounding, schedule

_TILE = 1024  # elements, unless a row that is reduced needs more
_LONGEST_BLOCK = 8192
_PROGRAMS_THAT_SUM = 512  # each has its own row of partial sums, so that no atomic makes the result vary
_SUMS_TILE = {"ROWS": 128, "BLOCK": 16}  # of the second kernel, which adds those rows up


def bind(group: Group, layout: Layout) -> Callable[[Sequence[torch.Tensor], Sequence[Any]], None]:
    """A function of the operands followed by the sums, and of the numbers."""
    kernels, name = _load(group, len(layout.leading)), f"generated_{group.name}"
    block = min(1 << (layout.columns - 1).bit_length(), _TILE if group.is_pointwise else _LONGEST_BLOCK)
    rows = max(1, _TILE // block)
    tiles = -(-layout.rows // rows) * (-(-layout.columns // block) if group.is_pointwise else 1)
    sum_widths = [layout.columns if output.wide else 1 for output in group.outputs if output.summed]
    programs = min(tiles, _PROGRAMS_THAT_SUM if sum_widths else 2**30)
    launch = Launcher(
        kernels[name],
        programs,
        [tiles, layout.rows, layout.columns, *layout.leading[1:], *(s for own in layout.strides for s in own)],
        {"ROWS": rows, "BLOCK": block, "ONE_BLOCK": block >= layout.columns},
        num_warps=min(max(block // 512, 4), 16),
        enable_fp_fusion=False,  # products are rounded as in eager
        debug=bool(group.indices),  # compiles their checks
        sanitize_overflow=False,
    )
    if not sum_widths:
        return launch
    blocks = -(-max(sum_widths) // _SUMS_TILE["BLOCK"])
    add_up = Launcher(kernels[f"{name}_sums"], blocks, [programs, layout.columns], _SUMS_TILE)
    operands = len(layout.strides)

    def launch_and_add_up(tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> None:
        partials = [tensors[0].new_empty(programs * width, dtype=torch.float32) for width in sum_widths]
        launch([*tensors[:operands], *partials], numbers)
        add_up([*partials, *tensors[operands:]])

    return launch_and_add_up


def probe(device: str) -> None:
    """Raises unless a kernel can be compiled and launched, for the first time and again."""
    b = Builder()
    group = b.finish([Output((b.apply("add", b.tensor(torch.float32), b.number(torch.float32)),), torch.float32)])
    call = bind(group, plan_layout(group, [(4,)], [(1,)]))
    x = torch.zeros(4, dtype=torch.float32, device=device)
    for number in (1.0, 2.0):
        call([x, x], [number])
    if x.tolist() != [3.0] * 4:
        raise RuntimeError(f"a kernel gave {x.tolist()} for 0 + 1 + 2")


@functools.cache
def _load(group: Group, rank: int) -> dict[str, Any]:
    from . import triton_library

    source = render(group, rank)
    filename = f"<generated {cache.key(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # Triton reads it
    scope = {name: getattr(triton_library, name) for name in triton_library.__all__} | {"__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    return scope


def render(group: Group, rank: int) -> str:
    """The kernel for operands with `rank` leading axes; and, if it sums over rows, the one that finishes the sums."""
    renderer = _Renderer(group, rank)
    return "\n".join([*renderer.function(), *renderer.function_for_sums()]) + "\n"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def _rounded(value: str, dtype: torch.dtype) -> str:
    return value if dtype == torch.float32 else f"round_to_{str(dtype).removeprefix('torch.')}({value})"


def _held(dtype: torch.dtype) -> str:
    return "tl.float32" if dtype in FLOATS else "tl.int1" if dtype == torch.bool else "tl.int64"


class _Renderer:
    def __init__(self, group: Group, rank: int) -> None:
        self.group, self.axes = group, range(rank)
        self.operands = [f"in{index}" for index in group.tensors]
        self.operands += [f"out{position}" for position, output in enumerate(group.outputs) if not output.summed]
        self.sums = {position: output for position, output in enumerate(group.outputs) if output.summed}

    def function(self) -> Iterator[str]:
        group = self.group
        sums = [f"sum{position}" for position in self.sums]
        numbers = {f"number{index}": _held(group.steps[index].dtype) for index in group.numbers}
        sizes = [f"size{axis}" for axis in self.axes[1:]]
        strides = [f"{name}_stride{axis}" for name in self.operands for axis in self.axes]
        typed = [f"{name}: {held}" for name, held in numbers.items()]
        parameters = [*self.operands, *sums, *typed, "tiles", "rows", "columns", *sizes, *strides]
        yield f"@triton.jit(do_not_specialize={[*numbers, 'tiles', 'rows', *sizes]})"
        yield f"def generated_{group.name}("
        yield f"    {', '.join(parameters)},"
        yield "    ROWS: tl.constexpr, BLOCK: tl.constexpr, ONE_BLOCK: tl.constexpr,"
        yield "):"
        yield "    program = tl.program_id(0).to(tl.int64)"
        for position, output in self.sums.items():
            yield f"    total{position} = tl.zeros((ROWS, {'BLOCK' if output.wide else 1}), tl.float32)"
        yield "    for tile in range(program, tiles, tl.num_programs(0)):"
        yield from _indented(_indented(self.tile()))
        for position, output in self.sums.items():
            if output.wide:
                yield "    if ONE_BLOCK:"
                yield "        each = tl.arange(0, BLOCK)"
                address = f"sum{position} + program * columns + each"
                yield f"        tl.store({address}, tl.sum(total{position}, 0), each < columns)"
            else:
                yield f"    tl.store(sum{position} + program, tl.sum(total{position}))"

    def function_for_sums(self) -> Iterator[str]:
        if not self.sums:
            return
        pointers = ", ".join(f"{kind}{position}" for kind in ("sum", "out") for position in self.sums)
        yield "@triton.jit(do_not_specialize=['rows'])"
        yield f"def generated_{self.group.name}_sums("
        yield f"    {pointers}, rows, columns, ROWS: tl.constexpr, BLOCK: tl.constexpr,"
        yield "):"
        yield "    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)"
        for position, output in self.sums.items():
            width = "columns" if output.wide else "1"
            total = _rounded(f"column_sums(sum{position}, rows, {width}, column, ROWS, BLOCK)", output.dtype)
            yield f"    tl.store(out{position} + column, {total}, column < {width})"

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
        if any(output.wide for output in self.sums.values()):
            yield "if not ONE_BLOCK:"
            yield "    tl.debug_barrier()  # another thread may add to these sums next"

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
            terms = f"tl.where({exists}, v{part}, 0.0)"
            if not output.wide:
                yield f"total{position} += {terms}"
                continue
            address = f"sum{position} + program * columns + column"
            yield "if ONE_BLOCK:"
            yield f"    total{position} += {terms}"
            yield "else:"
            yield f"    so_far = tl.load({address}, column < tl.where(place == program, 0, columns), 0.0)"
            yield f"    tl.store({address}, so_far + tl.sum({terms}, 0, keep_dims=True), column < columns)"

    def define(self, index: int) -> str:
        step, value = self.group.steps[index], self.expression(index)
        return f"v{index} = {_rounded(value, step.dtype) if needs_rounding(self.group, step) else value}"

    def expression(self, index: int) -> str:
        """Every value has two axes, of which either may be 1."""
        step = self.group.steps[index]
        operands = [f"v{operand}" for operand in step.operands]
        held = _held(step.dtype)
        match step.op:
            case "wide_input":
                return f"tl.load(in{index}_row + column, exists).to({held})"
            case "narrow_input" if index in self.group.seeds:
                return f"tl.full((1, 1), tl.load(in{index}), {held})"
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
