"""DTensors around a call: the graph gets their local tensors, and autograd sees both ends."""

from collections.abc import Sequence
from typing import Any

from torch import Size, Tensor
from torch.autograd.function import Function, once_differentiable

from ortmodule.graph.compiled import Boundary, Distributed, Unwrapped
from ortmodule.private import dtensor, internals
from ortmodule.private.dtensor import DTensor


def unwrap_arguments(boundary: Boundary, arguments: Sequence[Any]) -> list[Any]:
    local = list(arguments)
    for position, how in boundary.unwrapped.items():
        if not local[position].requires_grad:
            local[position] = dtensor.awaited_local_of(local[position])
        else:
            local[position] = _unwrap(local[position], how)
            internals.run_when_ready(local[position].grad_fn)  # or all gradients would wait for the last stage
    return local


def wrap_results(boundary: Boundary, arguments: Sequence[Any], results: list[Any]) -> list[Any]:
    for index, how in enumerate(boundary.results):
        if type(how) is Distributed:
            (local, shape, stride), mesh = results[index], dtensor.mesh_of(arguments[how.mesh])
            placements = list(map(dtensor.placement_from, how.placements))
            results[index] = DTensor.from_local(local, mesh, placements, shape=Size(shape), stride=tuple(stride))
    return results


class _Unwrap(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, how: Unwrapped) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.how, ctx.spec = how, dtensor.spec_of(x) if type(x) is DTensor else None
        ctx.saved = [x] if how.is_saved else []  # a write to `x` does not bump the version of its local tensor
        ctx.versions = internals.versions_of(ctx.saved)
        return dtensor.awaited_local_of(x).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dx: Tensor | None) -> tuple[Any, None]:
        if dx is not None and internals.versions_of(ctx.saved) != ctx.versions:
            raise RuntimeError("a DTensor needed for gradient computation has been modified by an inplace operation")
        if not internals.backward_retains_graph():
            ctx.saved = ctx.versions = []
        if dx is None or ctx.spec is None:
            return dx, None
        placements = dtensor.whole_for_partial(ctx.spec.placements)
        for dim in ctx.how.partial:
            placements[dim] = dtensor.Partial()
        return dtensor.wrap(dx, dtensor.placed(ctx.spec, placements)), None


_unwrap = internals.plain_apply(_Unwrap)
