"""Decides which nodes share a kernel, in one sweep.

A cluster runs where its last node stood, and is *open* until a node outside it reads one of its results. Nothing
depends on an open cluster, so a node may join and merge any open ones without making a cycle.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.passes import effect_of
from ortmodule.compiler.fusion.roles import Kind, Role, Shape, is_by_channel, is_narrow, role_of, row_axis
from ortmodule.graph.copying import ancestors
from ortmodule.graph.values import HOST, device_of, dtype_of, inputs_of, is_gpu, operator_of, shape_of
from ortmodule.operators.channels import PIXEL_SUM
from ortmodule.operators.random import KEEP_MASK
from ortmodule.operators.table import traits_of

_MOST_NODES = 96
_MOST_REPEATED = 12
_SLOW = {"Div", "Erf", "Exp", "Log", "Pow", "Sigmoid", "Sqrt", "Tanh", "Reciprocal"}
_PATIENCE = 48  # nodes that a cluster waits for; meanwhile its operands stay in memory


@dataclass(eq=False)
class Cluster:
    frame: Shape
    nodes: list[ir.Node]  # in running order. A node that is broadcast may be repeated in several clusters.
    opened: int
    axis: int | None  # that its rows must run along
    is_open: bool = True
    borrowed: set[ir.Node] = field(default_factory=set)  # the nodes of earlier clusters that it computes again

    @functools.cached_property
    def inputs(self) -> list[ir.Value]:
        inside = set(self.nodes)
        return list(dict.fromkeys(v for node in self.nodes for v in inputs_of(node) if v.producer() not in inside))


def find_clusters(nodes: Sequence[ir.Node]) -> list[Cluster | ir.Node]:
    """The sorted `nodes` in an order in which they can run, with the fusable ones gathered."""
    roles = {node: role for node in nodes if (role := role_of(node))}
    order = sorted(_fusable_first(nodes, roles), key=_hands_over_a_sum)
    repeated = _repeated(order, roles)
    home: dict[ir.Node, Cluster] = {}
    members: dict[Cluster, list[ir.Node]] = {}
    last_reader: dict[ir.Value, ir.Node] = {}
    last_lone_sum: dict[Shape, ir.Node] = {}
    clock = 0
    for node in order:
        if node in repeated:
            continue
        role, operands = roles.get(node), [v for each in _with_repeated(node, repeated) for v in inputs_of(each)]
        sources = [source for value in operands if (source := value.producer()) in home]
        for source in sources:
            if role is None or roles[source].kind is Kind.FINAL:
                home[source].is_open = False
        if role is None:
            clock += 1
            continue
        shared = [value for value in operands if value.shape is not None and shape_of(value) == role.frame]
        siblings = [last_reader[value] for value in shared if value in last_reader]
        last_reader.update(dict.fromkeys(shared, node))
        if role.kind is Kind.FINAL and _is_sum_on_gpu(node) and all(len(members[home[s]]) == 1 for s in sources):
            siblings.append(last_lone_sum.get(role.frame, node))  # such as the bias gradients of query, key and value
            last_lone_sum[role.frame] = node

        axes = (row_axis(each, roles[each]) for each in _with_repeated(node, repeated))
        own = home[node] = Cluster(
            role.frame, [], clock, -1 if is_narrow(role.frame) else next(filter(None, axes), None)
        )
        members[own] = [node]
        for neighbour in [*sources, *siblings]:
            other = home[neighbour]
            frame = _common_frame(own.frame, other.frame)
            if other is own or not other.is_open:
                continue
            fits = len(members[own]) + len(members[other]) <= _MOST_NODES and clock - other.opened <= _PATIENCE
            fits &= {own.axis, other.axis} != {1, -1}
            if fits and frame is not None and device_of(neighbour.outputs[0]) == device_of(node.outputs[0]):
                own.frame, own.opened, own.axis = frame, min(own.opened, other.opened), own.axis or other.axis
                home.update(dict.fromkeys(members[other], own))
                members[own] += members.pop(other)
            elif neighbour in sources:
                other.is_open = False

    position = {node: index for index, node in enumerate(order)}
    for cluster, own_nodes in members.items():
        everything = {each for node in own_nodes for each in _with_repeated(node, repeated)}
        cluster.nodes = sorted(everything, key=position.__getitem__)
    items = [home.get(n, n) for n in order if n not in repeated and (n not in home or n is home[n].nodes[-1])]
    for cluster in (item for item in items if isinstance(item, Cluster)):
        for node in sorted(filter(home.__contains__, _sources(cluster.nodes)), key=position.__getitem__):
            if nodes_again := _worth_borrowing(node, home[node], cluster, home):
                cluster.borrowed |= nodes_again
                cluster.nodes = sorted({*cluster.nodes, *nodes_again}, key=position.__getitem__)
    return items


def _sources(nodes: Collection[ir.Node]) -> set[ir.Node]:
    return {source for node in nodes for v in inputs_of(node) if (source := v.producer()) and source not in nodes}


def _worth_borrowing(node: ir.Node, lender: Cluster, reader: Cluster, fused: Container[ir.Node]) -> set[ir.Node]:
    """The nodes that `reader` had better run than read `node`'s result.

    A convolution or a sum over pixels ends a kernel, and the next one often needs the same steps on the same images.
    """
    result = node.outputs[0]
    if device_of(result) != "cpu" or node in reader.nodes or not shape_of(result) == lender.frame == reader.frame:
        return set()
    if -1 in (axes := (lender.axis, reader.axis)):
        return {node} if 1 not in axes and _only_spreads(node, lender) else set()
    known = {value for each in reader.nodes for value in (*inputs_of(each), *each.outputs)} - {result}
    given = {value for each in lender.nodes for value in inputs_of(each) if value.producer() not in lender.nodes}
    is_written = result.is_graph_output() or not all(user in fused for user in result.consumers())
    for steps in set(ancestors([result], stop_at=known | given)), {node}:
        more = {value for each in steps for value in inputs_of(each) if value.producer() not in steps} - known
        bits = sum(dtype_of(value).bitwidth for value in more if shape_of(value) == reader.frame)
        saves_a_write = (
            not is_written and bits <= dtype_of(result).bitwidth and all(s.op_type not in _SLOW for s in steps)
        )
        if len(steps) <= _MOST_REPEATED and (not bits or saves_a_write):
            return steps
    return set()


def _only_spreads(node: ir.Node, cluster: Cluster) -> bool:
    """Like an outer product, it makes a whole frame from smaller values that are in memory."""
    operands = inputs_of(node)
    is_outside = not any(value.producer() in cluster.nodes for value in operands)
    return traits_of(node).cheap and is_outside and cluster.frame not in map(shape_of, operands)


def _is_sum_on_gpu(node: ir.Node | None) -> bool:
    return node is not None and operator_of(node) == "ReduceSum" and is_gpu(device_of(node.outputs[0]))


def _hands_over_a_sum(node: ir.Node) -> bool:
    """It goes last, so that the sum's cluster stays open. On a GPU, each kernel that sums takes two launches."""
    return (
        operator_of(node) == "Identity" and not node.outputs[0].uses() and _is_sum_on_gpu(inputs_of(node)[0].producer())
    )


