"""Which nodes a generated kernel can compute, and over what shape."""

import enum
import functools
from typing import NamedTuple

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.inference import constant_of
from graph_transformers.predicates import predicate
from ortmodule.compiler.driver import rules_in
from ortmodule.graph.builder import broadcast
from ortmodule.graph.sizes import estimated_size
from ortmodule.graph.values import (
    BOOL,
    DOUBLE,
    FLOAT,
    HALVES,
    HOST,
    INT64,
    Dim,
    device_of,
    inputs_of,
    operator_of,
    rank_of,
    shape_of,
)
from ortmodule.operators.arithmetic import POWERS
from ortmodule.operators.channels import PIXEL_SUM
from ortmodule.operators.random import KEEP_MASK
from ortmodule.operators.table import traits_of
from ortmodule.settings import Settings
from ortmodule_kernels.generated import can_compile

Shape = tuple[Dim, ...]

DECOMPOSITIONS = "fusion/rules/decompositions"
ROW_REDUCTIONS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max"}

_FLOATS = (FLOAT, *HALVES)
_LONGEST_LONE_ROW = 1 << 16  # one thread reduces a row, so a few very long ones are left to ATen


class Kind(enum.Enum):
    MAP = enum.auto()  # element by element
    ROW = enum.auto()  # one value from each row
    FINAL = enum.auto()  # a sum over rows or a concatenation: complete only when the kernel ends


class Role(NamedTuple):
    kind: Kind
    frame: Shape  # the shape that the node loops over


def generates_kernels(settings: Settings) -> bool:
    return settings.use_triton if settings.generate_kernels is None else settings.generate_kernels


@predicate
def can_fuse(x: ir.Value) -> bool:
    """For rules: whether `x` has rows of floats on a device that kernels can be generated for."""
    return x.dtype in _FLOATS and _compiles(device_of(x)) and not is_narrow(shape_of(x)) and 0 not in shape_of(x)


def is_narrow(shape: Shape) -> bool:
    return not shape or shape[-1] == 1


def is_by_channel(value: ir.Value) -> bool:
    """Whether it looks like one number for each channel of images, which on the CPU are channels-last."""
    shape = shape_of(value)
    return len(shape) > 3 and shape[1] != 1 and set(shape[2:]) == {1} and device_of(value) == "cpu"


def row_axis(node: ir.Node, role: Role) -> int | None:
    """The axis that a kernel's rows must run along for the sake of `node`: 1 or -1. None if any will do."""
    if operator_of(node) == PIXEL_SUM:
        return 1
    has_integers = any(x.dtype == INT64 and not is_number(x) for x in operands_of(node))
    return -1 if role.kind is not Kind.MAP or operator_of(node) == KEEP_MASK or has_integers else None


def is_number(value: ir.Value) -> bool:
    """A constant scalar or a Python number, which a kernel takes without a tensor."""
    return (constant_of(value, 1) is not None and shape_of(value) == ()) or device_of(value) == HOST


def operands_of(node: ir.Node) -> list[ir.Value]:
    """The inputs that hold data, not axes, shapes or an exponent."""
    only_first = operator_of(node) in (KEEP_MASK, "Pow", *ROW_REDUCTIONS)
    return inputs_of(node)[:1] if only_first else inputs_of(node)


def reduced_axes(node: ir.Node) -> list[int] | None:
    x, *rest = inputs_of(node)
    axes = constant_of(rest[0]) if rest else None
    if (rest and axes is None) or not rank_of(x) or node.attributes.get_int("noop_with_empty_axes"):
        return None
    return list(range(rank_of(x))) if axes is None or not axes.size else sorted((axes % rank_of(x)).tolist())


