"""Chooses what forward saves. Backward computes the rest again: checkpointed regions, and whatever is cheaper so."""

import collections
from collections.abc import Callable, Container

import networkx
import onnx_ir as ir

from graph_transformers.facts import Effect, facts
from graph_transformers.passes import effect_of, remove_dead_nodes
from ortmodule.compiler.fusion.clusters import Cluster, find_clusters
from ortmodule.compiler.fusion.roles import Kind, is_fusable, role_of
from ortmodule.compiler.training.snapshots import take_snapshots
from ortmodule.graph.builder import Builder
from ortmodule.graph.copying import ancestors, copy_nodes
from ortmodule.graph.sizes import estimated_size
from ortmodule.graph.values import (
    FLOAT,
    HALVES,
    HOST,
    device_of,
    dtype_of,
    inputs_of,
    is_state,
    operator_of,
    shape_of,
    split_at_yield,
)
from ortmodule.operators.channels import STATISTICS
from ortmodule.operators.memory import behind_views
from ortmodule.operators.random import KEEP_MASK
from ortmodule.operators.scan import LINEAR_SCAN
from ortmodule.operators.table import bind, traits_of
from ortmodule.settings import Settings

_SOURCE, _SINK = "forward", "backward"
_LEAST_BYTES = 256 << 10  # for a smaller value, one more kernel costs more than its memory is worth
_MOST_STEPS = 24


def choose_saved_values(graph: ir.Graph, _: Settings) -> None:
    written = set(graph)
    _recompute(graph, _checkpointed)
    _recompute(graph, _beyond_minimum_cut)
    _recompute(graph, _follow_from_saved)
    take_snapshots(graph, {node for node in graph if node not in written and not _in_users_region(node)})


def _in_users_region(node: ir.Node) -> bool:
    """Eager runs a checkpoint again too, on what its inputs hold by then."""
    return facts(node).recompute.isdigit()


def _recompute(graph: ir.Graph, choose: Callable[[ir.Graph, list[ir.Node], list[ir.Node]], set[ir.Value]]) -> None:
    """Give backward its own copy of the values that `choose(graph, forward, backward)` names."""
    forward, _, backward = split_at_yield(graph)
    if not (dropped := choose(graph, forward, backward)):
        return
    position = {node: index for index, node in enumerate(forward)}
    kept = {*graph.inputs, *(value for node in position for value in node.outputs)} - dropped
    copies: dict[ir.Value, ir.Value] = {}
    for node in backward:
        if missing := ancestors([value for value in inputs_of(node) if value in dropped], stop_at=kept):
            in_order = sorted(missing, key=position.__getitem__)
            copy_nodes(Builder(graph, before=node), in_order, copies, keep_names=False)
            kept.update(value for source in missing for value in source.outputs)
        for index, value in enumerate(node.inputs):
            if value in copies:
                node.replace_input_with(index, copies[value])
    remove_dead_nodes(graph)


def _checkpointed(graph: ir.Graph, forward: list[ir.Node], backward: list[ir.Node]) -> set[ir.Value]:
    inside = set(forward)
    # Autocast's copy of a weight is smaller than the snapshot from which it would be made again.
    nodes = [node for node in forward if node.op_type != "Cast" or not facts(inputs_of(node)[0]).changeable]
    return {value for node in nodes for value in node.outputs if _stays_in_region(value, inside)}


def _stays_in_region(value: ir.Value, forward: Container[ir.Node]) -> bool:
    """Inside a checkpointed region, and not one of the results that leave it."""
    node = value.producer()
    region = facts(node).recompute if node else ""
    if node is None or not region or any(device_of(v) == HOST for v in node.outputs):
        return False
    if (effect := effect_of(node)) and not (effect is Effect.COLLECTIVE and _in_users_region(node)):
        return False
    users = [user for user in value.consumers() if user in forward]
    return not value.is_graph_output() and all(facts(user).recompute == region for user in users)


def _beyond_minimum_cut(graph: ir.Graph, forward: list[ir.Node], backward: list[ir.Node]) -> set[ir.Value]:
    """The values to compute again so that the fewest bytes move: a minimum cut between forward and backward.

    Each value is an edge as wide as the cost of saving it. Of equal cuts, the one that recomputes least is taken.
    """
    wanted = dict.fromkeys(value for node in backward for value in inputs_of(node))
    cheap = _cheap_to_recompute(forward, backward)
    pending = [value for value in wanted if value in cheap]
    if not pending:
        return set()
    editable = _editable_by_user(graph, forward)

    network = networkx.DiGraph()  # an edge without a capacity cannot be cut
    number: dict[ir.Value, int] = {}
    while pending:
        value = pending.pop()
        if value in number or value.const_value is not None or device_of(value) == HOST:
            continue
        number[value] = len(number)
        node = value.producer()
        if value in cheap and node is not None:
            pending += inputs_of(node)
    for value, index in number.items():
        start, end = 2 * index, 2 * index + 1
        node = value.producer()
        if value in editable and value not in wanted:
            network.add_edge(start, end)
        else:  # what forward's kernels do not write anyway costs a write as well as a read
            size = estimated_size(shape_of(value)) * dtype_of(value).bitwidth
            network.add_edge(start, end, capacity=size * (2 if value in cheap else 1))
        if value in cheap and node is not None:
            network.add_edges_from((2 * number[x] + 1, start) for x in inputs_of(node) if x in number)
        else:
            network.add_edge(_SOURCE, start)
        if value in wanted:
            network.add_edge(end, _SINK)
    network.add_node(_SOURCE)
    _, (_, after) = networkx.minimum_cut(network, _SOURCE, _SINK, flow_func=networkx.flow.edmonds_karp)
    return {value for value, index in number.items() if 2 * index in after}


