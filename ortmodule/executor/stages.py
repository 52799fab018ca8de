"""Splits backward into stages, each of which becomes one node of torch's autograd graph.

Nodes that depend on the same output gradients share a stage. So autograd can tell which parameters an output reaches,
and two unrelated losses can go backward one after the other. An output that the graph also reads itself sits between
two stages, so that its hooks and `autograd.grad` see its whole gradient. Long stages are cut, so that the parameters'
gradients are handed over, and reduced by DDP, while backward goes on.
"""

from __future__ import annotations

import graphlib
from dataclasses import dataclass, field

import onnx_ir as ir

from ortmodule.executor.plan import Plan
from ortmodule.fusion.embeddings import ADD_ROWS
from ortmodule.graph.copying import ancestors
from ortmodule.graph.memory import owner_of
from ortmodule.graph.sizes import estimated_size, symbols_in
from ortmodule.graph.values import HOST, device_of, dtype_of, inputs_of, name_of, operator_of, shape_of

MAX_CUTS = 8


@dataclass(eq=False)
class Stage:
    """Gradients come in from `outputs` and `receives`, and leave by `inputs`, `inner_outputs` and `sends`."""

    outputs: dict[int, str] = field(default_factory=dict)  # by index of the graph's output
    receives: dict[Stage, list[str]] = field(default_factory=dict)
    inputs: dict[int, str] = field(default_factory=dict)  # by index of the graph's input
    inner_outputs: dict[int, str] = field(default_factory=dict)  # the graph's own share of an output's gradient
    sends: dict[Stage, list[str]] = field(default_factory=dict)
    donates: list[str] = field(default_factory=list)  # sent in memory of their own, which the receiver may write to
    holds: list[int] = field(default_factory=list)  # inputs that it reads, whose gradient leaves by another stage
    saved: list[str] = field(default_factory=list)  # forward's tensors
    sizes: list[str] = field(default_factory=list)  # forward's numbers
    recordings: list[str] = field(default_factory=list)  # forward's contexts for ATenGrad

    def arriving(self) -> list[str]:
        return [*self.outputs.values(), *(name for names in self.receives.values() for name in names)]

    def leaving(self) -> list[str]:
        sent = [name for names in self.sends.values() for name in names]
        return [*self.inputs.values(), *self.inner_outputs.values(), *sent]


