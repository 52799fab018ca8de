"""Operators that steer differentiation, and gradients that are borrowed from torch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from graph_transformers.facts import Effect, facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.copying import copy_nodes, extract
from ortmodule.graph.values import YIELD, inputs_of, type_of
from ortmodule.operators.table import Call, Wants, bind, binder, gradient, kernel, no_gradient, traits
from ortmodule.private import internals

traits("ortmodule::StopGradient", "ortmodule::After", "ortmodule::CustomGradient", marker=0)
traits("ortmodule::Overwrite", marker=1)
traits("ortmodule::AutogradGrad", needs_host=True)
traits(YIELD, effect=Effect.YIELD)


@kernel("ortmodule::StopGradient")
def stop_gradient(x: Tensor) -> Tensor:
    return x.detach()


no_gradient("ortmodule::StopGradient")


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor) -> Tensor:
        return new.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return dy, None


@kernel("ortmodule::Overwrite")
def overwrite(old: Tensor, new: Tensor) -> Tensor:
    """`new`, with its gradient going to `old`: a write that autograd does not see."""
    return _StraightThrough.apply(old, new) if old.requires_grad and torch.is_grad_enabled() else new


@gradient("ortmodule::Overwrite")
def _overwrite_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    return [dy]


@kernel("ortmodule::SparseSum")
def sparse_sum(*terms: Tensor) -> Tensor:
    first, *others = sorted(terms, key=lambda term: term.is_sparse)
    return sum(others, first) if others else first.clone()


class Recording:
    """One call as autograd recorded it. It holds what autograd saved, and no results."""

    def __init__(self, inputs: list[Tensor], outputs: list[Any]) -> None:
        self.inputs = inputs
        self.edges = [get_gradient_edge(y) if getattr(y, "requires_grad", False) else None for y in outputs]

    @classmethod
    def run(cls, function: Callable[..., list[Any]], inputs: Sequence[Any], wanted: Sequence[int], detach: bool) -> Any:
        """The outputs of `function`, then its recording. Without `detach`, both join the caller's autograd graph."""
        inputs = list(inputs)
        with torch.enable_grad():
            for index in wanted:
                x = inputs[index]
                inputs[index] = x.detach().requires_grad_() if detach or not x.requires_grad else x.view_as(x)
            outputs = function(*inputs)
        recording = cls([inputs[index] for index in wanted], outputs)
        return [*(y.detach() if detach and isinstance(y, Tensor) else y for y in outputs), recording]

    def gradients(self, dys: Sequence[Tensor | None]) -> Any:
        arrived = [(edge, dy) for edge, dy in zip(self.edges, dys) if edge is not None and dy is not None]
        found: Sequence[Tensor | None] = [None] * len(self.inputs)
        if arrived:
            edges, given = zip(*arrived)
            again = torch.is_grad_enabled()
            keeps = again or internals.backward_retains_graph()
            found = torch.autograd.grad(edges, self.inputs, given, keeps, create_graph=again, allow_unused=True)
        gradients = [torch.zeros_like(x) if dx is None else dx for x, dx in zip(self.inputs, found)]
        return gradients[0] if len(gradients) == 1 else gradients


def gradient_by_rerunning(g: Builder, node: ir.Node, *dys: ir.Value | None) -> list[ir.Value | None]:
    """The gradient of an operator that has no rule: backward runs its kernel once more, under autograd."""
    wanted = [index for index, value in enumerate(node.inputs) if value and facts(value).requires_grad]
    body = extract(node.op_type, [node], list(dict.fromkeys(inputs_of(node))), node.outputs)
    types = [type_of(value) for value in inputs_of(node) if facts(value).requires_grad]
    rerun = g.node("ortmodule::AutogradGrad", [*node.inputs, *dys], types, forward=body, differentiable_args=wanted)
    gradients = dict(zip(wanted, rerun.outputs))
    return [gradients.get(index) for index in range(len(node.inputs))]


@binder("ortmodule::AutogradGrad")
def _bind_rerun(node: ir.Node) -> Call:
    (forward,) = node.attributes["forward"].as_graph()
    wanted, call, count = (
        node.attributes["differentiable_args"].as_ints(),
        bind(forward, fast=False),
        len(forward.inputs),
    )

    def run(*inputs: Any) -> list[Any]:
        outputs = call.function(*inputs, **call.keywords)
        return [outputs] if len(forward.outputs) == 1 else list(outputs)

    def autograd_grad(*inputs: Any) -> Any:
        *_, recording = Recording.run(run, inputs[:count], wanted, detach=not torch.is_grad_enabled())
        return recording.gradients(inputs[count:])

    wants = [Wants.TENSOR if index in wanted else kind for index, kind in enumerate(call.wants)]
    return Call(autograd_grad, wants + [Wants.TENSOR] * len(forward.outputs), is_view=True)


# A torch.autograd.Function is `CustomGradient(*results, *arguments, *saved)`, which gives its results unchanged.
# Its graph `backward` takes the results' gradients and the saved values, and gives the arguments' gradients.


def custom_parts(node: ir.Node, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
    results, arguments = len(node.outputs), len(node.attributes["backward"].as_graph().outputs)
    return inputs[:results], inputs[results : results + arguments], inputs[results + arguments :]


@gradient("ortmodule::CustomGradient")
def _custom_gradient(g: Builder, node: ir.Node, *dys: ir.Value | None) -> list[ir.Value | None]:
    backward = node.attributes["backward"].as_graph()
    results, _, saved = custom_parts(node, node.inputs)
    given = [g.full(y, 0) if dy is None else dy for y, dy in zip(node.outputs, dys)]
    # Read through the node, so that a second derivative comes back through this same rule.
    saved = [node.outputs[results.index(value)] if value in results else value for value in saved]
    copies = dict(zip(backward.inputs, [*given, *saved], strict=True))
    copy_nodes(g, backward, copies, keep_names=False)
    arrived = [dy for dy in dys if dy is not None]
    return [None] * len(results) + [g.op("ortmodule::After", copies[dx], *arrived) for dx in backward.outputs]


@kernel("ortmodule::After")
def after(x: Tensor, *_: Tensor) -> Tensor:
    """`x`, once the other inputs exist: a backward that ignores its gradient still runs only if one arrives."""
    return x
