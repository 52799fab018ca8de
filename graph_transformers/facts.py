"""What is known about a value, a node or a graph beyond its ONNX fields: `facts(value).device = "cuda:0"`.

Facts are typed views of `metadata_props`, so they survive copying and saving. One at its default is not stored.
"""

import enum
import json
from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

import onnx_ir as ir

T = TypeVar("T")

HOST = "host"  # the device of sizes, seeds and Python scalars: they are Python numbers when the program runs


class Role(enum.StrEnum):
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    VIEW = enum.auto()  # a result that is taken outside the graph, and is shown only in the first saved stages
    JOINED_GRADIENT = enum.auto()  # arrives for a result that the graph also reads
    RECORDING = enum.auto()  # autograd's record of an ATen node


class Effect(enum.StrEnum):
    """Why a node must run exactly once."""

    RANDOM = enum.auto()
    SIZE = enum.auto()  # it reads a size that a later pass may need
    COLLECTIVE = enum.auto()  # other processes wait for it, in the same order
    YIELD = enum.auto()
    OTHER = enum.auto()


class Fact(Generic[T]):
    def __init__(self, default: T, parse: Callable[[str], T] = json.loads) -> None:
        self._default, self._parse = default, parse

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, facts: "Facts", owner: type | None = None) -> T:
        text = facts.stored.get(self._name)
        return self._default if text is None else self._parse(text)

    def __set__(self, facts: "Facts", value: T) -> None:
        if value == self._default:
            facts.stored.pop(self._name, None)
        else:
            facts.stored[self._name] = str(value) if isinstance(value, str) else json.dumps(value)


class Facts:
    __slots__ = ("stored",)

    def __init__(self, stored: dict[str, str]) -> None:
        self.stored = stored

    def copy_from(self, other: ir.Value | ir.Node | ir.Graph) -> None:
        self.stored.update(other.metadata_props)


class ValueFacts(Facts):
    __slots__ = ()
    device = Fact("", str)  # a constant has none
    role = Fact[Role | None](None, Role)
    requires_grad = Fact(False)
    is_gradient = Fact(False)  # it depends on a gradient that arrives
    gradient_of = Fact[int | None](None)  # on an output of a training graph: the index of the input
    sparse = Fact(False)
    order = Fact[list[int] | None](None)  # of an input or a result in eager: its axes from the slowest to the fastest
    changeable = Fact(False)  # an input or a result that eager's backward does not read
    is_result = Fact(False)  # an output that the module returns, under `zero_padding`
    donated = Fact(False)  # an input that a range may write to


class NodeFacts(Facts):
    __slots__ = ()
    source = Fact("", str)  # the user's `file:line`
    operator = Fact("", str)  # the call that it is a part of, such as `silu` or `silu_grad`
    rule = Fact("", str)  # that made it
    effect = Fact[Effect | None](None, Effect)  # where its operator does not tell
    recompute = Fact("", str)  # the region that backward computes again: a number for the user's, `block n` for ours
    contested = Fact(False)  # the user has a kernel for it, so it stays as it is
    zero_rows = Fact[int | None](None)  # on a product: the operand that is a gradient and may have rows of zeros
    activation = Fact[int | None](None)  # pairs a piecewise linear one with the Where of its gradient
    smooth = Fact(False)  # on a convolution: nothing with a corner, such as a ReLU, depends on it
    traced_shape = Fact("", str)  # on a dropout and its mask. A rewrite that gives it another shape changes the mask.
    exact = Fact[dict[str, Any] | None](None)  # its float attributes, which a file holds in float32


class GraphFacts(Facts):
    __slots__ = ()
    module = Fact("", str)  # the name of the class or function that it was captured from
    mode = Fact("", str)  # "training" or "inference"
    sizes = Fact[dict[str, int]]({})  # the large ones among its symbolic sizes, as they were in the first call
    work = Fact(0)  # the multiplications of forward's matrix products and their like, at the sizes of the first call


@overload
def facts(of: ir.Value) -> ValueFacts: ...
@overload
def facts(of: ir.Node) -> NodeFacts: ...
@overload
def facts(of: ir.Graph) -> GraphFacts: ...
def facts(of: Any) -> Facts:
    return _KINDS[type(of)](of.metadata_props)


_KINDS: dict[type, type[Facts]] = {ir.Value: ValueFacts, ir.Node: NodeFacts, ir.Graph: GraphFacts}
