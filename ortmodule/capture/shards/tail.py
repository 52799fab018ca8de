"""The end of a graph that communicates stays in eager, wherever what follows the graph decides eager's collectives.

A checkpoint around the graph stops its second run at the last saved tensor, and starts it only when backward first
needs one. So all that comes after that tensor is in the tail. And the gradient of a replicated DTensor may arrive as a
partial sum, which is taken where the value was made. So the graph ends there.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from ortmodule.capture.symbols import SYMBOLIC
from ortmodule.private import dtensor, internals, saved_tensors
from ortmodule.private.dtensor import DTensor
from ortmodule.private.dynamo.states import example_of
from ortmodule.private.dynamo.traced import HAS_TAIL


def cut_tail(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule | None:
    """Takes the tail off `module`, if it has one. Its arguments are those of `module`, then the new results."""
    nodes, meshes = [node for node in module.graph.nodes if node.op != "placeholder"], [*map(dtensor.mesh_of, inputs)]
    if not any(map(_has_gradient, nodes[-1].all_input_nodes)):
        return None
    cut = _find_cut(nodes, meshes)
    if cut and any(map(saved_tensors.is_stand_in, nodes[cut - 1 :])):
        saved_tensors.renew_examples(module, inputs)  # those in a repeated block say nothing of its inside
        cut = _find_cut(nodes, meshes)
    return _split(module, nodes[cut:]) if any(map(_tensors, nodes[cut:-1])) else None


def _find_cut(nodes: list[fx.Node], meshes: Sequence[Any]) -> int:
    """How many of `nodes` stay. The last of them is the output."""
    cut = saved_tensors.count_until_last_saving(nodes)
    if cut and not any(dtensor.is_distributed(node) or saved_tensors.is_stand_in(node) for node in nodes[cut - 1 :]):
        cut = len(nodes) - 1
    position = {node: index for index, node in enumerate(nodes)}
    for index in reversed(range(cut)):
        node, x = nodes[index], example_of(nodes[index])
        outside = [user for user in node.users if position[user] >= cut]
        if outside and type(x) is DTensor and not dtensor.can_leave_graph(x, meshes):
            cut = index
        elif any(_may_send_partial_sum(user, node) for user in outside):
            cut = index if _passes_sums_on(node) else index + 1
    while cut < len(nodes) - 1 and any(map(_holds_tensors, nodes[cut].all_input_nodes)):
        cut += 1
    return cut


def _may_send_partial_sum(reader: fx.Node, node: fx.Node) -> bool:
    x, y = example_of(node), example_of(reader)
    if type(x) is not DTensor or not x.requires_grad or dtensor.name_of(reader).endswith(dtensor.REDISTRIBUTING):
        return False
    replicated = [dim for dim, each in enumerate(x.placements) if each.is_replicate() and x.device_mesh.size(dim) > 1]
    if type(y) is not DTensor:
        return bool(replicated) and (reader.op == "output" or _has_gradient(reader))
    if not all(y.placements[dim].is_replicate() for dim in replicated):
        return y.requires_grad
    return _passes_sums_on(reader) and any(_may_send_partial_sum(user, reader) for user in reader.users)


def _passes_sums_on(node: fx.Node) -> bool:
    return _has_gradient(node) and all(dtensor.passes_sums_on(x.grad_fn) for x in _tensors(node))


def _tensors(node: fx.Node) -> list[Tensor]:
    return [x for x in internals.leaves(example_of(node)) if isinstance(x, Tensor)]


def _has_gradient(node: fx.Node) -> bool:
    return any(x.requires_grad for x in _tensors(node))


def _holds_tensors(node: fx.Node) -> bool:
    """A tuple cannot be a result. Dynamo takes its items out at once."""
    return isinstance(example_of(node), tuple | list) and bool(_tensors(node))


def _split(module: fx.GraphModule, tail: list[fx.Node]) -> fx.GraphModule:
    head, graph, moved = module.graph, fx.Graph(), set(tail)
    copies = {node: graph.placeholder(node.name) for node in head.find_nodes(op="placeholder")}
    repeated: set[fx.Node] = set()  # what cannot be a result, such as a mesh or an open autocast
    pending, results = [*tail], []
    for node in itertools.chain.from_iterable(reader.all_input_nodes for reader in pending):
        if node in moved or node in copies or node in repeated:
            continue
        if isinstance(example_of(node), (Tensor, *SYMBOLIC)):
            results.append(node)
            copies[node] = graph.placeholder(node.name)
        else:
            repeated.add(node)
            pending.append(node)
    for node in head.nodes:
        if node in repeated or node in moved:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    rest = fx.GraphModule(module, graph)
    tail[-1].args = (tuple(results),)
    for node in reversed(tail[:-1]):
        if dtensor.name_of(node) != "_exit_autocast" or node.args[0] not in repeated:
            head.erase_node(node)
    module.meta[HAS_TAIL] = True
    module.recompile()
    return rest
