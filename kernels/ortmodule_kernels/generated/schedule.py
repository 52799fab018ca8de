"""Orders a group's steps into passes over a row. A value that depends on a reduction waits for a later pass."""

from dataclasses import dataclass, field

from .group import Group, Step
from .primitives import FLOATS, PRIMITIVES, REDUCTIONS

_KEEP_COST = 14


@dataclass
class Pass:
    """The `narrow` steps run once. Then one loop over the row runs the rest, if there is any."""

    narrow: list[int] = field(default_factory=list)
    reloads: list[int] = field(default_factory=list)  # wide values that an earlier pass left in a row buffer
    wide: list[int] = field(default_factory=list)
    spills: list[int] = field(default_factory=list)  # wide values to leave for a later pass
    reductions: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)  # positions in `Group.outputs`; narrow ones follow the last pass


def schedule(group: Group, spill_above: float = float("inf")) -> list[Pass]:
    """A wide value needed in a second pass is computed again, unless that costs more than `spill_above`."""
    steps = group.steps
    wide, earliest, cost = [False] * len(steps), [0] * len(steps), [0] * len(steps)
    for index, step in enumerate(steps):
        earliest[index] = max((earliest[operand] for operand in step.operands), default=0) + (step.op in REDUCTIONS)
        wide[index] = step.op in ("wide_input", "keep", "is_column") or (
            step.op in PRIMITIVES and any(wide[operand] for operand in step.operands)
        )
        cost[index] = (cost_of(step) + sum(cost[operand] for operand in step.operands)) * wide[index]

    passes = [Pass() for _ in range(max(earliest) + 1)]
    for index, step in enumerate(steps):
        if step.op in REDUCTIONS:
            passes[earliest[index] - 1].reductions.append(index)
        elif not wide[index]:
            passes[earliest[index]].narrow.append(index)
    for position, output in enumerate(group.outputs):
        if output.wide:
            passes[max(earliest[part] for part in output.parts)].outputs.append(position)

    first_computed: dict[int, Pass] = {}
    for current in passes:
        needed = {steps[index].operands[0] for index in current.reductions}
        needed.update(part for position in current.outputs for part in group.outputs[position].parts)
        for index in reversed(range(len(steps))):
            if index not in needed or not wide[index]:
                continue
            source = first_computed.setdefault(index, current)
            if source is not current and cost[index] > spill_above:
                current.reloads.append(index)
                source.spills += [index] * (index not in source.spills)
            else:
                current.wide.insert(0, index)
                needed.update(steps[index].operands)
    return passes


def cost_of(step: Step) -> int:
    return PRIMITIVES[step.op].cost if step.op in PRIMITIVES else _KEEP_COST if step.op == "keep" else 1


def needs_rounding(group: Group, step: Step) -> bool:
    """Values are held in float32, so a narrower result is rounded as eager's would be."""
    if step.dtype not in FLOATS[1:] or not step.operands:
        return False
    selects = step.op in ("max", "pick") or (step.op in PRIMITIVES and PRIMITIVES[step.op].selects)
    sources = {group.steps[operand].dtype for operand in step.operands}
    return not (selects and sources.intersection(FLOATS) == {step.dtype})
