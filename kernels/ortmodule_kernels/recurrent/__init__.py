"""LSTM, GRU and RNN on the CPU: `run("lstm", *arguments)` is `torch.lstm(*arguments)`, with the same dropout masks.

On a GPU, and for an LSTM with a projection, it is torch's own function.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import toolchain
from ..choice import Choice, bucket, random_like
from .layer import GATES, Kind, Layer, source

__all__ = ["GATES", "run", "source"]

_SAMPLE_STEPS, _SAMPLE_SEQUENCES, _SAMPLE_WIDTH = 12, 16, 250


class Problem(NamedTuple):
    cell: str
    x: Tensor
    running: Tensor | None  # the `batch_sizes` of a PackedSequence
    states: list[Tensor]
    parameters: list[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool = False

    @property
    def precision(self) -> torch.dtype:
        is_cast = torch.is_autocast_enabled("cpu") and self.x.dtype != torch.float64
        return torch.get_autocast_dtype("cpu") if is_cast else self.x.dtype

    @property
    def sample_sizes(self) -> tuple[int, ...]:
        """The steps, sequences, inputs and units of a problem of this kind that is cheap to time."""
        steps = self.x.shape[self.batch_first] if self.running is None else len(self.running)
        sizes = steps, self.states[0].shape[-2], self.x.shape[-1], self.states[0].shape[-1]
        return tuple(map(min, sizes, (_SAMPLE_STEPS, _SAMPLE_SEQUENCES, _SAMPLE_WIDTH, _SAMPLE_WIDTH)))

    def parameter_shapes(self, inputs: int, width: int) -> list[tuple[int, ...]]:
        rows, directions = GATES[self.cell] * width, 1 + self.bidirectional
        widths = [inputs] * directions + [directions * width] * (directions * (self.layers - 1))
        return [shape for each in widths for shape in [(rows, each), (rows, width), *[(rows,)] * (2 * self.has_biases)]]


def run(cell: str, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    is_packed = isinstance(arguments[2], Sequence)  # the parameters come one place later
    running, arguments = (arguments[0], arguments[1:]) if is_packed else (None, arguments)
    states, parameters, *options = arguments
    problem = Problem(cell, x, running, [*states] if cell == "lstm" else [states], [*parameters], *options)
    return (in_torch if _refusal(problem) else layers)(problem)


def in_torch(problem: Problem) -> tuple[Tensor, ...]:
    cell, x, running, states, *options, batch_first = problem
    arguments = states if cell == "lstm" else states[0], *options
    return getattr(torch, cell)(x, *((*arguments, batch_first) if running is None else (running, *arguments)))


def in_cpp(problem: Problem) -> tuple[Tensor, ...]:
    x, running, directions = (
        problem.x.transpose(0, int(problem.batch_first)),
        problem.running,
        1 + problem.bidirectional,
    )
    shape, each, lasts = x.shape[:-1], len(problem.parameters) // problem.layers, []
    running = torch.full(shape[:1], shape[1], device="cpu") if running is None else running.clone()
    x, kind = x.flatten(0, -2), Kind(problem.cell, running, problem.precision)
    with torch.autocast("cpu", enabled=False):
        for layer in range(problem.layers):
            if layer and problem.dropout:
                x = torch.dropout(x, problem.dropout, problem.training)
            h, c, *_ = *(state[layer * directions :][:directions] for state in problem.states), None
            x, *last = Layer.apply(kind, x, h, c, *problem.parameters[layer * each :][:each])
            lasts.append(last[: len(problem.states)])
    results = x.unflatten(0, shape).transpose(0, int(problem.batch_first)), *map(torch.cat, zip(*lasts))
    return tuple(y.to(problem.states[0].dtype) for y in results)


def _refusal(problem: Problem) -> str | None:
    """What does not fit is left to torch, which says why."""
    x, running, states, precision = problem.x, problem.running, problem.states, problem.precision
    tensors = x, *states, *problem.parameters
    if precision not in toolchain.CPP_TYPES or not all(
        t.is_cpu and t.dtype in (precision, torch.float32) for t in tensors
    ):
        return "not float32 or one 16-bit type on the CPU"
    if len({t.dtype for t in tensors}) > 1 and not torch.is_autocast_enabled("cpu"):
        return "the types differ"
    if problem.cell == "rnn_relu" and precision != torch.float32:
        return "in 16 bits, a trial cannot tell rounding across zero from an error"
    if torch.overrides.has_torch_function(tensors) or (running is not None and torch.is_autocast_enabled("cpu")):
        return "torch alone knows the types of the results"
    if x.dim() != (3 if running is None else 2) or not (x.numel() and states[0].numel()):
        return "there are no sequences"
    if running is not None and not _is_packing_of(running, x):
        return "the batch sizes do not fit the rows"
    sequences, width = x.shape[1 - problem.batch_first] if running is None else int(running[0]), states[0].shape[-1]
    shapes = [(problem.layers * (1 + problem.bidirectional), sequences, width)] * (1 + (problem.cell == "lstm"))
    fits = [t.shape for t in tensors[1:]] == shapes + problem.parameter_shapes(x.shape[-1], width)
    return None if fits else "the sizes are not those of a layer without a projection"


def _is_packing_of(running: Tensor, x: Tensor) -> bool:
    sizes = running.tolist() if running.is_cpu and running.dim() == 1 and running.dtype == torch.int64 else []
    return sum(sizes) == len(x) and sizes == sorted(sizes, reverse=True) and sizes[-1] > 0


def _size_class(problem: Problem) -> Hashable:
    kind = problem.cell, problem.precision, problem.running is None, problem.bidirectional
    return *kind, *map(bucket, problem.sample_sizes)


def _sample(problem: Problem) -> Any:
    (steps, sequences, inputs, width), seeds = problem.sample_sizes, itertools.count()

    def random(*shape: int, scale: float = 1) -> Tensor:
        return (scale * random_like(torch.empty(shape, dtype=torch.float32, device="cpu"), next(seeds))).to(
            problem.precision
        )

    small, x = problem._replace(layers=1, dropout=0.0, batch_first=False), random(steps, sequences, inputs)
    if problem.running is not None:
        running = sequences - torch.arange(steps, device="cpu") * sequences // (2 * steps)
        small, x = small._replace(running=running), x.flatten(0, 1)[: int(running.sum())]
    states = [random(1 + problem.bidirectional, sequences, width) for _ in problem.states]
    parameters = [random(*shape, scale=1 / math.sqrt(width)) for shape in small.parameter_shapes(inputs, width)]
    return (small._replace(x=x, states=states, parameters=parameters),), {"is_trial": True}


def _on_trial_with_gradients(function: Callable[[Problem], tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    def either(problem: Problem, is_trial: bool = False) -> tuple[Tensor, ...]:
        if not is_trial:
            return function(problem)
        unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)  # a checkpoint would count them
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False), unhooked:
            given, count = (problem.x, *problem.states, *problem.parameters), len(problem.states)
            x, *others = leaves = [tensor.clone().requires_grad_() for tensor in given]
            results = function(problem._replace(x=x, states=others[:count], parameters=others[count:]))
            return *results, *torch.autograd.grad(results, leaves, [y.detach() for y in results])

    return either


layers = Choice("recurrent", _on_trial_with_gradients(in_torch), _size_class, _sample, may_draw=False)
layers.candidate("cpp")(_on_trial_with_gradients(in_cpp))
