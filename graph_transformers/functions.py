"""Gives fused operators ONNX function bodies, so that a rewritten model runs in any runtime.

An operator is defined by a rule in `rules/definitions/` that replaces it with standard operators. To define
another, add a rule there. A definition may call another. ONNX cannot infer the type of that call, so give it with
`typed` where a number or a further definition depends on it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from graph_transformers.inference import OPSET, attributes_key
from graph_transformers.passes import merge_common_subexpressions
from graph_transformers.patterns import Rule
from graph_transformers.rewriter import apply_rules
from graph_transformers.rule_files import builtin_rules

DOMAIN = "ortmodule"

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# A pattern cannot name any number of outputs. So these are defined for one, whose position is the attribute `output`.
_VARIADIC = ("YieldOp", "CustomGradient", "ProjectedCrossEntropyGrad", "FindRows")


def attach_functions(model: ir.Model, definitions: Iterable[Rule] = ()) -> list[str]:
    """Attach a body for each fused node: one overload for each distinct call. Returns the operators with none."""
    NameFixPass()(model)  # a custom backward was named on its own, and ONNX lets no subgraph repeat a name
    definitions = list(definitions)
    overloads: dict[Hashable, str] = {}
    undefined: dict[str, None] = {}
    given = set(model.functions)
    for node in model.graph.all_nodes():
        if node.op_type == "LayerNormalization" and [y.dtype for y in node.outputs] == [ir.DataType.DOUBLE] * 3:
            node.domain = DOMAIN  # ONNX's own has no float64 statistics
        is_ours = node.domain == DOMAIN or (node.domain, node.op_type) == ("com.microsoft", "YieldOp")
        if not is_ours or node.op_identifier() in given:
            continue
        model.opset_imports.setdefault(node.domain, 1)
        types = [[value and (value.type, value.shape) for value in values] for values in (node.inputs, node.outputs)]
        if (key := (node.op_type, attributes_key(node), str(types))) not in overloads:
            if (body := body_of(node, definitions)) is None:
                undefined[node.op_type] = None
                continue
            body.opset_imports[""] = model.opset_imports.setdefault("", OPSET)
            attributes = [ir.Attr(name, attribute.type, None) for name, attribute in node.attributes.items()]
            overloads[key] = f"v{len(model.functions)}"
            function = ir.Function(node.domain, node.op_type, overloads[key], graph=body, attributes=attributes)
            model.functions[function.identifier()] = function
            model.ir_version = max(model.ir_version, 10)  # the first with overloads
        node.overload = overloads[key]
    return list(undefined)


def body_of(node: ir.Node, definitions: Sequence[Rule] = ()) -> ir.Graph | None:
    """What `node` computes, as a graph of standard operators, or None if no definition fits."""
    inputs = [_like(value, f"input{index}") for index, value in enumerate(node.inputs)]
    outputs = [_like(value, f"output{index}") for index, value in enumerate(node.outputs)]
    # As in torch, 16-bit values are computed in float32 and rounded once. A caller's definition sees the true types.
    widens = not any((node.domain, node.op_type) in rule.ends[0].heads for rule in definitions)
    wide = {
        x: ir.val(f"wide_{x.name}", ir.DataType.FLOAT, x.shape)
        for x in inputs + outputs
        if widens and x.dtype in _HALVES
    }
    operands = [value and wide.get(copy, copy) for value, copy in zip(node.inputs, inputs)]
    nodes = _calls(node, operands, [wide.get(y, y) for y in outputs])
    for narrow, widened in wide.items():
        source, result = (narrow, widened) if narrow in inputs else (widened, narrow)
        nodes.append(ir.node("Cast", [source], {"to": result.dtype}, outputs=[result]))
    body = ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": OPSET}, name=node.op_type)
    apply_rules(body, [*definitions, *builtin_rules("definitions")])
    if any(inner.domain for inner in body):
        return None
    body.opset_imports.pop(DOMAIN, None)
    merge_common_subexpressions(body)
    for name in list(body.initializers):  # a function has no initializers
        value = body.initializers.pop(name)
        constant = ir.node("Constant", [], {"value": value.const_value}, outputs=[_like(value, name)])
        value.replace_all_uses_with(constant.outputs[0])
        body.insert_before(body[0], constant)
    return body


def _calls(node: ir.Node, operands: list[ir.Value | None], results: list[ir.Value]) -> list[ir.Node]:
    attributes = [attribute for attribute in node.attributes.values() if attribute.type != ir.AttributeType.GRAPH]
    if node.op_type not in _VARIADIC:
        return [ir.Node(node.domain, node.op_type, operands, attributes, outputs=results)]
    return [
        ir.Node(node.domain, node.op_type, operands, [*attributes, ir.AttrInt64("output", index)], outputs=[result])
        for index, result in enumerate(results)
    ]


def _like(value: ir.Value | None, name: str) -> ir.Value:
    if value is None:
        return ir.Value(name=name)
    return ir.Value(name=name, type=value.type, shape=None if value.shape is None else value.shape.copy())
