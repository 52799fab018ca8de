"""One recurrent layer in its one or two directions, as one node of autograd.

Only the product with the state is in the time loop, which is steps.cpp. The input's product and each weight's gradient
are one product for all steps. Whatever the factors are rounded to, sums and states are float32.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import buffers, toolchain
from ..matmul import matmul

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_VECTOR = 16  # floats in the widest


class Kind(NamedTuple):
    cell: str
    running: Tensor  # for each step, how many sequences have it
    precision: torch.dtype  # of the factors


class _Saved(NamedTuple):
    gates: Tensor
    before: Tensor
    extra: Tensor | None


def source(cell: str, precision: torch.dtype) -> str:
    definitions = f"#define OPERAND {toolchain.CPP_TYPES[precision]}\n#define CELL {cell}\n"
    return definitions + Path(__file__).with_name("steps.cpp").read_text()


class Layer(torch.autograd.Function):
    """Takes the rows of all steps, the first states and torch's parameters. Gives every `h`, and the last states."""

    @staticmethod
    def forward(ctx: Any, kind: Kind, x: Tensor, h: Tensor, c: Tensor | None, *parameters: Tensor) -> Any:
        directions, _, width = h.shape
        own, multiply = _by_direction(parameters, directions), _product(kind)
        gates, before = _floats(directions, len(x), GATES[kind.cell] * width), _floats(directions, len(x), width)
        saved = _Saved(gates, before, _floats(*before.shape) if GATES[kind.cell] > 1 else None)
        biases = gates.new_zeros(directions, gates.shape[2])
        for direction, (weight, _, *both) in enumerate(own):
            matmul(x, weight, both[0].float() if both else None, transpose_b=True, out=gates[direction], **multiply)
            if both:
                biases[direction] = both[1]
        results = _floats(len(x), directions * width), _copied(h), _copied(c)
        _run_steps(kind, own, biases, saved, results)
        ctx.kind = kind
        gates.requires_grad_()  # by which a check for stale values tells an activation from a workspace
        ctx.save_for_backward(*saved, x, h, c, *parameters)
        return results

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dh: Tensor, dc: Tensor | None) -> Any:  # type: ignore[override]
        gates, before, extra, x, h, c, *parameters = ctx.saved_tensors
        kind, wanted = ctx.kind, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(kind, [x, h, c, *parameters], wanted, (dy, dh, dc))
        own, multiply = _by_direction(parameters, len(h)), _product(kind)
        d_input = _floats(*gates.shape)
        d_state = _floats(*gates.shape) if kind.cell == "gru" else d_input
        carried = _copied(dh), _copied(dc)
        _run_steps(kind, own, None, _Saved(gates, before, extra), (dy.contiguous(), *carried), (d_input, d_state))
        dx, found = None, []
        for direction, needs in enumerate(_by_direction(wanted[3:], len(h))):
            parts = d_input[direction], d_state[direction]
            if wanted[0]:
                dx = matmul(parts[0], own[direction][0], dx, out=dx, **multiply)
            for part, factor, is_needed in zip(parts, (x, before[direction]), needs):
                found.append(matmul(part, factor, transpose_a=True, **multiply) if is_needed else None)
            if needs[2:]:
                found.append(total := parts[0].sum(0))
                found.append(total.clone() if d_state is d_input else parts[1].sum(0))
        return None, dx, *carried, *found


def _differentiable_gradients(kind: Kind, inputs: list[Any], wanted: Sequence[bool], dys: Sequence[Any]) -> list[Any]:
    """By torch's own layer. Each input gets a view of its own, since two of them may be one tensor."""
    x, h, c, *parameters = inputs = [None if x is None else x.view_as(x).float() for x in inputs]
    options = len(parameters) == 4 * len(h), 1, 0.0, True, len(h) == 2
    results = getattr(torch, kind.cell)(x, kind.running, h if c is None else [h, c], parameters, *options)
    chosen = [x for x, is_wanted in zip(inputs, wanted) if is_wanted]
    found = iter(torch.autograd.grad(results, chosen, dys[: len(results)], create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _by_direction(items: Sequence[Any], directions: int) -> list[Sequence[Any]]:
    each = len(items) // directions
    return [items[first : first + each] for first in range(0, len(items), each)]


def _product(kind: Kind) -> dict[str, Any]:
    return {"dtype": kind.precision, "out_dtype": torch.float32}


def _floats(*shape: int) -> Tensor:
    return buffers.empty(shape, torch.float32)


def _copied(state: Tensor | None) -> Any:
    return None if state is None else _floats(*state.shape).copy_(state)


def _run_steps(
    kind: Kind,
    parameters: list[Sequence[Tensor]],
    biases: Tensor | None,
    saved: _Saved,
    results: Sequence[Any],
    gradients: Sequence[Tensor | None] = (None, None),
) -> None:
    (directions, sequences, width), gates = results[1].shape, GATES[kind.cell]
    pitch = (-(-width // _VECTOR) + 1) * _VECTOR  # rows a power of two apart would compete for one set of the cache
    weights = [own[1].contiguous() for own in (parameters[0], parameters[-1])]
    workspace = _floats(directions, gates, width, pitch), _floats(3, directions, sequences, gates, pitch)
    tensors = biases, *(x if x is None else x.contiguous() for x in saved), *results, *gradients, *workspace
    fields = [directions, len(kind.running), sequences, len(results[0]), width, pitch, kind.running.data_ptr()]
    fields += [field for x in weights for field in (x.data_ptr(), width, 1, x.element_size())]
    fields += [0 if x is None else x.data_ptr() for x in tensors]
    _kernel(kind.cell, kind.precision)((ctypes.c_int64 * len(fields))(*fields), biases is None, torch.get_num_threads())


@functools.cache
def _kernel(cell: str, precision: torch.dtype) -> Callable[..., None]:
    return toolchain.function(source(cell, precision), "run_steps", ctypes.c_void_p, ctypes.c_bool, ctypes.c_int)
