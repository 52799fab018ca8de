"""The collectives of backward.

A gradient lies as its value does, but is whole where the value is a partial sum. Differentiating the local work keeps
to that, with one exception: where a replicated value meets a sharded one, each rank gets only its share of the
gradient. As in eager, the sum stays pending through views and casts, until the value's placement changes or the graph
begins. So the tracer leaves marks, and they become `CustomGradient` nodes once all readers of a value are known.
"""

import collections
import functools
import math
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import facts
from graph_transformers.passes import remove_dead_nodes
from ortmodule.capture.recorder import Recorder
from ortmodule.capture.tracer import Tracer
from ortmodule.graph.builder import Builder
from ortmodule.graph.copying import extract
from ortmodule.graph.values import HOST, INT64, Type, can_have_gradient, inputs_of, new_value, operator_of, type_of
from ortmodule.operators.table import is_differentiable, traits_of
from ortmodule.private import dtensor, internals

Axes = frozenset[tuple[Any, int]]  # each a mesh and one of its dimensions

_MARK = "ortmodule::Placed"
_NONE: Axes = frozenset()


class _Conversion(NamedTuple):
    like: Tensor  # the local result
    spec: Any  # of the result
    target: Sequence[Any]  # the placements that the gradient goes to


class Gradients:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._marks: list[Axes | _Conversion] = []  # a node has the index, so that a copy of it is marked too
        self._bodies: dict[Hashable, ir.Graph] = {}
        self._sent: dict[ir.Value, dict[tuple[ir.Node, int], Axes]] = collections.defaultdict(dict)  # by each reader
        self._sizes = Builder(recorder.g.graph)

    def shared(self, x: ir.Value, axes: Axes) -> ir.Value:
        """`x`, for a reader that gives each rank along `axes` its own share of the gradient."""
        return self._mark(axes, x, x)

    def converted(self, x: ir.Value, y: ir.Value, like: Tensor, spec: Any, target: Sequence[Any]) -> ir.Value:
        """`y`, whose gradient is redistributed to `target` and becomes that of `x`."""
        return self._mark(_Conversion(like, spec, target), x, y)

    def _mark(self, mark: Axes | _Conversion, x: ir.Value, y: ir.Value) -> ir.Value:
        self._marks.append(mark)
        return self._recorder.derived(self._recorder.g.op(_MARK, x, y, like=y, mark=len(self._marks) - 1), [x])

    def resolve(self, may_be_partial: Container[ir.Value]) -> dict[ir.Value, Axes]:
        """Replace the marks. Gives the sums that are pending for each input."""
        graph = self._recorder.g.graph
        if not self._marks:
            return {}
        for node in list(reversed(graph)):
            is_mark = operator_of(node) == _MARK
            flows = any(y in self._sent or y.is_graph_output() for y in node.outputs)
            passes = is_mark or (len(node.outputs) == 1 and (traits_of(node).view or node.op_type == "Cast"))
            pending = _NONE.union(*(self._join(y, passes) for y in node.outputs))
            if is_mark:
                self._replace(node, pending, flows)
            elif flows and is_differentiable(node):
                for index, x in enumerate(node.inputs):
                    if x is not None and x.const_value is None and can_have_gradient(x):
                        self._sent[x][node, index] = pending
        return {x: self._join(x, x in may_be_partial) for x in graph.inputs}

    def _replace(self, node: ir.Node, pending: Axes, flows: bool) -> None:
        mark, (x, y), result = self._marks[number := node.attributes["mark"].as_int()], inputs_of(node), node.outputs[0]
        if isinstance(mark, _Conversion):
            mesh, placements = mark.spec.mesh, dtensor.whole_for_partial(mark.spec.placements)
            arriving = [dtensor.Partial() if (mesh, dim) in pending else each for dim, each in enumerate(placements)]
            if flows and (x is not y or arriving != list(mark.target)):
                specs = [dtensor.placed(mark.spec, each) for each in (arriving, mark.target)]
                body = self._body((number, pending), y, mark.like, lambda dy: dtensor.redistribute_local(dy, *specs))
                y = self._custom_gradient(Builder.beside(node), x, y, body)
            pending = _NONE
        else:
            pending |= mark
        if flows and y is x:  # an Identity stays, as the reader that sends this gradient
            y = Builder.beside(node).Identity(x, like=x)
            self._sent[x][y.producer(), 0] = pending  # type: ignore[index]
        result.replace_all_uses_with(y)
        self._recorder.g.graph.remove(node, safe=True)

    def _join(self, x: ir.Value, may_be_partial: bool) -> Axes:
        """Bring the gradients from the readers of `x` to one placement. Gives the sums that are then pending."""
        sent = self._sent.get(x, {})
        axes = _NONE.union(*sent.values())
        if not axes:
            return _NONE
        stays_pending = may_be_partial and not x.is_graph_output()
        g, partial = Builder(self._recorder.g.graph), x
        readers = [(reader, own) for reader, own in sent.items() if own or stays_pending]
        if producer := x.producer():
            g.facts.recompute = facts(producer).recompute
        with g.right_after(x):
            if not stays_pending:
                like = self._recorder.symbols.fake_of(type_of(x))
                body = self._body((type_of(x), axes), x, like, functools.partial(_sum_over, axes))
                partial = self._custom_gradient(g, x, x, body)
            for (reader, index), own in readers:
                reader.replace_input_with(index, with_share_of_gradient(g, partial, axes - own))
        return axes if stays_pending else _NONE

    def _custom_gradient(self, g: Builder, x: ir.Value, y: ir.Value, body: ir.Graph) -> ir.Value:
        sizes = [self._sizes.size(ir.SymbolicDim(value.name)) for value in body.inputs[1:]]
        copy = extract("backward", list(body), body.inputs, body.outputs)
        result = g.op("ortmodule::CustomGradient", g.op("ortmodule::StopGradient", y), x, *sizes, like=y, backward=copy)
        self._sent[x][result.producer(), 1] = _NONE  # type: ignore[index]
        return result

    def _body(self, key: Hashable, y: ir.Value, like: Tensor, backward: Callable[[Tensor], Tensor]) -> ir.Graph:
        """`backward` as a graph. Its inputs are the gradient of `y`, then the symbols that it reads."""
        if key not in self._bodies:
            symbols = self._recorder.symbols
            tracer = Tracer(Recorder(symbols, eager_rng=True))
            graph, dy = tracer.recorder.g.graph, like.new_empty(like.shape)
            graph.inputs.append(tracer.track(dy, new_value(type_of(y), "dy")).value)
            graph.inputs.extend(new_value(Type(INT64, (), HOST), name) for name in symbols.names())
            with internals.without_autocast(), torch.no_grad(), tracer:
                dx = backward(dy)
            graph.outputs.append(tracer.recorder.g.Identity(tracer.read(dx)))
            remove_dead_nodes(graph)
            graph.inputs[1:] = [value for value in graph.inputs[1:] if value.uses()]
            self._bodies[key] = graph
        return self._bodies[key]


def with_share_of_gradient(g: Builder, x: ir.Value, axes: Axes) -> ir.Value:
    """`x`, with its gradient divided among the ranks along `axes`."""
    ranks = math.prod(mesh.size(dim) for mesh, dim in axes)
    return x if ranks == 1 else g.op("ortmodule::Overwrite", g.Div(x, ranks), g.op("ortmodule::StopGradient", x))


def _sum_over(axes: Axes, dy: Tensor) -> Tensor:
    for axis in sorted(axes, key=lambda axis: (axis[1], axis[0].get_group(axis[1]).group_name)):
        dy = dtensor.all_reduce(dy, "sum", axis) if axis[0].size(axis[1]) > 1 else dy
    return dy