def split_backward(plan: Plan, trainable: list[int], smallest_stage: int) -> list[Stage]:
    """`trainable` gives the input that each of the graph's outputs is the gradient of. Later stages come first."""
    yield_node, *backward = plan.nodes[plan.yield_position :]
    skipped = yield_node.attributes.get_ints("non_differentiable_outputs", ())
    external = dict(zip(yield_node.outputs, (i for i in range(len(yield_node.inputs)) if i not in skipped)))
    budget = max(smallest_stage, sum(map(_bytes, plan.graph.outputs)) // MAX_CUTS)
    cuttable = _cuttable(backward, set(external))

    stages: list[Stage] = []
    home: dict[ir.Value, Stage] = {}
    reach: dict[ir.Value, frozenset[int]] = {}
    current: dict[frozenset[int], Stage] = {}
    finished: dict[Stage, int] = {}
    later: dict[Stage, list[Stage]] = {}  # the stages that wait for this one

    def place(values: list[ir.Value], outputs: frozenset[int]) -> Stage:
        if outputs not in current:
            stages.append(current.setdefault(outputs, Stage()))
        for value in values:
            home[value], reach[value], value.meta["is_gradient"] = current[outputs], outputs, True
        return current[outputs]

    joins = {value: _join_of(value) for value in external}
    for value, index in external.items():
        if joins[value] is None:
            place([value], frozenset([index])).outputs[index] = name_of(value)
    for node in backward:
        gradients = [value for value in inputs_of(node) if value in home]
        if node in joins.values():
            index, (inner,) = external[inputs_of(node)[0]], gradients
            stage = place(list(node.outputs), frozenset([index]))
            stage.outputs[index], home[inner].inner_outputs[index] = name_of(node.outputs[0]), name_of(inner)
            later.setdefault(home[inner], []).append(stage)
        elif gradients:
            outputs = frozenset().union(*(reach[value] for value in gradients))
            stage = place(list(node.outputs), outputs)
            for value in gradients:
                if home[value] is not stage and value.name not in (names := home[value].sends.setdefault(stage, [])):
                    names.append(name_of(value))
                    stage.receives[home[value]] = names
                    home[value].donates += [name_of(value)] * _is_partial_sum(value)
            finished[stage] = finished.get(stage, 0) + sum(_bytes(v) for v in node.outputs if v.is_graph_output())
            if finished[stage] >= budget and node in cuttable:
                del current[outputs]
    for index, value in zip(trainable, plan.graph.outputs, strict=True):
        home[value].inputs[index] = name_of(value)

    forward = {*plan.graph.inputs, *(value for node in plan.nodes[: plan.yield_position] for value in node.outputs)}
    reached_by = {stage: reach[value] for value, stage in home.items()}
    symbols = [name for name in symbols_in(plan.graph) if name in plan.values]
    for stage in stages:
        _find_saved(stage, plan, forward, symbols)
        read = {owner_of(plan.values[name]) for name in stage.saved}
        # A hook may step a weight as soon as its gradient is there, so autograd must wait for each stage that reads it.
        stage.holds = [
            index
            for index, dx in zip(trainable, plan.graph.outputs)
            if plan.graph.inputs[index] in read and home[dx] is not stage and reached_by[stage] <= reach[dx]
        ]
    waits = {stage: [*stage.sends, *later.get(stage, [])] for stage in stages}
    return list(graphlib.TopologicalSorter(waits).static_order())


def _bytes(value: ir.Value) -> int:
    return estimated_size(shape_of(value)) * dtype_of(value).bitwidth // 8


def _is_partial_sum(value: ir.Value) -> bool:
    """Whether it is only added to other parts of an input's gradient. If none of them arrives, it is that gradient."""
    while len(value.uses()) == 1:
        ((reader, index),) = value.uses()
        if reader.op_type not in ("Sum", "Identity") and (operator_of(reader), index) != (ADD_ROWS, 0):
            break
        value = reader.outputs[0]
    return value.is_graph_output()


def _join_of(external: ir.Value) -> ir.Node | None:
    """The Add of the gradient that arrives for an output and the one from inside the graph. Autograd does its work."""
    return external.consumers()[0] if name_of(external).endswith("_external") and external.uses() else None


def _cuttable(backward: list[ir.Node], gradients: set[ir.Value]) -> set[ir.Node]:
    """After each finished gradient, the first node at which no recomputed value is alive, for both sides to make."""
    position = {node: index for index, node in enumerate(backward)}
    busy_until, has_finished, found = 0, False, set()
    for index, node in enumerate(backward):
        if not gradients.isdisjoint(node.inputs):
            gradients.update(node.outputs)
        elif "recompute" in node.metadata_props:
            busy_until = max([busy_until, *(position[user] for value in node.outputs for user in value.consumers())])
        has_finished |= any(value.is_graph_output() for value in node.outputs)
        if has_finished and index >= busy_until and not gradients.isdisjoint(node.outputs):
            found.add(node)
            has_finished = False
    return found


def _find_saved(stage: Stage, plan: Plan, forward: set[ir.Value], symbols: list[str]) -> None:
    given = forward | {plan.values[name] for name in stage.arriving()}
    nodes = ancestors([plan.values[name] for name in stage.leaving()], stop_at=given)
    read = [value for node in plan.nodes[plan.yield_position :] if node in nodes for value in inputs_of(node)]
    for value in dict.fromkeys([*read, *(plan.values[name] for name in symbols)]):
        if value in forward:
            is_recording = name_of(value).endswith("_context") and device_of(value) == HOST
            kept = stage.recordings if is_recording else stage.sizes if device_of(value) == HOST else stage.saved
            kept.append(name_of(value))
