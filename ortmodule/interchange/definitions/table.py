"""The table of the operators that `from_onnx` reads. No other code can be reached from a file.

It starts with the kernels that the operator table marks `importable`. A definition is a function:
its positional parameters are the node's inputs, and its keywords the attributes. The
annotation says how an input arrives:

    Tensor, list[Tensor], none      as it is
    int, float, bool                as one Python number, which is symbolic if it comes from a size
    list[int], list[float]          as a flat list of them
    Tensor | float                  as a number, if it is a scalar that is known without running the model

A `Literal` annotation lists the values of an attribute that are supported. Keywords in `CONTEXT` are no attributes.
A node that does not fit is replaced by the function body that ONNX gives its operator, if there is one.
"""

import enum
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.graph.values import FLOATS, TORCH_DTYPES
from ortmodule.operators.table import OPERATORS, Function

# The number of outputs, the module's mode and device, and the dtype of the first input.
CONTEXT = {"outputs", "training", "device", "input_dtype"}

_INTEGERS = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.INT16, ir.DataType.INT32, ir.DataType.INT64)
DTYPES: dict[int, torch.dtype] = {dtype: TORCH_DTYPES[dtype] for dtype in (*FLOATS, *_INTEGERS, ir.DataType.BOOL)}
DataType = Literal[1, 2, 3, 5, 6, 7, 9, 10, 11, 16]  # the keys of DTYPES

Ints = list[int]


class Form(enum.Enum):
    TENSOR = enum.auto()
    SEQUENCE = enum.auto()
    NUMBER = enum.auto()
    LIST = enum.auto()
    EITHER = enum.auto()


class Kind(enum.Enum):
    PURE = enum.auto()
    GROWING = enum.auto()  # a few numbers may give a large tensor, so it is not folded unless a size needs it
    MOVING = enum.auto()  # only picks and moves the elements of its first input, or of all if it has any number
    TENSORS_ONLY = enum.auto()  # is random, follows the module's mode or makes a sequence: never folded
    DYNAMIC = enum.auto()  # tensors' values decide its sizes or its path, so it runs between two graphs


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    kind: Kind
    forms: list[Form]  # the last one stands for all further inputs
    signature: inspect.Signature
    max_outputs: int
    unless: Callable[..., Any] | None

    def form(self, index: int) -> Form:
        return self.forms[min(index, len(self.forms) - 1)]

    def reads(self, keyword: str) -> bool:
        return keyword in self.signature.parameters

    def objection(self, inputs: int, outputs: int, attributes: Mapping[str, Any]) -> str | None:
        """Why a node does not fit."""
        parameters = self.signature.parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name, value in attributes.items():
            if name in CONTEXT or (name not in parameters and not takes_any):
                return f"attribute {name!r}"
            allowed = parameters[name].annotation if name in parameters else None
            if typing.get_origin(allowed) is Literal and value not in typing.get_args(allowed):
                return f"{name}={value!r}"
        try:
            self.signature.bind(*range(inputs), **attributes, **dict.fromkeys(CONTEXT & parameters.keys()))
        except TypeError as error:
            return str(error)
        if self.unless and (reason := self.unless(**attributes)):
            return reason
        return f"{outputs} outputs" if outputs > self.max_outputs and not self.reads("outputs") else None


DEFINITIONS: dict[str, Definition] = {}
OLD_DEFINITIONS: dict[str, tuple[int, Definition]] = {}  # each with the first opset in which it no longer holds


def definition_of(operator: str, opset: int) -> Definition | None:
    before, old = OLD_DEFINITIONS.get(operator, (0, None))
    return old if opset < before else DEFINITIONS.get(operator)


def define(
    *names: str, kind: Kind = Kind.PURE, outputs: int = 1, unless: Callable[..., Any] | None = None, before: int = 0
) -> Callable[[Function], Function]:
    """A definition with several outputs returns a tuple, which may be longer than the node needs.

    `unless(**attributes)` may give a reason to refuse a node. With `before`, it holds only for opsets before that one.
    """

    def register(function: Function) -> Function:
        signature = inspect.signature(function)
        inputs = [p for p in signature.parameters.values() if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        forms = [_form_of(parameter.annotation) for parameter in inputs]
        definition = Definition(function, kind, forms, signature, outputs, unless)
        if before:
            OLD_DEFINITIONS.update(dict.fromkeys(names, (before, definition)))
        else:
            DEFINITIONS.update(dict.fromkeys(names, definition))
        return function

    return register


def define_each(functions: Mapping[str, Any], kind: Kind = Kind.PURE) -> None:
    for name, function in functions.items():
        define(name, kind=kind)(function)


def _form_of(annotation: Any) -> Form:
    options = {annotation} if typing.get_origin(annotation) is list else {annotation, *typing.get_args(annotation)}
    if list[Tensor] in options:
        return Form.SEQUENCE
    if options & {list[int], list[float]}:
        return Form.LIST
    if options & {int, float, bool}:
        return Form.EITHER if Tensor in options else Form.NUMBER
    return Form.TENSOR


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along `axis` of a tensor of that rank."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _with_signature(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's own functions have none, and would take whatever a file passes. Autocast must not change a type."""
    if not inspect.isbuiltin(function):
        return function
    by_inputs: dict[int, Callable[..., Any]] = {
        1: lambda x: y.to(x.dtype) if (y := function(x)).is_floating_point() else y,
        2: lambda a, b: function(a, b),
        3: lambda condition, a, b: function(condition, a, b),
    }
    return by_inputs[onnx.defs.get_schema(name).max_input]


for _name, _operator in OPERATORS.items():
    if _operator.importable and _operator.function:
        _kind = Kind.GROWING if _name == "Expand" else Kind.MOVING if _operator.view or _name == "Concat" else Kind.PURE
        define(_name, kind=_kind)(_with_signature(_name, _operator.function))
