"""DTensors among a graph's arguments and results. The graph has their local tensors, and the `Boundary` the rest."""

from collections.abc import Callable, Sequence
from typing import Any

from graph_transformers.facts import facts
from ortmodule.capture.shards.tracer import ShardTracer
from ortmodule.fallback import Uncapturable
from ortmodule.graph.compiled import Argument, Boundary, Distributed, Unwrapped, root_of
from ortmodule.private import dtensor
from ortmodule.private.dtensor import DTensor


def check_arguments(arguments: Sequence[Any]) -> None:
    for x in (x for x in arguments if type(x) is DTensor):
        if x.device_mesh.get_coordinate() is None:
            raise Uncapturable("this rank has no part in the mesh of a DTensor")
        if any(placement.is_partial() and not dtensor.plain_form_of(placement) for placement in x.placements):
            raise Uncapturable(f"a DTensor with the placements {x.placements} enters the graph")


def describe_result(x: Any, local: Any, arguments: Sequence[Any], number: Callable[[Any], Any]) -> Any:
    if type(x) is not DTensor:
        return local
    meshes = [dtensor.mesh_of(argument) for argument in arguments]
    if not dtensor.can_leave_graph(x, meshes):
        raise Uncapturable(f"a DTensor with the placements {x.placements} leaves the graph")
    placements = list(map(dtensor.plain_form_of, x.placements))
    return Distributed(local, meshes.index(x.device_mesh), placements, number(list(x.shape)), number(list(x.stride())))


def complete(tracer: ShardTracer, boundary: Boundary, arguments: Sequence[Any]) -> None:
    """Add the collectives of backward to the graph, and the arguments that are unwrapped to the boundary."""
    values = dict(zip(boundary.positions, tracer.recorder.g.graph.inputs))
    wrapped = [position for position in values if type(arguments[position]) in dtensor.WRAPPERS]
    if any(update.position in wrapped and arguments[update.position].requires_grad for update in boundary.updates):
        raise Uncapturable("forward writes to a DTensor that has a gradient")
    returned = {root.position for root in map(root_of, boundary.results) if isinstance(root, Argument)}
    pending = tracer.gradients.resolve({values[at] for at in {*wrapped} - returned if type(arguments[at]) is DTensor})
    for position in wrapped:
        dims = sorted(dim for _, dim in pending.get(values[position], ()))
        boundary.unwrapped[position] = Unwrapped(dims, not facts(values[position]).changeable)
    boundary.hidden_move = tracer.hidden_move
    boundary.has_shards = bool(wrapped) or any(dtensor.mesh_of(x) is not None for x in arguments)
