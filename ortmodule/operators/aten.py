"""`org.pytorch.aten::ATen`: any PyTorch operator as an ONNX node, with the gradient that autograd gives it.

Each argument of the schema is an input, in order; an absent input is None. Attributes say how to read them:

    operator, overload_name     the operator; outside ATen, `namespace::name`
    scalar_args                 the inputs that are passed as Python values: numbers, lists of numbers and strings
    cpu_input_args              the inputs that stay on the CPU while the node runs on another device
    list_args, list_sizes       the arguments that are lists, and how many inputs each of them spans
    written_args                the inputs that the operator changes. It gets copies, which are outputs too
    copied_args                 those of them that are copies already
    autocast                    the dtype of autocast, if the operator must run under it
    differentiable_args         the inputs whose gradients are wanted. The last output is then a context for `ATenGrad`
    sparse_gradient             the gradient of the first input is a sparse tensor
"""

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import Effect, Role, facts
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import (
    HOST,
    INT64,
    TORCH_DTYPES,
    Type,
    attributes_of,
    device_of,
    dtype_of,
    inputs_of,
    is_gpu,
    operator_of,
    type_of,
)
from ortmodule.operators.autograd import Recording
from ortmodule.operators.table import Call, Wants, binder, gradient, traits
from ortmodule.private import dtensor, internals
from ortmodule_kernels import recurrent

ATEN = "org.pytorch.aten::ATen"

traits(ATEN, "ortmodule::ATenGrad", needs_host=True)

_NORMS_AND_POOLS = {"batch_norm", "group_norm", "max_pool2d"}
_ENUMS = torch.dtype | torch.layout | torch.memory_format


def add_aten_node(
    g: Builder,
    op: Any,
    arguments: Sequence[Any],
    written: Sequence[int],
    types: list[Type],
    autocast: str | None = None,
) -> ir.Node:
    """`arguments` are in schema order, and `written` are the positions of those that `op` changes."""
    inputs: list[ir.Value | None] = []
    attributes: dict[str, list[int]] = {name: [] for name in ("scalar_args", "list_args", "list_sizes", "written_args")}
    for position, argument in enumerate(arguments):
        spread = isinstance(argument, list) and (
            not argument or not all(type(x) is type(argument[0]) for x in argument)
        )
        if spread or (isinstance(argument, list) and not isinstance(argument[0], int | float)):
            attributes["list_args"].append(position)
            attributes["list_sizes"].append(len(argument))
        for item in argument if position in attributes["list_args"] else [argument]:
            is_tensor = isinstance(item, ir.Value) and device_of(item) != HOST
            if item is not None and not is_tensor:
                attributes["scalar_args"].append(len(inputs))
            if is_tensor and position in written:
                attributes["written_args"].append(len(inputs))
            inputs.append(item if item is None or isinstance(item, ir.Value) else g.constant(_encode(item)))
    if g.device != "cpu":
        attributes["cpu_input_args"] = [i for i, v in enumerate(inputs) if v and device_of(v) in ("cpu", HOST)]
    name, overload = internals.name_of(op)
    is_sparse = any(x is True and key.startswith("sparse") for key, x in zip(internals.argument_names(op), arguments))
    names = {"operator": name.removeprefix("aten::"), "overload_name": overload or None}
    node = g.node(
        ATEN, inputs, types, **names, **attributes, autocast=autocast, sparse_gradient=1 if is_sparse else None
    )
    if dtensor.is_collective(op):
        facts(node).effect = Effect.COLLECTIVE
    elif internals.has_effect(op):
        facts(node).effect = Effect.RANDOM if internals.is_random(op) else Effect.OTHER
    return node


def aten_name(node: ir.Node) -> str:
    """Of the operator, if it is an ATen node."""
    return node.attributes["operator"].as_string() if operator_of(node) == ATEN else ""


def _encode(argument: Any) -> Any:
    if isinstance(argument, dtensor.ProcessGroup):
        return argument.group_name.encode()
    if isinstance(argument, _ENUMS | torch.device | str):
        return str(argument).encode()
    if not isinstance(argument, int | float | complex | list):
        raise NotImplementedError(f"an argument of type {type(argument).__name__} has no place in a graph")
    return argument


def _decode(text: str) -> Any:
    found = getattr(torch, text.removeprefix("torch."), None) if text.startswith("torch.") else None
    return found if isinstance(found, _ENUMS) else text


class _FailedAssertion(AssertionError, RuntimeError):
    """Dynamo writes both `assert tensor` and torch's own checks as `_assert_async`."""


def _check(op: Any, *arguments: Any) -> None:
    try:
        op(*arguments)
    except RuntimeError as error:
        raise _FailedAssertion(*error.args) from None


