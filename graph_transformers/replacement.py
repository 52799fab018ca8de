"""Builds the nodes of a rule's `replace` table, beside the graph, so that they can still be thrown away."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graph_transformers import sizes
from graph_transformers.expressions import FAULTY, UNFIT, Absent, Evaluator, function_name, operator_name, split_type
from graph_transformers.inference import infer_types, schema_of
from graph_transformers.passes import disconnect
from graph_transformers.patterns import Rule
from graph_transformers.sizes import Dim, Undecided

_SIZE_ARITHMETIC: dict[type, str] = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}


class Refusal(Exception):
    """The pattern matched, but rewriting here would be wrong."""


def size_sources(values: Sequence[Any]) -> dict[str, tuple[ir.Value, int]]:
    """For each symbolic size, the first tensor that has it, and the axis."""
    return {
        dim.value: (value, axis)
        for value in reversed(values)
        if isinstance(value, ir.Value) and value.shape is not None
        for axis, dim in enumerate(value.shape.dims)
        if isinstance(dim, ir.SymbolicDim) and dim.value is not None
    }


class Replacement(Evaluator):
    """Evaluates operator calls into new nodes."""

    def __init__(self, rule: Rule, names: Mapping[str, Any], graph_sizes: Mapping[str, tuple[ir.Value, int]]) -> None:
        self.scope = dict(names)
        super().__init__(self.scope)
        self.rule, self.graph_sizes = rule, graph_sizes
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []
        self.sizes: dict[ir.Value, tuple[Dim, ...]] = {}  # values that hold sizes, and the sizes they hold
        self.results: dict[ir.Value, ir.Value] = {}  # matched value -> what takes its place

    def build(self) -> None:
        matched = dict(self.scope)
        for names, source in self.rule.replacement:
            olds = [matched.get(name) if name in self.rule.replaced else None for name in names]
            try:
                if len(names) > 1:
                    news = self.outputs(source.tree, len(names))
                elif names[0] in self.rule.replaced and olds[0] is None:
                    continue
                else:
                    news = [self.optional(source.tree)]
                for name, old, new in zip(names, olds, news):
                    self.scope[name] = new if old is None else self.stand_in(old, new)
            except Absent as name:
                raise source.error(f"`{name}` is unbound in this match; give it a default") from None
            except UNFIT as error:
                raise Refusal(f"`{', '.join(names)}` cannot be built: {error}") from None
            except FAULTY as error:
                raise source.error(error) from None

    def discard(self) -> None:
        for node in self.nodes:
            disconnect(node)

    def stand_in(self, old: ir.Value, new: Any) -> ir.Value:
        value = self.tensor(new, old.dtype)
        if value is None:
            raise ValueError("it is absent")
        both_shaped = value.shape is not None and old.shape is not None
        if (None not in (value.dtype, old.dtype) and value.dtype != old.dtype) or (
            both_shaped and sizes.differ(sizes.shape_of(value), sizes.shape_of(old))
        ):
            raise ValueError(f"it would be {value.dtype}{value.shape}, not {old.dtype}{old.shape}")
        if value.producer() in self.nodes:
            value.type = old.type or value.type
            value.shape = value.shape if old.shape is None else old.shape.copy()
        self.results[old] = value
        return value

    def optional(self, node: ast.expr) -> Any:
        """An unbound name is an absent operand or attribute."""
        if isinstance(node, ast.IfExp):
            return self.optional(node.body if self(node.test) else node.orelse)
        try:
            return self(node)
        except Absent:
            if isinstance(node, ast.Name):
                return None
            raise

    def call(self, node: ast.Call) -> Any:
        match function_name(node), node.args:
            case None, _:
                return self.outputs(node, 1)[0]
            case "maybe", [ast.Call() as inner] if name := operator_name(inner):
                operands, attributes = self.arguments(inner)
                if any(given is None for given in (*operands, *attributes.values())):
                    return operands[0]
                return operands[0] if _is_idle(name, operands, attributes) else self.add(name, operands, attributes)[0]
            case "maybe", _:
                raise TypeError("maybe(...) takes an operator")
            case "const", [contents, dtype]:
                return self.tensor(self(contents), ir.DataType(self(dtype)))
            case "typed", [inner, spec]:
                (dtype, dims), name = split_type(spec), operator_name(inner)
                if name and dims is not None and isinstance(inner, ast.Call):  # nothing is left for ONNX to infer
                    (value,) = self.add(name, *self.arguments(inner), infer=False)
                else:
                    value = self(inner)
                if value.producer() in self.nodes:
                    value.dtype = ir.DataType(self(dtype))
                    value.shape = value.shape if dims is None else ir.Shape(self.sequence(dims))
                return value
        return super().call(node)

    def arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        operands: list[Any] = []
        for argument in node.args:
            operands += self(argument.value) if isinstance(argument, ast.Starred) else [self.optional(argument)]
        attributes: dict[str, Any] = {}
        for entry in node.keywords:
            attributes.update({entry.arg: self.optional(entry.value)} if entry.arg else self(entry.value))
        return operands, attributes

    def outputs(self, node: ast.expr, count: int) -> Sequence[Any]:
        if isinstance(node, ast.Call) and (name := operator_name(node)):
            return self.add(name, *self.arguments(node), count)
        if len(items := self(node)) != count:
            raise TypeError(f"expected {count} values")
        return items

    def add(
        self,
        name: tuple[str, str],
        operands: list[Any],
        attributes: dict[str, Any] | None = None,
        count: int = 1,
        infer: bool = True,
    ) -> Sequence[ir.Value]:
        domain, op_type = name
        schema = None if domain else schema_of(op_type)
        inputs = [self.tensor(operand, _dtype_for(schema, index, operands)) for index, operand in enumerate(operands)]
        while inputs and inputs[-1] is None:
            inputs.pop()
        given = [_attribute(schema, key, found) for key, found in (attributes or {}).items() if found is not None]
        node = ir.Node(domain, op_type, inputs, given, num_outputs=count)
        self.nodes.append(node)
        self.follow_sizes(node)
        if infer:
            infer_types(node)
        return node.outputs

    def follow_sizes(self, node: ir.Node) -> None:
        """ONNX infers nothing from sizes that are computed at run time, but we know what they stand for."""
        first, result = node.inputs[0] if node.inputs else None, node.outputs[0]
        if node.domain or first is None:
            return
        if node.op_type == "Shape" and first.shape is not None:
            self.sizes[result] = first.shape.dims[node.attributes.get_int("start") : node.attributes.get_int("end")]
        elif (dims := self.sizes.get(node.inputs[-1] or first)) is not None and -1 not in dims:
            if node.op_type in ("Reshape", "ConstantOfShape"):
                result.shape = ir.Shape(dims)
            elif node.op_type == "Expand":
                result.shape = ir.Shape(sizes.broadcast(sizes.shape_of(first), dims))

    def tensor(self, given: Any, dtype: ir.DataType | None) -> ir.Value | None:
        """An operand: a tensor as it is, numbers as a constant, and symbolic sizes as nodes that compute them."""
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, ir.SymbolicDim):
            (value,) = self.add(("", "Squeeze"), [self.size(given)])
        elif isinstance(given, tuple) and any(isinstance(item, ir.SymbolicDim) for item in given):
            (value,) = self.add(("", "Concat"), [self.size(item) for item in given], {"axis": 0})
        else:
            array = np.asarray(given, np.int64 if given == () else None)
            if array.dtype.kind not in "biuf":
                raise TypeError(f"{given!r} cannot be an operand")
            dtype = dtype or (ir.DataType.FLOAT if array.dtype.kind == "f" else ir.DataType.from_numpy(array.dtype))
            with np.errstate(all="ignore"):
                data = array.astype(dtype.numpy())
            if not dtype.is_floating_point() and not np.array_equal(data, array):
                raise ValueError(f"{given} does not fit {dtype}")
            self.constants.append(ir.Value(type=ir.TensorType(dtype), shape=ir.Shape(data.shape)))
            self.constants[-1].const_value = ir.Tensor(data)
            return self.constants[-1]
        self.sizes[value] = given if isinstance(given, tuple) else (given,)
        return value if dtype in (None, ir.DataType.INT64) else self.add(("", "Cast"), [value], {"to": dtype})[0]

    def size(self, dim: Dim) -> ir.Value | None:
        """A tensor of one element that holds `dim`."""
        if not isinstance(dim, ir.SymbolicDim):
            return self.tensor((dim,), ir.DataType.INT64)
        tensor, axis = self.graph_sizes.get(dim.value or "", (None, 0))
        if tensor is None or not tensor.is_graph_input():  # reading a size from an inner value would keep that alive
            with contextlib.suppress(SyntaxError, Undecided):
                return self.size_by_formula(dim)
        if tensor is None:
            inputs = size_sources([self.scope.get(name) for name in self.rule.inputs])
            tensor, axis = inputs.get(dim.value or "", (None, 0))
        if tensor is None:
            raise Undecided(f"no tensor has the size {dim}")
        return self.add(("", "Shape"), [tensor], {"start": axis, "end": axis + 1})[0]

    def size_by_formula(self, dim: ir.SymbolicDim) -> ir.Value:
        formula = ast.parse(dim.value or "", mode="eval").body
        if not isinstance(formula, ast.BinOp) or type(formula.op) not in _SIZE_ARITHMETIC:
            raise Undecided(f"{dim} is no sum or product")
        terms = [self.size(sizes.simplest(ir.SymbolicDim(ast.unparse(t)))) for t in (formula.left, formula.right)]
        (value,) = self.add(("", _SIZE_ARITHMETIC[type(formula.op)]), terms)
        self.sizes[value] = (dim,)
        return value


def _is_idle(name: tuple[str, str], operands: list[Any], attributes: dict[str, Any]) -> bool:
    """Whether this node would only repeat its first operand."""
    match name, operands:
        case ("", "Cast"), [x]:
            return bool(x.dtype == attributes["to"])
        case ("", "Reshape" | "Expand"), [x, tuple(dims)]:
            return x.shape is not None and sizes.same(x.shape.dims, dims)
        case ("", "Transpose"), [_]:
            return "perm" in attributes and list(attributes["perm"]) == sorted(attributes["perm"])
        case ("", "Mul" | "Div"), [_, int(factor) | float(factor)]:
            return factor == 1
    return False


def _dtype_for(schema: Any, index: int, operands: list[Any]) -> ir.DataType | None:
    """A number takes the dtype of a tensor operand that the schema says must have the same type."""
    if schema is None or isinstance(operands[index], ir.Value):
        return None
    formals = _formal_types(schema, len(operands))
    peers = (o.dtype for o, formal in zip(operands, formals) if isinstance(o, ir.Value) and formal == formals[index])
    return next(peers, None)


@functools.cache
def _formal_types(schema: Any, count: int) -> list[str]:
    formals = [formal.type_str for formal in schema.inputs]
    return formals + formals[-1:] * (count - len(formals))


def _attribute(schema: Any, name: str, given: Any) -> ir.Attr:
    if isinstance(given, ir.Value):
        if given.const_value is None:
            raise TypeError(f"the attribute {name} cannot be a tensor that is computed at run time")
        given = given.const_value
    if any(isinstance(item, ir.SymbolicDim) for item in (given if isinstance(given, tuple) else (given,))):
        raise Undecided(f"the attribute {name} would be symbolic")
    kind = ir.AttributeType(int(schema.attributes[name].type)) if schema else None
    return ir.convenience.convert_attribute(name, given, ir.AttributeType.INTS if given == () and not kind else kind)
