"""`FusedGroup`: one generated kernel. Its attribute `group` says what that computes, and `spare` which
inputs it may write over.
"""

import functools
import json

import onnx_ir as ir
import torch

from ortmodule.graph.values import device_of
from ortmodule.operators.table import Call, Wants, binder
from ortmodule_kernels.generated import kernel_for
from ortmodule_kernels.generated.group import Group, Output, Step

FUSED_GROUP = "ortmodule::FusedGroup"


def describe(group: Group) -> str:
    return json.dumps([group.name, group.steps, group.outputs], default=lambda dtype: str(dtype).removeprefix("torch."))


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Group:
    name, steps, outputs = json.loads(text)
    return Group(
        tuple(Step(op, getattr(torch, dtype), tuple(operands), literal) for op, dtype, operands, literal in steps),
        tuple(Output(tuple(parts), getattr(torch, dtype), *flags) for parts, dtype, *flags in outputs),
        name,
    )


@binder(FUSED_GROUP)
def _bind(node: ir.Node) -> Call:
    group = parse(node.attributes["group"].as_string())
    kernel = kernel_for(group, device_of(node.outputs[0]).partition(":")[0])
    function = kernel.prepare(tuple(node.attributes.get_ints("spare", ())))
    return Call(function, [Wants.TENSOR] * len(group.tensors) + [Wants.PYTHON] * len(group.numbers))
