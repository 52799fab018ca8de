"""Adds the nodes for one ATen call, and knows which values autograd would track."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.capture.symbols import SYMBOLIC, Symbols
from ortmodule.graph.builder import Builder, new_graph
from ortmodule.graph.values import BOOL, FLOATS, INT64, Type, can_have_gradient, dtype_of, is_gpu, rank_of
from ortmodule.operators.aten import add_aten_node
from ortmodule.operators.table import ATEN_ON_GPU, TRANSLATIONS
from ortmodule.private import internals

_STANDARD_DTYPES = {*FLOATS, BOOL, INT64, ir.DataType.INT32, ir.DataType.INT16, ir.DataType.INT8, ir.DataType.UINT8}


class Recorder:
    def __init__(self, symbols: Symbols, eager_rng: bool, translations: Mapping[Any, Any] = TRANSLATIONS) -> None:
        self.g = Builder(new_graph("forward"))
        self.symbols = symbols
        self.eager_rng = eager_rng
        self.translations = translations
        self.differentiable: set[ir.Value] = set()
        self.called = ""  # the operator that the model called, if what is recorded is only a part of it
        self.regions = map(str, itertools.count())  # the names of checkpoints

    def record(
        self, op: Any, arguments: list[Any], types: list[Type], written: Sequence[int] = (), **attributes: Any
    ) -> list[ir.Value]:
        """One new value for each of `types`: the results, then what is written to each tensor in `written`."""
        arguments = [self._computed(argument) for argument in arguments]
        inputs = [x for x in internals.leaves(arguments) if isinstance(x, ir.Value)]
        self.g.device = types[0].device if types else "cpu"
        self.g.facts.operator = self.called or op.overloadpacket.__name__.strip("_")
        values = self._translate(op, arguments, inputs, types, written)
        if values is None:
            values = list(add_aten_node(self.g, op, arguments, written, types, **attributes).outputs)
        return [self.derived(value, inputs) for value in values]

    def derived(self, value: ir.Value, inputs: Sequence[ir.Value]) -> ir.Value:
        if can_have_gradient(value) and not self.differentiable.isdisjoint(inputs):
            self.differentiable.add(value)
        return value

    def detached(self, value: ir.Value) -> ir.Value:
        return self.g.op("ortmodule::StopGradient", value) if value in self.differentiable else value

    def overwrite(self, old: ir.Value, new: ir.Value) -> ir.Value:
        """`new`, in `old`'s place in the autograd graph."""
        new = self.detached(new)
        return self.derived(self.g.op("ortmodule::Overwrite", old, new), [old]) if old in self.differentiable else new

    def _computed(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._computed(item) for item in argument]
        return self.symbols.number(self.g, argument) if isinstance(argument, SYMBOLIC) else argument

    def _translate(
        self, op: Any, arguments: list[Any], inputs: list[ir.Value], types: list[Type], written: Sequence[int]
    ) -> list[ir.Value] | None:
        rule = self.translations.get(op) or self.translations.get(internals.out_of_place(op))
        dtypes = {*map(dtype_of, inputs), *(of.dtype for of in types)}
        if rule is None or not dtypes <= _STANDARD_DTYPES or (self.eager_rng and _draws(op, arguments)):
            return None
        if op in ATEN_ON_GPU and is_gpu(self.g.device) and self.translations is TRANSLATIONS:  # not in an export
            return None
        if any(isinstance(argument, complex) for argument in arguments):
            return None
        try:
            found = rule(self.g, types if internals.returns_list(op) else types[0], *arguments)
        except OverflowError:  # a constant that its dtype cannot hold: ATen knows what that means
            return None
        if found is None:
            return None
        values = [found] if isinstance(found, ir.Value) else found
        return [self._typed(value, of, inputs) for value, of in zip(values, types, strict=True)]

    def _typed(self, value: ir.Value, of: Type, inputs: list[ir.Value]) -> ir.Value:
        """Each tensor gets a value of its own, so that a gradient belongs to one tensor alone."""
        assert rank_of(value) == len(of.shape), f"rank {rank_of(value)} where torch has {of.shape}"
        value = self.g.cast(value, of.dtype)
        if value.producer() is None or value in inputs:
            return self.g.Identity(value, like=of)
        value.shape, facts(value).device = ir.Shape(of.shape), of.device
        return value


def _draws(op: Any, arguments: list[Any]) -> bool:
    rate = dict(zip(internals.argument_names(op), arguments)).get("dropout_p")
    return internals.is_random(op) and rate != 0
