"""Operators of the user's own."""

import json
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.graph.builder import OPSETS, Builder
from ortmodule.graph.values import Type, attributes_of, inputs_of, type_of
from ortmodule.interchange.definitions import quantized
from ortmodule.interchange.definitions.table import DEFINITIONS, Kind, define
from ortmodule.operators import table
from ortmodule.operators.table import OPERATORS, Call, Wants
from ortmodule.session.signatures import signature_of

_OPERATORS: set[str] = set()


def register_operator(
    name: str, forward: Callable[..., Any], gradient: Callable[..., Any], *, like: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Add the operator `domain::Name`, for ONNX files and rule files. Gives a function that calls it from PyTorch.

    `forward(*inputs, **attributes)` gives a tensor or a tuple of them. `gradient(*output_gradients, *inputs,
    **attributes)` gives one gradient, or None, for each input. Neither may change its arguments. Attributes are
    numbers, strings and lists of them. Shapes are found by calling `forward` on tensors that have no values; if it
    needs values, give `like`, a function that returns tensors of the outputs' shapes and dtypes.
    """
    if not re.fullmatch(r"[A-Za-z_][\w.]*::[A-Za-z_]\w*", name, flags=re.ASCII):
        raise ValueError(f"an operator's name is 'domain::Name', not {name!r}")
    domain, is_built_in = name.partition("::")[0], name in DEFINITIONS and name not in _OPERATORS
    if is_built_in and DEFINITIONS[name].function.__module__ == quantized.__name__:
        is_built_in = False  # programs that had to define these for themselves keep working
    if is_built_in or domain in ("ai.onnx", "ortmodule", "org.pytorch.aten"):
        raise ValueError(f"{name} is reserved; register_kernel adds an implementation to an existing operator")
    signature = signature_of(forward)

    def gradients(dys: Sequence[Tensor], inputs: Sequence[Tensor], attributes: dict[str, Any]) -> list[Tensor]:
        found = _listed(gradient(*dys, *inputs, **attributes))
        if len(found) != len(inputs):
            raise ValueError(f"the gradient of {name} gave {len(found)} results for {len(inputs)} inputs")
        return [torch.zeros_like(x) if dx is None else _checked(name, dx, x) for x, dx in zip(inputs, found)]

    def objection(**attributes: Any) -> str | None:
        try:
            signature.bind_partial(**attributes)
            json.dumps(attributes)
        except TypeError as error:
            return str(error)
        return None

    for each in (name, f"{name}Grad"):  # a notebook's cell may run again
        OPERATORS.pop(each, None)
    op = _add_to_torch(name, forward, gradients, like or forward)
    _add_to_table(name, op, forward, gradients)

    def call(*inputs: Tensor, **attributes: Any) -> Any:
        outputs = op(list(inputs), _encoded(*attributes.items()))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    _OPERATORS.add(name)
    OPSETS.setdefault(domain, 1)
    return define(name, kind=Kind.TENSORS_ONLY, outputs=sys.maxsize, unless=objection)(call)


@torch.compiler.assume_constant_result
def _encoded(*attributes: tuple[str, Any]) -> str:
    return json.dumps(dict(attributes))


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _checked(name: str, dx: Tensor, x: Tensor) -> Tensor:
    if dx.shape != x.shape:
        raise ValueError(f"the gradient of {name} has the shape {list(dx.shape)} for an input of {list(x.shape)}")
    return dx.to(x.dtype)


def _add_to_torch(
    name: str, forward: Callable[..., Any], gradients: Callable[..., Any], like: Callable[..., Any]
) -> Any:
    """As a torch operator it is captured whole, and works in eager too."""
    short = re.sub(r"\W+", "_", name)

    @torch.library.custom_op(f"ortmodule::{short}", mutates_args=())
    def op(inputs: list[Tensor], attributes: str) -> list[Tensor]:
        return [y.clone() for y in _listed(forward(*inputs, **json.loads(attributes)))]

    def save(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[0])
        ctx.attributes = json.loads(inputs[1])

    op.register_fake(lambda inputs, text: [y.clone() for y in _listed(like(*inputs, **json.loads(text)))])
    op.register_autograd(lambda ctx, dys: (gradients(dys, ctx.saved_tensors, ctx.attributes), None), setup_context=save)
    return getattr(torch.ops.ortmodule, short).default


def _add_to_table(name: str, op: Any, forward: Callable[..., Any], gradients: Callable[..., Any]) -> None:
    table.TRANSLATIONS.pop(op, None)

    @table.translation(op)
    def translate(g: Builder, out: list[Type], inputs: list[ir.Value], attributes: str) -> Any:
        return g.node(name, inputs, out, **json.loads(attributes)).outputs

    @table.binder(name)
    def bind(node: ir.Node) -> Call:
        def run(*inputs: Tensor, **attributes: Any) -> Any:
            outputs = _listed(forward(*inputs, **attributes))
            return outputs[0] if len(outputs) == 1 else outputs

        return Call(run, [Wants.TENSOR] * len(node.inputs), attributes_of(node), is_view=True)

    @table.gradient(name)
    def differentiate(g: Builder, node: ir.Node, *dys: ir.Value | None) -> Any:
        operands = [*(g.full(y, 0) if dy is None else dy for y, dy in zip(node.outputs, dys)), *node.inputs]
        return g.node(f"{name}Grad", operands, list(map(type_of, inputs_of(node))), **attributes_of(node)).outputs

    @table.binder(f"{name}Grad")
    def bind_gradient(node: ir.Node) -> Call:
        count = len(node.outputs)

        def run(*operands: Tensor, **attributes: Any) -> Any:
            found = gradients(operands[:-count], operands[-count:], attributes)
            return found[0] if count == 1 else found

        return Call(run, [Wants.TENSOR] * len(node.inputs), attributes_of(node), is_view=True)
