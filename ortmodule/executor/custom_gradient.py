"""Runs a `CustomGradient` node differentiably, which takes a plan for its backward."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.executor.plan import Plan
from ortmodule.graph.values import HOST, device_of, inputs_of
from ortmodule.operators.autograd import custom_parts
from ortmodule.operators.table import Call, Wants, binder


@binder("ortmodule::CustomGradient")
def _bind_custom_gradient(node: ir.Node) -> Call:
    graph = node.attributes["backward"].as_graph()
    result_values, _, saved_values = custom_parts(node, node.inputs)

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            results, _, saved = custom_parts(node, inputs)
            results = [result.detach() for result in results]
            saved = [results[result_values.index(v)] if v in result_values else x for v, x in zip(saved_values, saved)]
            ctx.numbers = [None if isinstance(x, Tensor) else x for x in saved]
            ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in saved))
            return results[0] if len(results) == 1 else tuple(results)

        @staticmethod
        def backward(ctx: Any, *dys: Tensor) -> Any:
            saved = [number if x is None else x for x, number in zip(ctx.saved_tensors, ctx.numbers)]
            return (None,) * len(dys) + (*Plan(graph).evaluate([*dys, *saved]),) + (None,) * len(saved)

    wants = [Wants.PYTHON if device_of(value) == HOST else Wants.TENSOR for value in inputs_of(node)]
    return Call(Custom.apply, wants, is_view=True)
