"""The user's own rewrites of the forward graph: rule files, and Python functions that edit a `GraphProto`."""

import bisect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import onnx
import onnx_ir as ir
import torch

from graph_transformers import RuleError, apply_rules
from graph_transformers.facts import facts
from graph_transformers.inference import InferenceError, constant_of, infer_types
from graph_transformers.passes import sort_nodes
from graph_transformers.sizes import differ
from ortmodule.compiler.driver import Events
from ortmodule.graph.builder import Builder
from ortmodule.graph.cleanup import clean_up
from ortmodule.graph.copying import move_contents
from ortmodule.graph.values import HOST, device_of, inputs_of, is_training, operator_of, shape_of
from ortmodule.settings import Settings

Edit = TypeVar("Edit", bound=Callable[[onnx.GraphProto], object])

_DEVICES = {"all": "all", "cpu": "cpu", "cuda": "cuda", "rocm": "cuda"}  # torch calls a ROCm device cuda


@dataclass(frozen=True)
class _Optimizer:
    edit: Callable[[onnx.GraphProto], object]
    modules: frozenset[str]
    devices: frozenset[str]
    priority: float


_optimizers: list[_Optimizer] = []


def register_graph_optimizer(
    target_modules: str = "all", devices: str = "all", priority: int = 0
) -> Callable[[Edit], Edit]:
    """Decorates a function that edits each forward graph captured from now on, before fusion and differentiation.

    `target_modules` are class names of wrapped modules and `devices` are cpu, cuda or rocm, each joined by `|`.
    A higher `priority` runs earlier.
    """
    if not isinstance(target_modules, str) or not isinstance(devices, str):
        raise TypeError("target_modules and devices are strings; without them, write @register_graph_optimizer()")
    modules, kinds = ([name.strip() for name in names.split("|")] for names in (target_modules, devices.lower()))
    if unknown := [kind for kind in kinds if kind not in _DEVICES]:
        raise ValueError(f"devices={devices!r} is not allowed: {unknown[0]!r} is not one of {', '.join(_DEVICES)}")

    def register(edit: Edit) -> Edit:
        optimizer = _Optimizer(edit, frozenset(modules), frozenset(_DEVICES[kind] for kind in kinds), priority)
        bisect.insort(_optimizers, optimizer, key=lambda entry: -entry.priority)
        return edit

    return register


def has_optimizers() -> bool:
    return bool(_optimizers)


def apply_user_rules(graph: ir.Graph, settings: Settings) -> Events:
    """Rule files first, then the registered functions."""
    outcome = apply_rules(graph, settings.rules)
    for node in graph if outcome.fired else ():
        _require_types(node, f"the rule {facts(node).rule}", "wrap it in typed(..., T[B, D])")
    devices = {"all", *(device_of(value).partition(":")[0] for value in graph.inputs)}
    for optimizer in list(_optimizers):
        if optimizer.modules & {"all", facts(graph).module} and optimizer.devices & devices:
            name = getattr(optimizer.edit, "__name__", repr(optimizer.edit))
            before, after = ir.to_proto(graph), ir.to_proto(graph)
            optimizer.edit(after)
            if after != before:
                move_contents(_read_back(graph, before, after, f"the graph optimizer {name}"), graph)
                outcome.fired.append(name)
    if outcome.fired:
        clean_up(graph, before_gradients=is_training(graph))
    return [*outcome.fired, *outcome.near_misses]


def is_users_fault(error: Exception) -> bool:
    """A bad rule, a folder that cannot be written to, or too little memory. Running in eager would hide it."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return (
        isinstance(error, RuleError | OSError | MemoryError | torch.OutOfMemoryError)
        or apply_user_rules.__code__ in codes
    )


def _read_back(old: ir.Graph, before: onnx.GraphProto, after: onnx.GraphProto, culprit: str) -> ir.Graph:
    """The edited graph, with what a proto cannot hold (exact attributes), and the types and facts of its values."""
    if after.input != before.input or after.output != before.output:
        raise RuleError(f"{culprit} changed the graph's inputs or outputs, which must stay as they are")
    try:
        graph = ir.serde.deserialize_graph(after)
        sort_nodes(graph)
    except (ir.serde.SerdeError, ValueError) as error:
        raise RuleError(f"{culprit} left a broken graph: {error.__cause__ or error}") from None
    old.opset_imports.update(graph.opset_imports | old.opset_imports)
    originals = {proto.SerializeToString(): node for proto, node in zip(before.node, old)}
    twins = {tuple(proto.output): originals.get(proto.SerializeToString()) for proto in after.node}
    known = {value.name: value for value in (*old.inputs, *(value for node in old for value in node.outputs))}

    retyped: set[ir.Value] = set()
    for node in graph:
        for value in inputs_of(node):
            if value.graph is None:
                raise RuleError(f"{culprit} left {node.op_type} reading {value.name!r}, which nothing computes")
        if operator_of(node) == "Constant" and (data := constant_of(node.outputs[0])) is not None:
            node.outputs[0].replace_all_uses_with(Builder(graph).constant(data))
            continue
        twin = twins.get(tuple(value.name for value in node.outputs))
        if twin is not None:
            node.attributes.update(twin.attributes)
        if twin is None or not retyped.isdisjoint(node.inputs):
            retyped.update(_infer_again(node, culprit))
        sources = [device for value in (*inputs_of(node), *graph.inputs[:1]) if (device := facts(value).device)]
        device = min(sources, key=lambda device: (device == HOST, device == "cpu"), default="cpu")
        for value in node.outputs:
            facts(value).device = device
            facts(value).copy_from(known.get(value.name, value))
    for value in graph.outputs:
        if value.producer() is None or value in retyped:
            raise RuleError(f"{culprit} left the output {value.name!r} uncomputed, or with another dtype or shape")
    return graph


def _infer_again(node: ir.Node, culprit: str) -> list[ir.Value]:
    """An edit may leave a stale `value_info` behind. Gives the outputs whose type it would have misstated."""
    stated = [(value.type, value.shape) for value in node.outputs]
    for value in node.outputs:
        value.type = value.shape = None
    try:
        infer_types(node)
    except InferenceError as error:
        raise RuleError(f"{culprit} left an invalid node: {error}") from None
    changed = []
    for value, (kind, shape) in zip(node.outputs, stated):
        other_shape = shape is not None and value.shape is not None and differ(shape.dims, shape_of(value))
        if other_shape or (kind and value.type and kind != value.type):
            changed.append(value)
        value.type = value.type or kind
        value.shape = value.shape if shape is None or other_shape else shape
    _require_types(node, culprit, "add a value_info for it")
    return changed


def _require_types(node: ir.Node, culprit: str, remedy: str) -> None:
    for value in node.outputs:
        if value.dtype is None or value.shape is None or None in value.shape.dims:
            raise RuleError(f"{culprit} left a {node.op_type} whose result's dtype or shape is unknown; {remedy}")
