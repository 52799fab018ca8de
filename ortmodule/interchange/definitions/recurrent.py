"""RNN, GRU and LSTM. They step through time in Python, between two graphs, so that no length is ever compiled."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ortmodule.interchange.definitions.indexing import reverse_sequence
from ortmodule.interchange.definitions.table import Kind, define

_ACTIVATIONS = {"Sigmoid": torch.sigmoid, "Tanh": torch.tanh, "Relu": torch.relu}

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
        cell: Any = {"RNN": _rnn, "GRU": functools.partial(_gru, linear_before_reset), "LSTM": _lstm}[name]
        functions = [_ACTIVATIONS[function] for function in activations or defaults * 2]
        x = x.transpose(0, layout)
        zeros = x.new_zeros(len(weights), x.shape[1], recurrence.shape[-1])
        initial = [zeros if state is None else state.transpose(0, layout) for state in (h, c)[:state_count]]
        lengths = torch.full(x.shape[1:2], len(x), device=x.device) if lengths is None else lengths
        running = (torch.arange(len(x), device=x.device)[:, None] < lengths)[..., None]
        results = []
        for way, (weight, recurrent) in enumerate(zip(weights, recurrence)):
            bias, recurrent_bias = (x.new_zeros(2 * len(weight)) if biases is None else biases[way]).chunk(2)
            backwards, recur = way or direction == "reverse", functools.partial(_affine, recurrent, recurrent_bias)
            states, steps = [state[way] for state in initial], []
            for gates, is_on in zip(_affine(weight, bias, reverse_sequence(x, lengths) if backwards else x), running):
                new = cell(gates, recur, states, functions[way * len(defaults) :][: len(defaults)])
                states = [torch.where(is_on, after, before) for after, before in zip(new, states)]
                steps.append(states[0])
            y = torch.stack(steps) * running
            results.append([reverse_sequence(y, lengths) if backwards else y, *states])
        y, *finals = (torch.stack(parts) for parts in zip(*results))
        return y.permute(2, 1, 0, 3) if layout else y.transpose(0, 1), *(last.transpose(0, layout) for last in finals)


_layer("RNN", ["Tanh"], 1)
_layer("GRU", ["Sigmoid", "Tanh"], 1)
_layer("LSTM", ["Sigmoid", "Tanh", "Tanh"], 2)