def role_of(node: ir.Node) -> Role | None:
    operator = operator_of(node)
    if not (traits_of(node).formula or operator in (*ROW_REDUCTIONS, "Concat", PIXEL_SUM)) or facts(node).contested:
        return None
    result, operands = node.outputs[0], operands_of(node)
    if not _compiles(device_of(result)) or not all(_is_supported(v, node) for v in (result, *operands)):
        return None
    shape, first = shape_of(result), shape_of(operands[0])
    along_rows = bool(first) and node.attributes.get_int("axis", 0) % len(first) == len(first) - 1
    if operator == PIXEL_SUM:
        return None if is_narrow(first) else Role(Kind.FINAL, first)
    if operator in ROW_REDUCTIONS:
        return _reduction_role(node, first)
    if operator == "Concat":
        fits = along_rows and not is_narrow(first) and all(shape_of(part) == first for part in operands)
        return Role(Kind.FINAL, first) if fits and len(operands) <= 4 else None
    if operator in ("GatherElements", "ScatterElements"):
        one_for_each_row = all(shape_of(value) == (*first[:-1], 1) for value in operands[1:])
        if not along_rows or is_narrow(first) or not one_for_each_row:
            return None
        if operator == "GatherElements":
            return Role(Kind.ROW, first)
        return Role(Kind.MAP, first) if node.attributes.get_string("reduction") == "add" else None
    if operator == "Pow":
        exponent = inputs_of(node)[1]
        if shape_of(exponent) or (known := constant_of(exponent)) is None or float(known) not in POWERS:
            return None
    if (operator == KEEP_MASK and is_narrow(shape)) or (operator == "Cast" and result.dtype == INT64):
        return None
    return Role(Kind.MAP, shape)


def is_fusable(node: ir.Node) -> bool:
    """As it is, or once a rule has taken it apart."""
    return role_of(node) is not None or (node.domain, node.op_type) in _decomposed()


@functools.cache
def _decomposed() -> set[tuple[str, str] | None]:
    return {head for rule in rules_in(DECOMPOSITIONS) for head in rule.ends[0].heads}


def skip_expands(graph: ir.Graph) -> None:
    """Let elementwise nodes broadcast by themselves, where their other operands give them their shape."""
    for node in graph:
        for index, value in enumerate(node.inputs):
            if value is not None and (expand := value.producer()) and operator_of(expand) == "Expand":
                role, source = role_of(node), inputs_of(expand)[0]
                if role and role.kind is Kind.MAP and traits_of(node).elementwise and node.op_type != "Clip":
                    others = [other for place, other in enumerate(inputs_of(node)) if place != index]
                    if broadcast(*map(shape_of, [source, *others])) == role.frame:
                        node.replace_input_with(index, source)


def _reduction_role(node: ir.Node, frame: Shape) -> Role | None:
    axes, last = reduced_axes(node), len(frame) - 1
    if axes is None or (last in axes and estimated_size(frame[-1:]) > _LONGEST_LONE_ROW * estimated_size(frame[:-1])):
        return None
    if axes == [last] and node.attributes.get_int("keepdims") != 0 and not is_narrow(frame):
        return Role(Kind.ROW, frame)
    over_all_rows = all(axis in axes or frame[axis] == 1 for axis in range(last))
    return Role(Kind.FINAL, frame) if over_all_rows and node.op_type == "ReduceSum" else None


def _is_supported(value: ir.Value, node: ir.Node) -> bool:
    operator = operator_of(node)
    if facts(value).sparse or value.shape is None or 0 in shape_of(value):
        return False
    if device_of(value) == HOST:
        if shape_of(value) or value is node.outputs[0]:
            return False
    elif value.const_value is None and device_of(value) != device_of(node.outputs[0]):
        return False
    if value.dtype == BOOL:
        return BOOL in traits_of(node).formula_takes or (
            value is node.outputs[0] and operands_of(node)[0].dtype != BOOL
        )
    if value.dtype == INT64:
        is_index = operator == KEEP_MASK or (operator.endswith("Elements") and value is node.inputs[1])
        return (INT64 in traits_of(node).formula_takes or is_index) and is_narrow(shape_of(value))
    return value.dtype in _FLOATS or (value.dtype == DOUBLE and operator == "Cast" and is_number(value))


@functools.cache
def _compiles(device: str) -> bool:
    return can_compile(device)
