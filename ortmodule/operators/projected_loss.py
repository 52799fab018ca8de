"""A final projection and its cross entropy, as one operator. `compiler/forward/heads.py` makes the nodes.

    loss, rows, statistics = ProjectedCrossEntropy(
        x, weight, bias, labels, class_weights, logits, watch, needed, targets)

`logits` is given when the graph computes them anyway. The gradient goes straight to `x`, `weight` and `bias`, unless
the logits are a result of the graph and the `watch` finds that somebody looks at their gradient. A row that is not
`needed` is one whose loss a mask discards, so any finite number will do for it. Soft labels are the `targets`,
which may be left off.

Without `logits`, differentiation adds a fourth result: a head start on the gradients of the operands in `of`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import (
    HOST,
    INT64,
    TORCH_DTYPES,
    Type,
    attributes_of,
    dtype_of,
    inputs_of,
    operator_of,
    type_of,
)
from ortmodule.operators.autograd import Recording
from ortmodule.operators.shortcuts import fork
from ortmodule.operators.table import Call, Wants, binder, gradient, kernel, traits
from ortmodule.operators.tally import Tally
from ortmodule.private import internals
from ortmodule_kernels import cross_entropy
from ortmodule_kernels.cross_entropy import HeadStart, Operands, Options

PROJECTED_LOSS = "ortmodule::ProjectedCrossEntropy"
_GRADIENT = f"{PROJECTED_LOSS}Grad"  # (dloss, rows, statistics, loan or head start, *operands) -> those in `of`
_BORROW = "ortmodule::Borrow"  # (x) -> (x, loan), where autograd does not check that x is unchanged

_LOGITS, _WATCH, _NEEDED = 5, 6, 7  # among the inputs
_INPUTS = [Wants.TENSOR] * _WATCH + [Wants.PYTHON, Wants.TENSOR, Wants.TENSOR]
_GRADIENT_INPUTS = [Wants.TENSOR] * 3 + [Wants.PYTHON] + [Wants.TENSOR] * len(Operands._fields)

traits(PROJECTED_LOSS, _GRADIENT, _BORROW, needs_host=True)


def has_logits(node: ir.Node) -> bool:
    return node.inputs[_LOGITS] is not None


def _operands(inputs: Sequence[Any]) -> list[Any]:
    return [*inputs[:_WATCH], *inputs[_NEEDED + 1 :]]


def _options(node: ir.Node) -> Options:
    operands = Operands(*(_operands(node.inputs) if operator_of(node) == PROJECTED_LOSS else node.inputs[4:]))
    given = {name: value for name, value in attributes_of(node).items() if name != "of"}
    return Options(**given, has_logits=operands.logits is not None, has_targets=operands.targets is not None)


def _wanted(node: ir.Node) -> list[bool]:
    return [index in node.attributes["of"].as_ints() for index in range(3)]


@binder(PROJECTED_LOSS)
def _bind(node: ir.Node) -> Call:
    options, count = _options(node), len(node.outputs)

    def differentiable_projected_loss(*inputs: Any) -> tuple[Any, ...]:
        loss = cross_entropy.reference(Operands(*_operands(inputs)), options)
        # Only the fast gradient reads the others.
        return (loss, loss.new_empty(0, dtype=torch.int64), loss.new_empty(0, 2), HeadStart())[:count]

    return Call(differentiable_projected_loss, _INPUTS[: len(node.inputs)])


@binder(PROJECTED_LOSS, fast=True)
def _bind_fast(node: ir.Node) -> Call:
    options, count, tally = _options(node), len(node.outputs), Tally()
    wanted = _wanted(node) if any(y.is_graph_output() or y.uses() for y in node.outputs[3:]) else None

    def projected_loss(*inputs: Any) -> tuple[Any, ...]:
        operands = Operands(*_operands(inputs))
        _, rows, _, start = results = cross_entropy.forward(operands, options, inputs[_NEEDED], wanted=wanted)
        tally.add(len(operands.x), len(rows), operands.weight.numel() * ((not options.has_logits) + start.products))
        return results[:count]

    return Call(projected_loss, _INPUTS[: len(node.inputs)], tally=tally)


@gradient(PROJECTED_LOSS)
def _gradient(g: Builder, node: ir.Node, dloss: ir.Value, *_: None) -> list[ir.Value | None]:
    operands, watch = _operands(node.inputs), node.inputs[_WATCH]
    trainable = {index: value for index, value in enumerate(operands) if value and facts(value).requires_grad}
    routes = {tuple(index for index in trainable if index < 3): dloss}
    if watch is not None:
        routes = dict(zip([*routes, (_LOGITS,)], fork(g, dloss, watch)))
    x, weight = inputs_of(node)[:2]
    with g.right_after(node.outputs[0]):  # as in eager, backward reads autocast's copy of the weight
        operands[1] = g.cast(weight, dtype_of(x))
    if (logits := operands[_LOGITS]) is not None:
        with g.right_after(node.outputs[0]):
            operands[_LOGITS], loan = g.node(_BORROW, [logits], [type_of(logits), Type(INT64, (), HOST)]).outputs
    else:
        node.attributes.add(ir.AttrInt64s("of", [index for index in trainable if index < 3]))
        node.resize_outputs(4)
        loan = node.outputs[3]
        loan.name, loan.dtype, loan.shape = f"{node.outputs[0].name}_head_start", INT64, ir.Shape(())
        facts(loan).device = HOST
    found: dict[int, ir.Value] = {}
    for of, dy in routes.items():
        if of and of[0] in trainable:
            types = [type_of(trainable[index]) for index in of]
            inputs = [dy, *node.outputs[1:3], loan, *operands]
            found |= zip(of, g.node(_GRADIENT, inputs, types, **attributes_of(node) | {"of": list(of)}).outputs)
    return [found.get(index) for index in range(_WATCH)]


@binder(_GRADIENT)
def _bind_gradient(node: ir.Node) -> Call:
    options, of = _options(node), node.attributes["of"].as_ints()

    def call(*inputs: Any) -> list[Tensor]:
        operands = Operands(*inputs)
        return [cross_entropy.reference(operands if _LOGITS in of else operands._replace(logits=None), options)]

    def differentiable_projected_loss_grad(dloss: Tensor, *inputs: Any) -> Any:
        operands = list(inputs[3:])
        for index, result in zip(of, node.outputs):
            operands[index] = operands[index].to(TORCH_DTYPES[dtype_of(result)])
        _, recording = Recording.run(call, operands, of, detach=not torch.is_grad_enabled())
        return recording.gradients([dloss])

    return Call(differentiable_projected_loss_grad, _GRADIENT_INPUTS[: len(node.inputs)])


@binder(_GRADIENT, fast=True)
def _bind_fast_gradient(node: ir.Node) -> Call:
    options, of, tally = _options(node), node.attributes["of"].as_ints(), Tally()
    wanted = _wanted(node)
    weight_dtype = TORCH_DTYPES[dtype_of(node.outputs[of.index(1)])] if wanted[1] else None

    def projected_loss_grad(dloss: Tensor, rows: Tensor, statistics: Tensor, loan: Any, *inputs: Any) -> Any:
        operands, own, start = Operands(*inputs), options, loan if isinstance(loan, HeadStart) else HeadStart()
        if isinstance(loan, _Loan) and loan.was_edited():
            operands, own = operands._replace(logits=None), dataclasses.replace(options, has_logits=False)
            _, _, statistics, _ = cross_entropy.forward(operands, own, rows=rows)
        rows, statistics = cross_entropy.rows_with_gradients(dloss, rows, statistics, start, own)
        if _LOGITS in of:
            return cross_entropy.logits_gradient(dloss, rows, statistics, operands, own, inputs[_LOGITS].dtype)
        tally.add(len(operands.x), len(rows), operands.weight.numel() * (sum(wanted[:2]) - start.products))
        gradients = cross_entropy.backward(dloss, rows, statistics, start, operands, own, wanted, weight_dtype)
        return gradients if len(of) > 1 else gradients[0]

    return Call(projected_loss_grad, _GRADIENT_INPUTS[: len(node.inputs)], tally=tally)


class _Loan:
    """Eager's backward does not read the logits, so the caller may edit them. This tells, and holds no memory."""

    def __init__(self, x: Tensor) -> None:
        self._witness = x.detach()
        self._witness.data = x.new_empty(0)
        self._version = internals.versions_of([x])

    def was_edited(self) -> bool:
        return internals.versions_of([self._witness]) != self._version


@kernel(_BORROW, aliases=True)
def borrow(x: Tensor) -> tuple[Tensor, None]:
    return x, None


@kernel(_BORROW, aliases=True, fast=True)
def borrow_unchecked(x: Tensor) -> tuple[Tensor, _Loan]:
    return x.data, _Loan(x)
