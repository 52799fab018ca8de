"""Finds attention, however it is spelled, with the rules of `graph_transformers`."""

import onnx_ir as ir
import torch

from graph_transformers import apply_rules, builtin_rules
from graph_transformers.facts import facts
from ortmodule.compiler.driver import Events
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import FLOATS, device_of, inputs_of, operator_of, rank_of, set_inputs, shape_of
from ortmodule.operators.attention import ATTENTION
from ortmodule.operators.random import new_seed
from ortmodule.operators.table import traits_of
from ortmodule.settings import Settings
from ortmodule_kernels.attention import needs_host_seed


def fuse_attention(graph: ir.Graph, settings: Settings) -> Events:
    """Each fused node gets its seed and the user's choice of back ends."""
    use_efficient, use_flash = settings.use_efficient_attention, settings.use_triton and settings.use_flash_attention
    if (use_efficient, use_flash) == (False, False) or not any(node.op_type == "Softmax" for node in graph):
        return []
    rules = builtin_rules("attention")
    outcome = apply_rules(graph, rules)
    finders = {rule.name for rule in rules if rule.file.endswith("find.toml")}
    if any(operator_of(node) == "ortmodule::Attend" for node in graph):  # begun, but a step on the way did not fit
        apply_rules(graph, [rule for rule in builtin_rules("definitions") if rule.name == "define_attend"])

    for node in graph:
        if operator_of(node) == ATTENTION:
            g = Builder(graph, before=node)
            is_random = node.attributes.get_float("dropout", 0.0) > 0
            facts(node).effect = None  # the seed has it now
            device = device_of(node.outputs[0])
            if is_random and needs_host_seed(torch.device(device), use_flash, use_efficient):
                device = "cpu"
            set_inputs(node, [*[*node.inputs, None, None][:5], new_seed(g, device) if is_random else None])
            for name, choice in (("use_efficient", use_efficient), ("use_flash", use_flash)):
                if choice is not None:
                    node.attributes.add(ir.AttrInt64(name, choice))
    return [*outcome.fired, *(miss for miss in outcome.near_misses if miss.rule in finders)]


def lay_out_biases(graph: ir.Graph, _: Settings) -> None:
    """A relative bias is looked up with its heads last, and kernels read it along the keys.

    It is copied into that order once, before masks make it larger, and not by each layer in each direction.
    """
    pending = [bias for node in graph if operator_of(node) == ATTENTION and (bias := node.inputs[3])]
    seen = set(pending)
    while pending:
        x = pending.pop()
        if (node := x.producer()) is None or x.dtype not in FLOATS or rank_of(x) < 2:
            continue
        perm = node.attributes.get_ints("perm")
        if operator_of(node) == "Transpose" and perm and perm[-1] != rank_of(x) - 1 and shape_of(x)[-1] != 1:
            readers, g = list(x.uses()), Builder.beside(node)
            with g.right_after(x):
                copy = g.op("ortmodule::Copy", x, order=list(range(rank_of(x))))
            for reader, index in readers:
                reader.replace_input_with(index, copy)
        elif traits_of(node).view or traits_of(node).elementwise:
            pending += (operand for operand in inputs_of(node) if operand not in seen)
            seen.update(inputs_of(node))
