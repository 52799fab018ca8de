"""From a forward graph to a training graph: forward, a YieldOp, then backward."""

import onnx_ir as ir

from graph_transformers.facts import Effect, Role, facts
from ortmodule.compiler.flow import trained_values
from ortmodule.graph.builder import Builder
from ortmodule.graph.sizes import symbols_in
from ortmodule.graph.values import (
    HOST,
    YIELD,
    device_of,
    shape_of,
    type_of,
)
from ortmodule.operators.autograd import gradient_by_rerunning
from ortmodule.operators.elementwise import convert
from ortmodule.operators.table import traits_of
from ortmodule.settings import Settings


def differentiate(graph: ir.Graph, _: Settings) -> None:
    """Append backward, and its results to the graph's outputs."""
    g, results = Builder(graph), list(graph.outputs)
    for symbol in symbols_in(graph):  # read in forward, so that backward keeps no tensor for the sake of its size
        if reader := g.size(ir.SymbolicDim(symbol)).producer():
            facts(reader).effect = Effect.SIZE
    forward = list(graph)
    _mark_requires_grad(graph)

    differentiable = [value for value in results if facts(value).requires_grad]
    others = [index for index, value in enumerate(results) if value not in differentiable]
    types = list(map(type_of, differentiable))
    pause = g.node(YIELD, results, types, non_differentiable_outputs=others)
    pause.attributes.add(ir.AttrInt64s("full_shape_outputs", [results.index(value) for value in differentiable]))

    gradients = _Gradients(g, dict(zip(differentiable, pause.outputs)))
    for number, node in enumerate(reversed(forward)):
        known = facts(node)
        g.facts.source, g.facts.operator = known.source, known.operator and f"{known.operator}_grad"
        dys = [gradients.total(value) for value in node.outputs]
        if any(dy is not None for dy in dys):
            g.device = device_of(node.outputs[0])
            rule = traits_of(node).gradient or gradient_by_rerunning
            dxs = rule(g, node, *dys)
            if _is_piecewise_linear(node) and dxs[-1] and (last := dxs[-1].producer()):
                known.activation = facts(last).activation = number
            for x, dx in zip(node.inputs, dxs):
                if x is not None and dx is not None and facts(x).requires_grad:
                    gradients.add(x, dx)

    for index, value in reversed(list(enumerate(graph.inputs))):  # so that one node's gradients leave in order
        if (total := gradients.total(value, named=False)) is not None:
            with g.right_after(total):
                graph.outputs.insert(len(results), dx := g.Identity(total, like=value))
            dx.name, facts(dx).gradient_of, facts(dx).sparse = f"{value.name}_grad", index, facts(total).sparse


def _is_piecewise_linear(node: ir.Node) -> bool:
    """Eager's second derivative of such a function is zeros, and not None."""
    is_marked, facts(node).activation = facts(node).activation is not None, None
    return node.op_type in ("Relu", "LeakyRelu") or (node.op_type == "Where" and is_marked)


def _mark_requires_grad(graph: ir.Graph) -> None:
    trained = trained_values(graph)
    for node in graph:
        for value in node.outputs:
            facts(value).requires_grad = value in trained


class _Gradients:
    """Each value's gradient, summed as its parts come, so that they are not all alive at once."""

    def __init__(self, g: Builder, external: dict[ir.Value, ir.Value]) -> None:
        self._g, self._external = g, external
        self._sums: dict[ir.Value, ir.Value] = {}
        self._named = set(external.values())

    def add(self, x: ir.Value, dx: ir.Value) -> None:
        g, known = self._g, self._sums.get(x)
        dx = _unbroadcast(g, dx, x)
        if device_of(x) != HOST:
            dx = convert(g, dx, type_of(x))
        if known is not None:
            sparse = facts(known).sparse or facts(dx).sparse
            dx = g.op("ortmodule::SparseSum" if sparse else "Sum", known, dx, like=x)
            facts(dx).sparse = sparse
        self._sums[x] = dx

    def total(self, x: ir.Value, named: bool = True) -> ir.Value | None:
        inner, external = self._sums.pop(x, None), self._external.get(x)
        if external is not None:
            external.name = f"{x.name}_grad" if inner is None else f"{x.name}_grad_external"
            if inner is None:
                return external
            facts(external).role = Role.JOINED_GRADIENT
            inner = self._g.Add(external, inner)
        if named and inner is not None and inner not in self._named:
            inner.name = f"{x.name}_grad"
            self._named.add(inner)
        return inner


def _unbroadcast(g: Builder, dx: ir.Value, x: ir.Value) -> ir.Value:
    have, want = shape_of(dx), shape_of(x)
    extra = len(have) - len(want)
    stretched = [extra + axis for axis, dim in enumerate(want) if dim == 1 and have[extra + axis] != 1]
    return g.reshape(g.reduce("ReduceSum", dx, [*range(extra), *stretched], keepdims=bool(stretched)), want)
