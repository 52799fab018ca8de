"""Adds typed nodes to a graph: `g.Mul(g.Sigmoid(x), 0.5)`."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graph_transformers.facts import NodeFacts, facts
from graph_transformers.inference import OPSET, constant_of, infer_types
from ortmodule.graph import sizes
from ortmodule.graph.values import (
    BOOL,
    FLOAT,
    HALVES,
    HOST,
    INT64,
    Dim,
    Type,
    dtype_of,
    new_value,
    shape_of,
    type_of,
)

OPSETS = {"": OPSET, "ortmodule": 1, "com.microsoft": 1, "org.pytorch.aten": 1}

_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Where", "And", "Or"} | _COMPARISONS


def new_graph(name: str) -> ir.Graph:
    return ir.Graph([], [], nodes=[], opset_imports=dict(OPSETS), name=name)


def broadcast(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes))
    return tuple(next((dim for dim in column if dim != 1), 1) for column in columns)


class Builder:
    """An operand may be a value, None, a number (a constant of its neighbours' dtype) or a list of sizes."""

    def __init__(self, graph: ir.Graph, before: ir.Node | None = None) -> None:
        self.graph = graph
        self.before = before
        self._after: ir.Node | None = None
        self.device = "cpu"  # of nodes that read only sizes and constants
        self.facts = NodeFacts({})  # that each new node gets
        self._made: dict[Hashable, ir.Value] = {}

    @classmethod
    def beside(cls, node: ir.Node) -> "Builder":
        """For nodes that take over some of `node`'s work: they go before it and share its facts, but not its effect."""
        assert isinstance(node.graph, ir.Graph)
        g = cls(node.graph, before=node)
        g.facts.copy_from(node)
        g.facts.effect = None
        return g

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.op, op_type)

    def op(
        self,
        operator: str,
        *operands: Any,
        like: ir.Value | Type | None = None,
        dtype: ir.DataType | None = None,
        shape: Sequence[Dim] | None = None,
        device: str | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """A node with one output. Its type is inferred for a standard operator, else that of the first operand."""
        inputs = self._values(operands[1:] if operator == "Where" else operands)
        if operator == "Where":
            inputs.insert(0, operands[0])
        if like is not None:
            dtype, shape, device = like if isinstance(like, Type) else type_of(like)
        elif operator in _BROADCASTING:
            dtype = BOOL if operator in _COMPARISONS else inputs[1 if operator == "Where" else 0].dtype
            shape = broadcast(*map(shape_of, inputs))
        elif "::" in operator:
            shape = shape_of(inputs[0]) if shape is None else shape
        result = ir.Value()
        if shape is not None:
            result.dtype, result.shape = dtype or inputs[0].dtype, ir.Shape(shape)
        facts(result).device = device or self._device_for(inputs)
        infer_types(self._add(operator, inputs, [result], attributes))
        return result

    def node(self, operator: str, operands: Sequence[Any], types: Sequence[Type], /, **attributes: Any) -> ir.Node:
        """A node with any number of outputs."""
        return self._add(operator, self._values(operands), [new_value(of) for of in types], attributes)

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        with np.errstate(over="ignore"):
            array = np.asarray(data, None if dtype is None else dtype.numpy())
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._made:
            number = len(self.graph.initializers)
            while f"constant_{number}" in self.graph.initializers:
                number += 1
            name = f"constant_{number}"
            tensor = ir.StringTensor(array, name=name) if array.dtype.kind == "S" else ir.Tensor(array, name=name)
            value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
            self.graph.register_initializer(value)
            self._made[key] = value
        return self._made[key]

    def size(self, dim: Dim | ir.Value) -> ir.Value:
        """A size, or any expression over symbols, as a scalar."""
        if isinstance(dim, ir.Value):
            return dim
        if isinstance(dim, int):
            return self.constant(dim, INT64)
        if dim not in self._made:
            with self._on_host():
                self._made[dim] = sizes.compute(self, str(dim))
        return self._made[dim]

    def sizes(self, dims: Sequence[Dim | ir.Value]) -> ir.Value:
        """Sizes as a vector."""
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(dims, INT64)
        if tuple(dims) not in self._made:
            with self._on_host():
                if len(dims) == 1:
                    vector = self.Unsqueeze(self.size(dims[0]), [0], shape=(1,))
                else:
                    vector = self.Concat(*([dim] for dim in dims), axis=0, shape=(len(dims),))
            self._made[tuple(dims)] = vector
        return self._made[tuple(dims)]

    def cast(self, x: Any, dtype: ir.DataType) -> ir.Value:
        if not isinstance(x, ir.Value):
            return self.constant(x, dtype)
        if x.dtype == dtype:
            return x
        if (data := constant_of(x, 1)) is not None and dtype.is_floating_point():
            return self.constant(data, dtype)
        return self.Cast(x, to=dtype, dtype=dtype, shape=shape_of(x))

    def widen(self, x: ir.Value) -> ir.Value:
        """`x` in the precision in which torch computes on it."""
        return self.cast(x, FLOAT) if x.dtype in HALVES else x

    def reshape(self, x: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        return x if shape_of(x) == tuple(shape) else self.Reshape(x, shape, allowzero=1, shape=shape)

    def expand(self, x: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        return x if shape_of(x) == tuple(shape) else self.Expand(x, shape, shape=shape)

    def transpose(self, x: ir.Value, perm: Sequence[int]) -> ir.Value:
        if (source := x.producer()) is not None and source.op_type == "Transpose" and source.inputs[0] is not None:
            first = source.attributes["perm"].as_ints()
            x, perm = source.inputs[0], [first[axis] for axis in perm]
        if list(perm) == sorted(perm):
            return x
        return self.Transpose(x, perm=list(perm), shape=[shape_of(x)[axis] for axis in perm])

    def full(self, like: ir.Value | Type, fill: Any) -> ir.Value:
        of = like if isinstance(like, Type) else type_of(like)
        return self.Expand(self.cast(fill, of.dtype), of.shape, like=of)

    def reduce(self, operator: str, x: ir.Value, axes: Sequence[int], keepdims: bool = False) -> ir.Value:
        if not axes:
            return x
        shape = [1 if axis in axes else dim for axis, dim in enumerate(shape_of(x)) if keepdims or axis not in axes]
        return self.op(operator, x, sorted(axes), keepdims=int(keepdims), shape=shape)

    def place(self, node: ir.Node) -> None:
        if self._after is not None:
            self.graph.insert_after(self._after, node)
            self._after = node
        elif self.before is not None:
            self.graph.insert_before(self.before, node)
        else:
            self.graph.append(node)

    @contextlib.contextmanager
    def right_after(self, value: ir.Value) -> Iterator[None]:
        """Put new nodes where `value` has just become available."""
        previous = self.before, self._after
        self.before, self._after = next(iter(self.graph), None), value.producer()
        try:
            yield
        finally:
            self.before, self._after = previous

    @contextlib.contextmanager
    def _on_host(self) -> Iterator[None]:
        previous, self.device = self.device, HOST
        try:
            yield
        finally:
            self.device = previous

    def _values(self, operands: Sequence[Any]) -> list[Any]:
        dtype = next((dtype_of(operand) for operand in operands if isinstance(operand, ir.Value)), None)
        return [
            operand
            if operand is None or isinstance(operand, ir.Value)
            else self.sizes(operand)
            if isinstance(operand, list | tuple)
            else self.constant(operand, dtype)
            for operand in operands
        ]

    def _device_for(self, inputs: Sequence[ir.Value | None]) -> str:
        devices = [d for v in inputs if v is not None and (d := facts(v).device) not in ("", HOST)]
        return next((device for device in devices if device != "cpu"), devices[0] if devices else self.device)

    def _add(self, operator: str, inputs: list[Any], outputs: list[ir.Value], attributes: dict[str, Any]) -> ir.Node:
        domain, _, op_type = operator.rpartition("::")
        present = {name: value for name, value in attributes.items() if value is not None and value != []}
        node = ir.node(op_type, inputs, present, domain=domain, outputs=outputs, metadata_props=dict(self.facts.stored))
        self.place(node)
        return node
