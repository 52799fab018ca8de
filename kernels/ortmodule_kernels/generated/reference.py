"""Runs a group in plain torch: the definition that generated code is checked against, and the path without one."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import rng
from .group import Group, Output, Step
from .layout import broadcast_shape
from .primitives import PRIMITIVES, REDUCTIONS


def evaluate(group: Group, arguments: Sequence[Any], exact: bool = False) -> list[torch.Tensor]:
    """The group's results. With `exact`, floats are float64 throughout and are never rounded."""
    tensors = arguments[: len(group.tensors)]
    shape, device = broadcast_shape([tensor.shape for tensor in tensors]), tensors[0].device
    working = torch.float64 if exact else torch.float32
    given = dict(zip(group.tensors + group.numbers, arguments))
    last_use = {operand: index for index, step in enumerate(group.steps) for operand in step.operands}
    last_use |= {part: len(group.steps) for output in group.outputs for part in output.parts}

    def stored(dtype: torch.dtype) -> torch.dtype:
        return working if exact and dtype.is_floating_point else dtype

    values: dict[int, torch.Tensor] = {}
    for index, step in enumerate(group.steps):
        if step.op in ("number", "constant"):
            # These stay on the host, where torch takes them as scalars and reading one does not wait for a GPU.
            number = given[index] if step.op == "number" else step.value
            value = torch.tensor(number, dtype=stored(step.dtype), device="cpu")
        elif index in given:
            value = given[index]
        else:
            operands = [values[operand] for operand in step.operands]
            value = _apply(step, [x.to(working) if x.is_floating_point() else x for x in operands], shape, device)
        values[index] = value.to(stored(step.dtype))
        for operand in step.operands:
            if last_use[operand] == index:
                values.pop(operand, None)

    def assemble(output: Output) -> torch.Tensor:
        own = shape if output.wide or not shape else (*shape[:-1], 1)
        parts = [values[part].to(device).expand(own) for part in output.parts]
        if output.by_channel:
            return sum_pixels(parts[0], output)
        if output.summed:
            total = parts[0].unsqueeze(0).sum(tuple(range(len(own))), dtype=working)
            return total.reshape(own[-1:] if output.wide else ()).to(stored(output.dtype))
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0].clone()  # a result never aliases anything

    return [assemble(output) for output in group.outputs]


def sum_pixels(terms: torch.Tensor, output: Output) -> torch.Tensor:
    axes = output.pixel_axes(terms.ndim)
    return terms.sum(axes, keepdim=True) if axes else terms.clone()


def _apply(step: Step, operands: list[torch.Tensor], shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    if step.op == "keep":
        seed, threshold = operands
        return rng.keep_mask(seed, shape, int(threshold) / 2**24, device)
    if step.op == "is_column":
        index = operands[0].to(device).expand(*shape[:-1], 1)
        return torch.zeros(shape, dtype=torch.bool, device=device).scatter_(-1, index, True)
    operands = [x.to(device) for x in operands]
    if step.op in REDUCTIONS:
        return REDUCTIONS[step.op](operands[0].expand(shape), *operands[1:])
    return PRIMITIVES[step.op].torch(*operands)
