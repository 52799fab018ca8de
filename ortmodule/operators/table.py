"""The table of operators, and the decorators that fill it.

    @translation(aten.tanh.default)             ATen to ONNX: (g, result type, *arguments in schema order)
    @kernel("Tanh")                             runs the node: (*inputs, **attributes), in plain, differentiable torch
    @gradient("Tanh")                           (g, node, *output gradients) to one gradient, or None, for each input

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

from ortmodule.graph.values import TORCH_DTYPES, attributes_of, device_of, dtype_of, operator_of

Function = TypeVar("Function", bound=Callable[..., Any])

aten = torch.ops.aten

# On an activation and on the Where of its gradient, with one number: eager's second derivative is zeros, and not None.
PIECEWISE_LINEAR = "piecewise_linear"


class Wants(enum.Enum):
    """The form in which a kernel takes an input. It is read from the parameter's annotation."""

    TENSOR = enum.auto()  # `Tensor`: sizes and constants are made tensors on the node's device
    PYTHON = enum.auto()  # `int`, `list[int]` and the like
    EITHER = enum.auto()  # `Tensor | float`: a number when it is a constant scalar or lives on the host
    CPU_TENSOR = enum.auto()


@dataclass
class Call:
    """How to run one node: `function(*inputs, **keywords)` gives its output, or a sequence if it has several."""

    function: Callable[..., Any]
    wants: Sequence[Wants]
    keywords: dict[str, Any] = field(default_factory=dict)
    is_view: bool = False  # the outputs may share memory with the inputs


@dataclass
class Operator:
    bind: Callable[[ir.Node], Call] | None = None
    bind_fast: Callable[[ir.Node], Call] | None = None
    on_host: Callable[..., Any] | None = None
    gradient: Callable[..., Sequence[ir.Value | None]] | None = None


OPERATORS: dict[str, Operator] = collections.defaultdict(Operator)
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


def translation(*overloads: Any) -> Callable[[Function], Function]:
    """Tensors and symbolic numbers arrive as values. Give the results, then the new value of each argument that the
    operator writes to; or None, for arguments that have no standard form."""

    def register(function: Function) -> Function:
        TRANSLATIONS.update(dict.fromkeys(overloads, function))
        return function

    return register


def kernel(name: str, *, view: bool = False, fast: bool = False) -> Callable[[Function], Function]:
    """Unless it is a `view`, a kernel returns new tensors. Keywords `device` and `dtype` get the first output's.

    A `fast` kernel is used wherever the run need not be differentiable itself.
    """

    def register(function: Function) -> Function:
        binder(name, fast=fast)(functools.partial(_bind_by_signature, function, view))
        return function

    return register


def binder(name: str, *, fast: bool = False) -> Callable[[Function], Function]:
    """For an operator whose kernel is prepared for each node: a function from the node to its `Call`."""

    def register(function: Function) -> Function:
        setattr(OPERATORS[name], "bind_fast" if fast else "bind", function)
        return function

    return register


def gradient(*names: str) -> Callable[[Function], Function]:
    """The gradient of an output that has none is None. The caller undoes broadcasting and matches dtype and device."""

    def register(function: Function) -> Function:
        for name in names:
            OPERATORS[name].gradient = function
        return function

    return register


def no_gradient(*names: str) -> None:
    gradient(*names)(_nothing)


def _nothing(*_: Any) -> list[None]:
    return []


def is_differentiable(node: ir.Node) -> bool:
    return OPERATORS[operator_of(node)].gradient is not _nothing


def bind(node: ir.Node, *, fast: bool) -> Call:
    operator = OPERATORS[operator_of(node)]
    chosen = operator.bind_fast if fast and operator.bind_fast else operator.bind
    if chosen is None:
        raise NotImplementedError(f"there is no kernel for the ONNX operator {operator_of(node)}")
    return chosen(node)


def _bind_by_signature(function: Callable[..., Any], view: bool, node: ir.Node) -> Call:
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
    return Call(function, [wants[min(i, len(wants) - 1)] for i in range(len(node.inputs))], keywords, view)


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
            wants.append(Wants.EITHER if float in kinds else Wants.TENSOR)
        else:
            wants.append(Wants.PYTHON)
    return wants, names
