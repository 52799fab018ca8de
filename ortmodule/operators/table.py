"""The table of operators, and the decorators that fill it.

    traits("Tanh", elementwise=True)            what passes may assume; the fields of `Operator`
    @translation(aten.tanh.default)             ATen to ONNX: (g, result type, *arguments in schema order)
    @kernel("Tanh")                             runs the node: (*inputs, **attributes), in plain, differentiable torch
    @gradient("Tanh")                           (g, node, *output gradients) to one gradient, or None, for each input
    @formula("Tanh")                            a step of a generated kernel: (builder, node, *operands)

An ATen operator without a translation becomes an ATen node. An ONNX operator without a gradient gets autograd's.
"""

import collections
import enum
import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import Effect
from graph_transformers.passes import EFFECTS
from ortmodule.graph.values import TORCH_DTYPES, attributes_of, device_of, dtype_of, operator_of
from ortmodule.operators.tally import Tally

Function = TypeVar("Function", bound=Callable[..., Any])

aten = torch.ops.aten


class Wants(enum.Enum):
    """The form in which a kernel takes an input. It is read from the parameter's annotation."""

    TENSOR = enum.auto()  # `Tensor`: sizes and constants are made tensors on the node's device
    PYTHON = enum.auto()  # `int`, `list[int]` and the like
    EITHER = (
        enum.auto()
    )  # `Tensor | float` or `Tensor | int`: a number when it is a constant scalar or lives on the host
    CPU_TENSOR = enum.auto()


@dataclass
class Call:
    """How to run one node: `function(*inputs, **keywords)` gives its output, or a sequence if it has several."""

    function: Callable[..., Any]
    wants: Sequence[Wants]
    keywords: dict[str, Any] = field(default_factory=dict)
    is_view: bool = False  # the outputs may share memory with the inputs
    tally: Tally | None = None  # if it counts its own work, since it skips some


@dataclass(slots=True)
class Operator:
    function: Callable[..., Any] | None = None  # its plain kernel, unless that is prepared for each node
    bind: Callable[[ir.Node], Call] | None = None
    bind_fast: Callable[[ir.Node], Call] | None = None
    on_host: Callable[..., Any] | None = None  # the same on Python numbers and lists
    gradient: Callable[..., Sequence[ir.Value | None]] | None = None
    formula: Callable[..., int] | None = None
    formula_takes: tuple[ir.DataType, ...] = ()  # beside floats

    view: bool = False  # its outputs lie in the memory of its first input
    marker: int | None = None  # it only steers gradients, and passes on its inputs from this one
    elementwise: bool = False
    cheap: bool = False  # each kernel that needs it may as well compute it
    needs_host: bool = False  # on each call it may wait for a value or decide something, so no CUDA graph can hold it
    importable: bool = False  # `function` is right for all that an ONNX file may ask of it
    flops: Callable[..., int] | None = None  # from the node, its first result and its operands


OPERATORS: dict[str, Operator] = collections.defaultdict(Operator)
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}
ATEN_ON_GPU: set[Any] = set()  # they stay ATen nodes there, whose backward uses what the vendor's forward has left


def traits(*names: str, effect: Effect | None = None, **fields: Any) -> None:
    for name in names:
        if effect:
            EFFECTS[name] = effect  # the rule engine has to know too
        for key, value in fields.items():
            setattr(OPERATORS[name], key, value)


def traits_of(node: ir.Node | None) -> Operator:
    return OPERATORS[operator_of(node)]


def translation(*overloads: Any) -> Callable[[Function], Function]:
    """Tensors and symbolic numbers arrive as values. Give the results, then the new value of each argument that the
    operator writes to; or None, for arguments that have no standard form."""

    def register(function: Function) -> Function:
        if taken := TRANSLATIONS.keys() & overloads:
            raise ValueError(f"{taken.pop()} has a translation already")
        TRANSLATIONS.update(dict.fromkeys(overloads, function))
        return function

    return register


def kernel(name: str, *, aliases: bool = False, fast: bool = False) -> Callable[[Function], Function]:
    """A kernel returns new tensors, unless it `aliases` its inputs or the operator is a view or a marker.

    Keywords `device` and `dtype` get the first output's. A `fast` kernel is used wherever the run need not be
    differentiable itself.
    """

    def register(function: Function) -> Function:
        binder(name, fast=fast)(functools.partial(_bind_by_signature, function, aliases))
        return function if fast else _filling("function", name)(function)

    return register


def binder(name: str, *, fast: bool = False) -> Callable[[Function], Function]:
    """For an operator whose kernel is prepared for each node: a function from the node to its `Call`."""
    return _filling("bind_fast" if fast else "bind", name)


def formula(name: str) -> Callable[[Function], Function]:
    return _filling("formula", name)


def gradient(*names: str) -> Callable[[Function], Function]:
    """The gradient of an output that has none is None. The caller undoes broadcasting and matches dtype and device."""
    return _filling("gradient", *names)


def _filling(slot: str, *names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            if getattr(OPERATORS[name], slot):
                raise ValueError(f"{name} has its {slot} already")
            setattr(OPERATORS[name], slot, function)
        return function

    return register


def no_gradient(*names: str) -> None:
    gradient(*names)(_nothing)


def _nothing(*_: Any) -> list[None]:
    return []


def is_differentiable(node: ir.Node) -> bool:
    return traits_of(node).gradient is not _nothing


def bind(node: ir.Node, *, fast: bool) -> Call:
    operator = traits_of(node)
    chosen = operator.bind_fast if fast and operator.bind_fast else operator.bind
    if chosen is None:
        raise NotImplementedError(f"there is no kernel for the ONNX operator {operator_of(node)}")
    return chosen(node)


def _bind_by_signature(function: Callable[..., Any], aliases: bool, node: ir.Node) -> Call:
    wants, names = _signature(function)
    keywords = attributes_of(node)
    if unknown := keywords.keys() - names:
        raise NotImplementedError(f"{operator_of(node)} does not support the attribute {min(unknown)!r}")
    if "device" in names:
        keywords["device"] = torch.device(device_of(node.outputs[0]))
    if "dtype" in names:
        keywords["dtype"] = TORCH_DTYPES[dtype_of(node.outputs[0])]
    if "outputs" in names:
        keywords["outputs"] = len(node.outputs)
    is_view = aliases or traits_of(node).view or traits_of(node).marker is not None
    return Call(function, [wants[min(i, len(wants) - 1)] for i in range(len(node.inputs))], keywords, is_view)


@functools.cache
def _signature(function: Callable[..., Any]) -> tuple[list[Wants], set[str]]:
    if inspect.isbuiltin(function):
        return [Wants.TENSOR], set()
    wants, names = [], set()
    for parameter in inspect.signature(function, eval_str=True).parameters.values():
        kinds = {parameter.annotation, *typing.get_args(parameter.annotation)}
        if parameter.kind is parameter.KEYWORD_ONLY:
            names.add(parameter.name)
        elif Tensor in kinds:
            wants.append(Wants.EITHER if kinds & {float, int} else Wants.TENSOR)
        else:
            wants.append(Wants.PYTHON)
    return wants, names
