"""Calls nodes' definitions, with each input in the form that they ask for, and folds what can be known beforehand."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ortmodule.interchange.definitions.table import Form, Kind
from ortmodule.interchange.nodes import Graph, Node
from ortmodule.interchange.numbers import Numbers, compute_on_sizes
from ortmodule.private.opaque import driver, real_tensors

READS_TYPE_OF = {"Shape": 0, "Size": 0, "CastLike": 1}  # the input whose elements these operators do not look at


@dataclass
class Known:
    constants: dict[int, Numbers]
    lazy: dict[int, Node]  # the node that computes each lazy value
    statistics: set[int]


class _Subgraph(functools.partial):
    """A subgraph, as control flow calls it."""

    def empty_outputs(self, device: torch.device) -> list[Tensor]:
        """What no trips add up to."""
        graph: Graph = self.args[0]
        return [torch.empty(0, *shape, dtype=dtype, device=device) for dtype, shape in graph.output_types]


class Evaluator:
    """One run of one step, on real or on fake tensors."""

    def __init__(
        self,
        known: Known,
        values: dict[int, Any],
        device: torch.device,
        training: bool,
        run_subgraph: Callable[..., Any],
    ) -> None:
        self.known, self.values, self.device, self.training = known, values, device, training
        self._run_subgraph = run_subgraph
        self._folded: dict[int, Numbers | None] = {}

    @driver
    def run(self, nodes: Sequence[Node], outputs: Sequence[int]) -> list[Any]:
        for node in nodes:
            self._evaluate(node)
        return [self.values[value] for value in outputs]

    @driver
    def _evaluate(self, node: Node) -> None:
        try:
            arguments = [self._argument(value, node.definition.form(i)) for i, value in enumerate(node.inputs)]
            results = node.definition.function(*arguments, **self._keywords(node, self.device))
            if node.operator in ("Shape", "Size"):
                results = Numbers.of_sizes(results).tensor(self.device)
            self.values.update(zip(node.outputs, _as_tuple(results)[: len(node.outputs)], strict=True))
        except Exception as error:
            error.add_note(f"in the ONNX node {node.name!r} ({node.operator})")
            raise

    def _keywords(self, node: Node, device: torch.device | str) -> dict[str, Any]:
        follows_mode = node.operator != "BatchNormalization" or self.known.statistics.issuperset(node.inputs[3:])
        context: dict[str, Any] = {
            "outputs": len(node.outputs),
            "training": self.training and follows_mode,
            "device": device,
        }
        if node.definition.reads("input_dtype"):
            context["input_dtype"] = self._numbers(node.inputs[0]).dtype
        subgraphs = {name: _Subgraph(self._run_subgraph, graph, self) for name, graph in node.subgraphs.items()}
        return (
            node.attributes | subgraphs | {key: value for key, value in context.items() if node.definition.reads(key)}
        )

    def _argument(self, value: int | None, form: Form) -> Any:
        if value is None:
            return None
        if form in (Form.NUMBER, Form.LIST):
            return _in_form(self._numbers(value), form)
        if form is Form.EITHER and (found := self._fold(value)) and not found.shape:
            return found.items[0]
        return self._tensor(value)

    def _tensor(self, value: int) -> Any:
        if value not in self.values:
            if found := self._fold(value):
                self.values[value] = found.tensor(self.device)
            else:
                self._evaluate(self.known.lazy[value])
        return self.values[value]

    def _numbers(self, value: Any) -> Numbers:
        """A value that is not lazy is read from its tensor. The schedule lets that happen only between graphs."""
        return self._fold(value, force=True) or Numbers.of(self.values[value])

    def _fold(self, value: int, force: bool = False) -> Numbers | None:
        """Without `force`, a fold neither fixes a symbolic size nor makes much from little."""
        node = self.known.lazy.get(value)
        if node is None:
            return self.known.constants.get(value)
        if value not in self._folded or (force and not self._folded[value]):
            results = self._fold_node(node, force)
            self._folded.update(zip(node.outputs, results) if results else dict.fromkeys(node.outputs))
        return self._folded[value]

    def _fold_node(self, node: Node, force: bool) -> Sequence[Numbers] | None:
        if node.definition.kind is Kind.GROWING and not force:
            return None
        operands: list[Any] = []
        for index, value in enumerate(node.inputs):
            if value is None:
                operands.append(None)
            elif index == READS_TYPE_OF.get(node.operator):
                like = self._fold(value) or self._tensor(value)
                if node.operator != "CastLike":
                    return [Numbers.of_sizes(node.definition.function(like, **node.attributes))]
                operands.append(Numbers((0,), (), like.dtype))
            elif found := self._fold(value, force):
                operands.append(found)
            else:
                return None
        with real_tensors():
            if not any(operand and operand.is_symbolic for operand in operands):
                return list(map(Numbers.of, self._call(node, operands)))
            if node.definition.kind is Kind.MOVING:
                return self._move(node, operands, force)
            if not force:
                return None
            if found := compute_on_sizes(node.operator, operands, node.attributes):
                return [found]
            return list(map(Numbers.of, self._call(node, operands)))

    def _move(self, node: Node, operands: list[Any], force: bool) -> list[Numbers] | None:
        count = len(operands) if node.operator == "Concat" else 1
        if not force and any(operand and operand.is_symbolic for operand in operands[count:]):
            return None
        items: list[Any] = []
        places = []
        for operand in operands[:count]:
            places.append(operand.places(len(items)))
            items += operand.items
        moved = map(Numbers.of, self._call(node, [*places, *operands[count:]]))
        return [Numbers(tuple(items[i] for i in result.items), result.shape, operands[0].dtype) for result in moved]

    def _call(self, node: Node, operands: list[Any]) -> tuple[Tensor, ...]:
        arguments = [
            _in_form(x.fixed(), node.definition.form(i)) if isinstance(x, Numbers) else x
            for i, x in enumerate(operands)
        ]
        return _as_tuple(node.definition.function(*arguments, **self._keywords(node, "cpu")))[: len(node.outputs)]


def _in_form(numbers: Numbers, form: Form) -> Any:
    if form is Form.NUMBER and len(numbers.items) != 1:
        raise ValueError(f"expected one number, not a tensor of shape {numbers.shape}")
    return (
        numbers.items[0] if form is Form.NUMBER else list(numbers.items) if form is Form.LIST else numbers.tensor("cpu")
    )


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