def _cheap_to_recompute(forward: list[ir.Node], backward: list[ir.Node]) -> set[ir.Value]:
    """Dropout masks, widening casts, and the elementwise values that never leave a kernel."""
    items = find_clusters(forward)
    written = {value for item in items for value in item.inputs}
    read = {value for node in backward if not is_fusable(node) for value in inputs_of(node)}

    def is_cheap(node: ir.Node) -> bool:
        role, result = role_of(node), node.outputs[0]
        widens = node.op_type == "Cast" and inputs_of(node)[0].dtype in HALVES and result.dtype == FLOAT
        is_inside = role is not None and role.kind is Kind.MAP and (widens or result not in written)
        return operator_of(node) == KEEP_MASK or (is_inside and result not in read)

    return {node.outputs[0] for item in items if isinstance(item, Cluster) for node in item.nodes if is_cheap(node)}


def _follow_from_saved(graph: ir.Graph, forward: list[ir.Node], backward: list[ir.Node]) -> set[ir.Value]:
    """The large values that one kernel can make again from others that are saved anyway.

    They are activations and normalized rows that a weight's gradient reads. The minimum cut keeps them, because it
    counts traffic and each costs one more write in backward. But they are a third of what a transformer saves.
    """
    wanted: dict[ir.Value, list[ir.Value]] = collections.defaultdict(list)  # by the value that owns their memory
    later = {value for node in backward for value in node.outputs}
    for value in dict.fromkeys(value for node in backward for value in inputs_of(node) if value not in later):
        wanted[behind_views(value)].append(value)
    results, dropped = set(map(behind_views, graph.outputs)), set[ir.Value]()
    for owner in (node.outputs[0] for node in forward if node.outputs and node.outputs[0] in wanted):
        size = estimated_size(shape_of(owner)) * dtype_of(owner).bitwidth // 8
        if owner in results or size < _LEAST_BYTES:
            continue
        views = wanted.pop(owner)
        if (steps := _cheap_steps_to(views, wanted)) is None:
            wanted[owner] = views
        else:
            dropped |= steps
    return dropped


def _cheap_steps_to(values: list[ir.Value], saved: Container[ir.Value]) -> set[ir.Value] | None:
    """`values` and what lies between them and the `saved` owners, if that is little: fused work, or a scan."""
    steps, pending = set[ir.Value](), list(values)
    while pending:
        value, node = pending[-1], pending.pop().producer()
        is_free = value.const_value is not None or device_of(value) == HOST or behind_views(value) in saved
        if value in steps or is_free or _is_small_factor(value, values[0]):
            continue
        if node is None or effect_of(node) or len(steps) == _MOST_STEPS:
            return None
        if not (is_fusable(node) or traits_of(node).view or operator_of(node) == LINEAR_SCAN):
            return None
        steps.add(value)
        pending += inputs_of(node)
    return steps


def _is_small_factor(value: ir.Value, beside: ir.Value) -> bool:
    """A parameter or a norm's statistic, so small that saving it costs less than saving `beside` would."""
    is_small = 4 * estimated_size(shape_of(value)) <= estimated_size(shape_of(beside))
    return is_small and (is_state(value) or operator_of(value.producer()) == STATISTICS)


def _editable_by_user(graph: ir.Graph, forward: list[ir.Node]) -> set[ir.Value]:
    """The inputs, the results and their views. Backward must not come to need one, as eager's does not."""
    aliases: dict[ir.Value, list[ir.Value]] = collections.defaultdict(list)
    for node in forward:
        if all(device_of(value) != HOST for value in node.outputs) and bind(node, fast=False).is_view:
            for x in inputs_of(node):
                if x.const_value is None and device_of(x) != HOST:
                    aliases[x] += node.outputs
                    for y in node.outputs:
                        aliases[y].append(x)
    editable = [*graph.inputs, *graph.outputs]
    found = set(editable)
    for value in editable:
        editable += (new := set(aliases[value]) - found)
        found |= new
    return found