def _under_autocast(op: Any, autocast: torch.dtype, dtype: torch.dtype, *arguments: Any) -> list[Tensor]:
    with torch.autocast(arguments[0].device.type, autocast, cache_enabled=False):
        return [y.to(dtype) for y in op(*arguments)]  # which they are, unless cuDNN has been switched off since


def _shares_nothing(node: ir.Node) -> bool:
    """Whether its results and its gradients are all new tensors, which saves a GPU a launch to copy each."""
    is_known = aten_name(node) in _NORMS_AND_POOLS or "autocast" in node.attributes
    return is_known and is_gpu(device_of(node.outputs[0]))


@binder(ATEN)
def _bind(node: ir.Node) -> Call:
    return _prepare(node, record=False)


@binder(ATEN, fast=True)
def _bind_fast(node: ir.Node) -> Call:
    return _prepare(node, record=True)


def _prepare(node: ir.Node, record: bool) -> Call:
    attributes = attributes_of(node)
    op = internals.find_operator(attributes["operator"], attributes.get("overload_name", ""))
    keywords, is_view = internals.keyword_names(op), internals.may_alias(op) and not _shares_nothing(node)
    if record and attributes["operator"] in recurrent.GATES and not is_gpu(device_of(node.outputs[0])):
        op = functools.partial(recurrent.run, attributes["operator"])
    if attributes["operator"] == "_assert_async":
        op = functools.partial(_check, op)
    if "autocast" in attributes:
        op = functools.partial(
            _under_autocast, op, _decode(attributes["autocast"]), TORCH_DTYPES[dtype_of(node.outputs[0])]
        )
    lists = list(zip(attributes.get("list_args", ()), attributes.get("list_sizes", ())))
    written, wanted = attributes.get("written_args", ()), attributes.get("differentiable_args", ())
    to_copy = [index for index in written if index not in attributes.get("copied_args", ())]
    strings = [i for i, value in enumerate(node.inputs) if value and value.dtype == ir.DataType.STRING]
    results = len(node.outputs) - len(written) - bool(wanted)

    def call(*inputs: Any) -> list[Any]:
        arguments = list(inputs)
        for index in strings:
            arguments[index] = _decode(arguments[index])
        for index in to_copy:
            arguments[index] = arguments[index].clone()
        changed = [arguments[index] for index in written]
        for position, size in lists:
            arguments[position : position + size] = [arguments[position : position + size]]
        split = len(arguments) - len(keywords)
        result = op(*arguments[:split], **dict(zip(keywords, arguments[split:])))
        found = [result] if isinstance(result, Tensor) else [x for x in internals.leaves(result) if x is not None]
        return [x for x in found if not any(x is y for y in changed)][:results] + changed

    def run(*inputs: Any) -> Any:
        outputs = Recording.run(call, inputs, wanted, detach=record) if wanted else call(*inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    run.__name__ = f"aten_{attributes['operator']}"
    wants = dict.fromkeys(attributes.get("cpu_input_args", ()), Wants.CPU_TENSOR)
    wants |= dict.fromkeys(attributes.get("scalar_args", ()), Wants.PYTHON)
    return Call(run, [wants.get(index, Wants.TENSOR) for index in range(len(node.inputs))], is_view=is_view)


@gradient(ATEN)
def _aten_gradient(g: Builder, node: ir.Node, *dys: ir.Value | None) -> list[ir.Value | None]:
    wanted = [index for index, value in enumerate(node.inputs) if value and facts(value).requires_grad]
    node.attributes.add(ir.AttrInt64s("differentiable_args", wanted))
    node.resize_outputs(len(node.outputs) + 1)
    context = node.outputs[-1]
    context.name, context.dtype, context.shape = f"{node.outputs[0].name}_context", INT64, ir.Shape([])
    facts(context).device, facts(context).role = HOST, Role.RECORDING
    types = [type_of(value) for value in inputs_of(node) if facts(value).requires_grad]
    backward = g.node("ortmodule::ATenGrad", [context, *dys], types, unshared=1 if _shares_nothing(node) else None)
    gradients = dict(zip(wanted, backward.outputs))
    if node.attributes.get_int("sparse_gradient"):
        facts(gradients[0]).sparse = True
    return [gradients.get(index) for index in range(len(node.inputs))]


@binder("ortmodule::ATenGrad")
def _bind_gradient(node: ir.Node) -> Call:
    wants = [Wants.PYTHON] + [Wants.TENSOR] * (len(node.inputs) - 1)
    return Call(aten_grad, wants, is_view="unshared" not in node.attributes)


def aten_grad(context: Recording, *dys: Tensor | None) -> Any:
    return context.gradients(dys)
