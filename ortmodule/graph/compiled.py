"""`Compiled`: all that a call needs in order to run, as plain data. `serialization.py` writes and reads it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir


@dataclass(frozen=True)
class Argument:
    position: int


@dataclass(frozen=True)
class Output:
    index: int


@dataclass(frozen=True, eq=False)
class ViewOf:
    """Result number `index` of an ATen operator on `parent` and `arguments`."""

    parent: Any
    operator: str
    overload: str
    arguments: list[Any]
    index: int
    detaches: bool


@dataclass(frozen=True, eq=False)
class Distributed:
    """A DTensor around `parent`, on the mesh of the argument at the position `mesh`."""

    parent: Any
    mesh: int
    placements: list[Any]
    shape: list[Any]
    stride: list[Any]


@dataclass(frozen=True)
class Unwrapped:
    """An argument that is a DTensor or the result of a collective in flight. The graph takes the tensor inside."""

    partial: list[int]  # the dimensions of the mesh along which its gradient is left a partial sum
    is_saved: bool  # whether eager's backward reads it


@dataclass(frozen=True)
class Update:
    """The argument at `position` ends the call holding the output at `index`."""

    position: int
    index: int
    recorded: bool  # whether autograd sees the write
    counted: bool  # whether the version counter does
    after_saving: bool  # whether eager has saved all that it saves by then


@dataclass
class Boundary:
    """What must happen around a graph on each call."""

    positions: list[int]  # of the graph's inputs among the arguments
    updates: list[Update]
    results: list[Any]  # each an Argument, an Output, a ViewOf, a Distributed or a constant
    views: dict[int, ViewOf]  # the outputs for which a view of another stands in
    grad_mode: bool | None  # what the graph leaves it at, if it changes it
    unwrapped: dict[int, Unwrapped] = field(default_factory=dict)  # by position
    has_shards: bool = False  # whether it has any of those, or computes with DTensors inside
    hidden_move: str = ""  # the user's line at which an operator redistributes its operands by itself


def root_of(result: Any) -> Any:
    return root_of(result.parent) if isinstance(result, ViewOf | Distributed) else result


@dataclass(eq=False)
class Stage:
    """Gradients come in from `outputs` and `receives`, and leave by `inputs`, `inner_outputs` and `sends`."""

    outputs: dict[int, str] = field(default_factory=dict)  # by index of the graph's output
    receives: dict[int, list[str]] = field(default_factory=dict)  # by index of the other stage
    inputs: dict[int, str] = field(default_factory=dict)  # by index of the graph's input
    inner_outputs: dict[int, str] = field(default_factory=dict)  # the graph's own share of an output's gradient
    sends: dict[int, list[str]] = field(default_factory=dict)  # by index of the other stage
    donates: list[str] = field(default_factory=list)  # sent in memory of their own, which the receiver may write to
    holds: list[int] = field(default_factory=list)  # inputs that it reads, whose gradient leaves by another stage
    saved: list[str] = field(default_factory=list)  # forward's tensors
    sizes: list[str] = field(default_factory=list)  # forward's numbers
    recordings: list[str] = field(default_factory=list)  # forward's contexts for ATenGrad

    def arriving(self) -> list[str]:
        return [*self.outputs.values(), *(name for names in self.receives.values() for name in names)]

    def leaving(self) -> list[str]:
        sent = [name for names in self.sends.values() for name in names]
        return [*self.inputs.values(), *self.inner_outputs.values(), *sent]


class Reader(NamedTuple):
    """A node of eager's autograd graph, which for some of the `outputs` is the first to read these `inputs`."""

    inputs: list[int]
    outputs: list[int]  # those that lead to it


@dataclass(frozen=True)
class Cut:
    """A range of a graph: what leads from `feeds` to `fetches`."""

    name: str
    feeds: tuple[str, ...]
    fetches: tuple[str, ...]
    absent: tuple[str, ...] = ()  # gradients that did not arrive. What depends on them alone is not fetched.
    owned: tuple[
        tuple[str, tuple[int, ...] | None], ...
    ] = ()  # fetches with memory of their own, and its order of axes
    donated: tuple[str, ...] = ()  # feeds that it may write to
    is_forward: bool = False  # so it also has the random draws and checks that no fetch needs

    @classmethod
    def of(cls, name: str, feeds: Iterable[str], fetches: Iterable[str], **options: Any) -> "Cut":
        return cls(name, tuple(dict.fromkeys(feeds)), tuple(dict.fromkeys(fetches)), **options)


@dataclass
class Lowered:
    """A range as a graph of its own."""

    graph: ir.Graph
    fetches: list[str]  # that its outputs stand for
    end: int  # in the whole graph, the position after its last node


@dataclass
class Compiled:
    graph: ir.Graph
    boundary: Boundary
    stages: list[Stage]  # of backward, the last one first; none for inference
    rewrites: list[str]
    near_misses: list[str]
    ranges: dict[Cut, Lowered] = field(default_factory=dict)  # those that have been asked for so far