def _common_frame(a: Shape, b: Shape) -> Shape | None:
    if len(a) != len(b) or a[:-1] != b[:-1]:
        return None
    return b if is_narrow(a) else a if is_narrow(b) or a == b else None


def _fusable_first(nodes: Sequence[ir.Node], roles: dict[ir.Node, Role]) -> Iterator[ir.Node]:
    """Each fusable node as early as it can run, to meet its operands' clusters while they are open.

    Work on parameters and saved values alone goes the other way, and waits until its result is needed. What reads
    a sum over pixels keeps its place, since it would close the sum's cluster.
    """
    position = {node: index for index, node in enumerate(nodes)}
    sources = {node: {s for v in inputs_of(node) if (s := v.producer()) in position} for node in nodes}
    lazy: set[ir.Node] = set()
    for node in nodes:
        light = node in roles or traits_of(node).view or all(device_of(v) == HOST for v in node.outputs)
        on_gradient = any(facts(value).is_gradient for value in inputs_of(node))
        if light and sources[node] <= lazy and not on_gradient and not effect_of(node):
            lazy.add(node)
    waiting = {node: len(sources[node] - lazy) for node in nodes}
    users: dict[ir.Node, list[ir.Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in sources[node]:
            users[source].append(node)

    done: set[ir.Node] = set()
    for first in nodes:
        ready = [] if first in done or (first in lazy and users[first]) else [first]
        while ready:
            node = ready.pop()
            pulled = [node]
            for each in pulled:
                done.add(each)
                pulled += (late := sources[each] - done)
                done |= late
            yield from sorted(pulled, key=position.__getitem__)
            for user in reversed(users[node]):
                waiting[user] -= 1
                if not waiting[user] and user in roles and operator_of(node) != PIXEL_SUM:
                    ready.append(user)


def _repeated(order: Sequence[ir.Node], roles: dict[ir.Node, Role]) -> dict[ir.Node, list[ir.Node]]:
    """Cheap nodes that are only ever broadcast, which each reader computes for itself; each with those it needs."""
    candidates: set[ir.Node] = set()
    inside = set(order)
    for node in reversed(order):
        role, operator = roles.get(node), operator_of(node)
        if role is None or role.kind is not Kind.MAP or operator == KEEP_MASK or node.outputs[0].is_graph_output():
            continue
        users = [user for user in node.outputs[0].consumers() if user in inside]
        broadcast = all(user in candidates or (user in roles and roles[user].frame != role.frame) for user in users)
        is_once_a_row = is_narrow(role.frame) and not is_by_channel(node.outputs[0])
        if users and broadcast and (is_once_a_row or traits_of(node).cheap):
            candidates.add(node)
    repeated: dict[ir.Node, list[ir.Node]] = {}
    for node in order:
        if node in candidates and len(needed := _with_repeated(node, repeated)) <= _MOST_REPEATED:
            repeated[node] = needed
    return repeated


def _with_repeated(node: ir.Node, repeated: dict[ir.Node, list[ir.Node]]) -> list[ir.Node]:
    needed = (each for v in inputs_of(node) if (source := v.producer()) in repeated for each in repeated[source])
    return [*dict.fromkeys(needed), node]
