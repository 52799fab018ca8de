"""RNN, GRU and LSTM. They run between two graphs, so that no length is ever compiled.

A layer that torch has too runs on the same kernels as torch's. Any other steps through time in Python.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import rnn

from ortmodule.interchange.definitions.indexing import reverse_sequence
from ortmodule.interchange.definitions.table import Kind, define
from ortmodule_kernels import recurrent

_ACTIVATIONS = {"Sigmoid": torch.sigmoid, "Tanh": torch.tanh, "Relu": torch.relu}
# By one direction's activations: torch's name for the cell, and where ONNX has each of its gates.
_CELLS = {
    ("Tanh",): ("rnn_tanh", [0]),
    ("Relu",): ("rnn_relu", [0]),
    ("Sigmoid", "Tanh"): ("gru", [1, 0, 2]),
    ("Sigmoid", "Tanh", "Tanh"): ("lstm", [0, 2, 3, 1]),
}

# A cell takes the input's part of the gates, a product with the recurrent weights, the states and the activations.


def _rnn(gates: Tensor, recur: Callable[..., Tensor], states: list[Tensor], functions: Any) -> list[Tensor]:
    return [functions[0](gates + recur(states[0]))]


def _gru(linear_first: int, gates: Tensor, recur: Callable[..., Tensor], states: list[Tensor], functions: Any) -> Any:
    (h,), (gate, squash), size = states, functions, 2 * states[0].shape[-1]
    update, reset = gate(gates[:, :size] + recur(h, slice(size))).chunk(2, -1)
    past = reset * recur(h, slice(size, None)) if linear_first else recur(reset * h, slice(size, None))
    return [torch.lerp(squash(gates[:, size:] + past), h, update)]


def _lstm(gates: Tensor, recur: Callable[..., Tensor], states: list[Tensor], functions: Any) -> list[Tensor]:
    (h, c), (gate, squash, squash_state) = states, functions
    admit, show, keep, new = (gates + recur(h)).chunk(4, -1)
    c = gate(keep) * c + gate(admit) * squash(new)
    return [gate(show) * squash_state(c), c]


def _affine(weight: Tensor, bias: Tensor, x: Tensor, rows: slice = slice(None)) -> Tensor:
    return functional.linear(x, weight[rows], bias[rows])


def _step_by_step(
    cell: Any, ways: list[tuple[str, ...]], reverses: bool, x: Tensor, lengths: Any, initial: Any, parameters: Any
) -> list[Tensor]:
    lengths = torch.full(x.shape[1:2], len(x), device=x.device) if lengths is None else lengths
    running = (torch.arange(len(x), device=x.device)[:, None] < lengths)[..., None]
    results = []
    for way, (weight, recurrence, bias, recurrence_bias) in enumerate(parameters):
        backwards, recur = way or reverses, functools.partial(_affine, recurrence, recurrence_bias)
        states, steps, functions = [state[way] for state in initial], [], [_ACTIVATIONS[name] for name in ways[way]]
        for gates, is_on in zip(_affine(weight, bias, reverse_sequence(x, lengths) if backwards else x), running):
            new = cell(gates, recur, states, functions)
            states = [torch.where(is_on, after, before) for after, before in zip(new, states)]
            steps.append(states[0])
        y = torch.stack(steps) * running
        results.append([reverse_sequence(y, lengths) if backwards else y, *states])
    return [torch.stack(parts) for parts in zip(*results)]


def _as_in_torch(cell: str, order: list[int], x: Tensor, lengths: Any, initial: Any, parameters: Any) -> list[Tensor]:
    reordered = [torch.cat([part.chunk(len(order))[gate] for gate in order]) for way in parameters for part in way]
    options = reordered, True, 1, 0.0, torch.is_grad_enabled(), len(parameters) == 2
    if lengths is None:
        y, *finals = recurrent.run(cell, x, initial if cell == "lstm" else initial[0], *options, False)
    else:
        packed = rnn.pack_padded_sequence(x, lengths.cpu().clamp(max=len(x)), enforce_sorted=False)
        initial = [state[:, packed.sorted_indices] for state in initial]
        y, *finals = recurrent.run(cell, *packed[:2], initial if cell == "lstm" else initial[0], *options)
        y, _ = rnn.pad_packed_sequence(packed._replace(data=y), total_length=len(x))
        finals = [state[:, packed.unsorted_indices] for state in finals]
    results = y.unflatten(2, (len(parameters), -1)).movedim(2, 0), *finals
    return [result.to(x.dtype) for result in results]  # autocast must not change a type


def _unknown_activation(activations: list[str] | None = None, **_: Any) -> str | None:
    return next((f"activation {name}" for name in activations or () if name not in _ACTIVATIONS), None)


def _layer(name: str, defaults: list[str], state_count: int) -> None:
    @define(name, kind=Kind.DYNAMIC, outputs=1 + state_count, unless=_unknown_activation)
    def run(
        x: Tensor,
        weights: Tensor,
        recurrence: Tensor,
        biases: Tensor | None = None,
        lengths: Tensor | None = None,
        h: Tensor | None = None,
        c: Tensor | None = None,
        *,
        hidden_size: int = 0,
        direction: Literal["forward", "reverse", "bidirectional"] = "forward",
        layout: int = 0,
        activations: list[str] | None = None,
        linear_before_reset: int = 0,
    ) -> Any:
        x, names = x.transpose(0, layout), activations or defaults * 2
        zeros = x.new_zeros(len(weights), x.shape[1], recurrence.shape[-1])
        initial = [zeros if state is None else state.transpose(0, layout) for state in (h, c)[:state_count]]
        biases = x.new_zeros(len(weights), 2 * weights.shape[1]) if biases is None else biases
        parameters = list(zip(weights, recurrence, *biases.chunk(2, 1)))
        ways = [tuple(names[way * len(defaults) :][: len(defaults)]) for way in range(len(weights))]
        is_torchs = len(set(ways)) == 1 and ways[0] in _CELLS and (name != "GRU" or linear_before_reset)
        if is_torchs and direction != "reverse" and x.numel() and (lengths is None or lengths.min() > 0):
            y, *finals = _as_in_torch(*_CELLS[ways[0]], x, lengths, initial, parameters)
        else:
            cell = {"RNN": _rnn, "GRU": functools.partial(_gru, linear_before_reset), "LSTM": _lstm}[name]
            y, *finals = _step_by_step(cell, ways, direction == "reverse", x, lengths, initial, parameters)
        return y.permute(2, 1, 0, 3) if layout else y.transpose(0, 1), *(last.transpose(0, layout) for last in finals)


_layer("RNN", ["Tanh"], 1)
_layer("GRU", ["Sigmoid", "Tanh"], 1)
_layer("LSTM", ["Sigmoid", "Tanh", "Tanh"], 2)
