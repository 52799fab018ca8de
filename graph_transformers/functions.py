"""Gives fused operators ONNX function bodies, so that a rewritten model runs in any runtime.

An operator is defined by a rule in `rules/definitions/` that replaces it with standard operators. To define
another, add a rule there.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from graph_transformers.inference import OPSET
from graph_transformers.patterns import Rule
from graph_transformers.rewriter import apply_rules
from graph_transformers.rule_files import builtin_rules

DOMAIN = "ortmodule"


def attach_functions(model: ir.Model, definitions: Iterable[Rule] = ()) -> list[str]:
    """Attach a body for each fused node: one overload for each distinct body. Returns the operators with none."""
    rules = [*definitions, *builtin_rules("definitions")]
    overloads: dict[bytes, str] = {}
    undefined: dict[str, None] = {}
    given = set(model.functions)
    for node in model.graph.all_nodes():
        if node.domain != DOMAIN or node.op_identifier() in given:
            continue
        model.opset_imports.setdefault(DOMAIN, 1)
        if (body := body_of(node, rules)) is None:
            undefined[node.op_type] = None
            continue
        body.opset_imports[""] = model.opset_imports.setdefault("", OPSET)
        attributes = [ir.Attr(name, attribute.type, None) for name, attribute in node.attributes.items()]
        function = ir.Function(DOMAIN, node.op_type, graph=body, attributes=attributes)
        key = ir.serde.serialize_function(function).SerializeToString()
        if key not in overloads:
            function.overload = overloads[key] = f"v{len(model.functions)}"
            model.functions[function.identifier()] = function
            model.ir_version = max(model.ir_version, 10)  # the first with overloads
        node.overload = overloads[key]
    return list(undefined)


def body_of(node: ir.Node, definitions: Iterable[Rule]) -> ir.Graph | None:
    """What `node` computes, as a graph of standard operators, or None if no definition fits."""
    inputs = [_like(value, f"input{index}") for index, value in enumerate(node.inputs)]
    outputs = [_like(value, f"output{index}") for index, value in enumerate(node.outputs)]
    operands = [None if value is None else copy for value, copy in zip(node.inputs, inputs)]
    call = ir.Node(node.domain, node.op_type, operands, node.attributes.values(), outputs=outputs)
    body = ir.Graph(inputs, outputs, nodes=[call], opset_imports={"": OPSET}, name=node.op_type)
    apply_rules(body, definitions)
    if any(inner.domain for inner in body):
        return None
    body.opset_imports.pop(DOMAIN, None)
    for name in list(body.initializers):  # a function has no initializers
        value = body.initializers.pop(name)
        constant = ir.node("Constant", [], {"value": value.const_value}, outputs=[_like(value, name)])
        value.replace_all_uses_with(constant.outputs[0])
        body.insert_before(body[0], constant)
    return body


def _like(value: ir.Value | None, name: str) -> ir.Value:
    if value is None:
        return ir.Value(name=name)
    return ir.Value(name=name, type=value.type, shape=None if value.shape is None else value.shape.copy())
