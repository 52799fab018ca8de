"""Splits backward into stages, each of which becomes one node of torch's autograd graph.

Nodes that depend on the same output gradients share a stage. So autograd can tell which parameters an output reaches,
and two unrelated losses can go backward one after the other. An output that the graph also reads itself sits between
two stages, so that its hooks and `autograd.grad` see its whole gradient. Long stages are cut, so that the parameters'
gradients are handed over, and reduced by DDP, while backward goes on.
"""

import graphlib

import onnx_ir as ir
import torch

from graph_transformers.facts import Role, facts
from ortmodule.graph.compiled import Stage
from ortmodule.graph.copying import ancestors
from ortmodule.graph.sizes import estimated_size, symbols_in
from ortmodule.graph.values import (
    HOST,
    device_of,
    dtype_of,
    inputs_of,
    is_collective,
    name_of,
    operator_of,
    shape_of,
    split_at_yield,
    values_by_name,
)
from ortmodule.operators.indexing import ADD_ROWS
from ortmodule.operators.memory import owner_of

MAX_CUTS = 8
SMALLEST_STAGE = 4 << 20  # bytes of gradients. A stage costs tens of microseconds, which only DDP repays below this.


def split_backward(graph: ir.Graph) -> list[Stage]:
    """Later stages come first."""
    forward, yield_node, backward = split_at_yield(graph)
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    skipped = yield_node.attributes.get_ints("non_differentiable_outputs", ())
    external = dict(zip(yield_node.outputs, (i for i in range(len(yield_node.inputs)) if i not in skipped)))
    budget = max(0 if is_distributed else SMALLEST_STAGE, sum(map(_bytes, graph.outputs)) // MAX_CUTS)
    cuttable = _cuttable(backward, set(external))

    stages: list[Stage] = []
    home: dict[ir.Value, Stage] = {}
    reach: dict[ir.Value, frozenset[int]] = {}
    current: dict[frozenset[int], Stage] = {}
    finished: dict[Stage, int] = {}
    crossing: dict[tuple[Stage, Stage], list[str]] = {}  # from one stage to another
    later: dict[Stage, list[Stage]] = {}  # the stages that wait for this one

    # Every rank must run its collectives in one order, wherever its own sizes have put the cuts.
    keeps_order, closed = any(map(is_collective, backward)), dict[frozenset[int], Stage]()

    def place(values: list[ir.Value], outputs: frozenset[int]) -> Stage:
        if outputs not in current:
            stages.append(current.setdefault(outputs, Stage()))
            if keeps_order and outputs in closed:
                later.setdefault(closed[outputs], []).append(current[outputs])
        for value in values:
            home[value], reach[value], facts(value).is_gradient = current[outputs], outputs, True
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
                if home[value] is not stage and value.name not in (
                    names := crossing.setdefault((home[value], stage), [])
                ):
                    names.append(name_of(value))
                    home[value].donates += [name_of(value)] * _is_partial_sum(value)
            finished[stage] = finished.get(stage, 0) + sum(_bytes(v) for v in node.outputs if v.is_graph_output())
            if finished[stage] >= budget and node in cuttable:
                closed[outputs] = current.pop(outputs)
    gradients_by_input = {of: dx for dx in graph.outputs if (of := facts(dx).gradient_of) is not None}
    position = {value: number for number, node in enumerate(backward) for value in node.outputs}
    for index, dx in sorted(gradients_by_input.items(), key=lambda item: position[item[1]]):
        home[dx].inputs[index] = name_of(dx)

    waits = {stage: [*(to for source, to in crossing if source is stage), *later.get(stage, [])] for stage in stages}
    stages = list(graphlib.TopologicalSorter(waits).static_order())
    for (sender, receiver), names in crossing.items():
        sender.sends[stages.index(receiver)] = receiver.receives[stages.index(sender)] = names
    values, from_forward = (
        values_by_name(graph),
        {*graph.inputs, *(value for node in forward for value in node.outputs)},
    )
    reached_by = {stage: reach[value] for value, stage in home.items()}
    symbols = [values[name] for name in symbols_in(graph) if name in values]
    for stage in stages:
        given = from_forward.union(values[name] for name in stage.arriving())
        needed = ancestors([values[name] for name in stage.leaving()], stop_at=given)
        read = [value for node in backward if node in needed for value in inputs_of(node)]
        _keep(stage, [value for value in dict.fromkeys([*read, *symbols]) if value in from_forward])
        owners = {owner_of(values[name]) for name in stage.saved}
        # A hook may step a weight as soon as its gradient is there, so autograd must wait for each stage that reads it.
        stage.holds = [
            index
            for index, dx in gradients_by_input.items()
            if graph.inputs[index] in owners and home[dx] is not stage and reached_by[stage] <= reach[dx]
        ]
    return stages


def _keep(stage: Stage, values: list[ir.Value]) -> None:
    for value in values:
        is_recording = facts(value).role is Role.RECORDING
        kept = stage.recordings if is_recording else stage.sizes if device_of(value) == HOST else stage.saved
        kept.append(name_of(value))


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
    return external.consumers()[0] if facts(external).role is Role.JOINED_GRADIENT and external.uses() else None


def _cuttable(backward: list[ir.Node], gradients: set[ir.Value]) -> set[ir.Node]:
    """After each finished gradient, the first node at which no recomputed value is alive, for both sides to make."""
    position = {node: index for index, node in enumerate(backward)}
    busy_until, has_finished, found = 0, False, set()
    for index, node in enumerate(backward):
        if not gradients.isdisjoint(node.inputs):
            gradients.update(node.outputs)
        elif facts(node).recompute:
            busy_until = max([busy_until, *(position[user] for value in node.outputs for user in value.consumers())])
        has_finished |= any(value.is_graph_output() for value in node.outputs)
        if has_finished and index >= busy_until and not gradients.isdisjoint(node.outputs):
            found.add(node)
            has_finished = False
    return found
