"""What a generated kernel computes, without sizes or strides, so that equal work shares one kernel.

A group's tensors broadcast to one shape, seen as rows of its last axis. A value is *wide* if it changes along a row,
and *narrow* if there is one for each row, such as a mean, a label or a constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from .primitives import FLOATS, PRIMITIVES, REDUCTIONS

DTYPES = (*FLOATS, torch.bool, torch.int64)  # integers are always narrow


class Step(NamedTuple):
    """One value. `op` is a primitive, a reduction, or one of:

    wide_input, narrow_input  the next tensor argument
    number                    the next Python number; numbers are passed after the tensors
    constant                  `literal`, as text because 0.0 == -0.0 and nan != nan
    keep(seed, threshold)     the dropout mask of `rng.py` over the group's whole shape
    is_column(index)          true in the column that the index names
    """

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    literal: str = ""

    @property
    def value(self) -> float:
        return float(self.literal) if self.dtype.is_floating_point else int(self.literal)


class Output(NamedTuple):
    """A result: the steps in `parts`, side by side along the last axis. A narrow result has a last axis of 1.

    With `summed`, it is their sum over all rows instead: one number for each column, or a single one if narrow.
    With `by_channel` too, the tensors are images, and the sum has one number for each index of axis 1, at their rank.
    With `by_sample`, it has those for each index of axis 0.
    """

    parts: tuple[int, ...]
    dtype: torch.dtype
    wide: bool = True
    summed: bool = False
    by_channel: bool = False
    by_sample: bool = False

    def pixel_axes(self, rank: int) -> list[int]:
        return [*range(1 - self.by_sample), *range(2, rank)]


@dataclass(frozen=True)
class Group:
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    name: str = field(default="fused", compare=False)

    def find(self, *ops: str) -> list[int]:
        return [index for index, step in enumerate(self.steps) if step.op in ops]

    @cached_property
    def tensors(self) -> list[int]:
        return self.find("wide_input", "narrow_input")

    @cached_property
    def numbers(self) -> list[int]:
        return self.find("number")

    @cached_property
    def indices(self) -> set[int]:
        """The steps that name a column. One that is out of range is an error."""
        return {self.steps[index].operands[-1] for index in self.find("pick", "is_column")}

    @cached_property
    def seeds(self) -> set[int]:
        """Each is a number, or a tensor of one element."""
        return {self.steps[index].operands[0] for index in self.find("keep")}

    @cached_property
    def is_random(self) -> bool:
        return bool(self.seeds)

    @cached_property
    def sums_pixels(self) -> bool:
        """Then a row is the channels of one pixel, and the group has no work along the last axis. CPU only."""
        return any(output.by_channel for output in self.outputs)

    @cached_property
    def is_pointwise(self) -> bool:
        """Whether no axis is special, so that a launch may choose its own rows."""
        return (
            not self.find("is_column", *REDUCTIONS)
            and all(self.steps[index].dtype != torch.int64 or index in self.seeds for index in self.tensors)
            and all(output.wide and not output.summed and len(output.parts) == 1 for output in self.outputs)
        )

    def with_wide_inputs(self, wide: Sequence[bool]) -> "Group":
        """The same work for tensors whose strides make other inputs change along a row."""
        steps = list(self.steps)
        for index, is_wide in zip(self.tensors, wide):
            steps[index] = steps[index]._replace(op="wide_input" if is_wide else "narrow_input")
        return replace(self, steps=tuple(steps))

    def __str__(self) -> str:
        lines = [
            f"v{index}: {step.dtype} = {step.op}({step.literal or ', '.join(f'v{i}' for i in step.operands)})"
            for index, step in enumerate(self.steps)
        ]
        return "\n".join([*lines, *map(str, self.outputs)])


class Builder:
    """Makes a `Group` step by step. Each method returns the index of a value; repeated work is shared."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._known: dict[Step, int] = {}

    def tensor(self, dtype: torch.dtype, wide: bool = True) -> int:
        if wide and dtype == torch.int64:
            raise ValueError("an integer tensor must have one value for each row")
        return self._append(Step("wide_input" if wide else "narrow_input", dtype))

    def number(self, dtype: torch.dtype) -> int:
        """A Python number. Floats arrive as float32."""
        return self.cast(self._append(Step("number", torch.float32 if dtype in FLOATS else torch.int64)), dtype)

    def constant(self, value: float, dtype: torch.dtype = torch.float32) -> int:
        rounded = torch.tensor(value, dtype=torch.float64).to(dtype).item() if dtype in FLOATS else int(value)
        return self._share(Step("constant", dtype, literal=repr(rounded)))

    def apply(self, op: str, *operands: int, dtype: torch.dtype | None = None) -> int:
        """Floats are computed in float32 and rounded to `dtype`, by default that of the operands."""
        if op in ("keep", "is_column") or (op in PRIMITIVES and PRIMITIVES[op].gives_bool):
            dtype = torch.bool
        elif op not in PRIMITIVES and op not in REDUCTIONS:
            raise ValueError(f"{op!r} is not an operation of generated kernels")
        return self._share(Step(op, dtype or self.dtype(operands[op == "where"]), operands))

    def cast(self, operand: int, dtype: torch.dtype) -> int:
        source = self.dtype(operand)
        if source == dtype:
            return operand
        if source == torch.bool:
            return self.apply("where", operand, self.constant(1, dtype), self.constant(0, dtype))
        if dtype == torch.bool:
            return self.apply("ne", operand, self.constant(0, source))
        if dtype == torch.int64:
            raise ValueError("generated kernels do not convert floats to integers")
        return self.apply("cast", operand, dtype=dtype)

    def dtype(self, index: int) -> torch.dtype:
        return self.steps[index].dtype

    def finish(self, outputs: Sequence[Output], name: str = "fused") -> Group:
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"{name!r} cannot name a function in generated code")
        return Group(tuple(self.steps), tuple(outputs), name)

    def _share(self, step: Step) -> int:
        if step not in self._known:
            self._known[step] = self._append(step)
        return self._known[step]

    def _append(self, step: Step) -> int:
        if step.dtype not in DTYPES:
            raise ValueError(f"generated kernels do not compute in {step.dtype}")
        self.steps.append(step)
        return len(self.steps) - 1
