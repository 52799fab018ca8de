"""The tracer, for DTensors too. Torch's own rules say what each rank computes and when it communicates."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.capture.aliases import Alias, View
from ortmodule.capture.recorder import Recorder
from ortmodule.capture.shards.gradients import Axes, Gradients, with_share_of_gradient
from ortmodule.capture.shards.whole import WHOLE
from ortmodule.capture.tracer import Tracer
from ortmodule.operators.table import aten
from ortmodule.private import dtensor, internals
from ortmodule.private.dtensor import DTensor, Partial, local_of, spec_of, whole_for_partial
from ortmodule.private.fakes import fake_like


class ShardTracer(Tracer):
    """A DTensor has the alias of its local tensor."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.gradients = Gradients(recorder)
        self.hidden_move = ""

    def track(self, tensor: Tensor, value: ir.Value, parent: Alias | None = None, view: View | None = None) -> Alias:
        if value in self.recorder.differentiable:
            tensor.requires_grad = True
        return super().track(local_of(tensor), value, parent, view)

    def alias_of(self, tensor: Tensor) -> Alias:
        return super().alias_of(local_of(tensor))

    @contextlib.contextmanager
    def converting(self) -> Iterator[None]:
        with dtensor.intercepting(self._from_local, self._to_local, self._redistribute):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor not in types or op.namespace == "prim":
            return super().__torch_dispatch__(op, types, args, kwargs)
        kwargs = kwargs or {}
        if op in WHOLE:
            with self:
                result = WHOLE[op](self, op, *internals.in_schema_order(op, args, kwargs))
            if result is not None:
                return result
        if internals.has_kernel(op, "CompositeImplicitAutograd"):
            return self.open(op, args, kwargs)
        draws_on_gpu = internals.is_random(op) and not all(x.is_cpu for x in args if isinstance(x, Tensor))
        has_keyword = any(isinstance(x, Tensor) for x in kwargs.values())
        if dtensor.has_own_handler(op) or torch.Tag.inplace_view in op.tags or draws_on_gpu or has_keyword:
            raise NotImplementedError(f"{op} has no local form on a DTensor")
        call = dtensor.plan_call(op, args, kwargs)
        result = next(filter(dtensor.is_spec, internals.leaves(call.result)), None)
        is_in_place = internals.schema_of(op).is_mutable
        if is_in_place and not (type(args[0]) is DTensor and result and result.placements == args[0].placements):
            raise NotImplementedError(f"{op} changes a DTensor's placements in place")
        with self:
            if self._moves_operands(call.operands):
                self.hidden_move = self.recorder.g.facts.source or str(op)
            local = [self._operand(op, operand, result) for operand in call.operands]
            if op is aten.embedding.default:
                local = _for_local_rows(call.operands[0].want, *local)
            found = call.op(*call.nest(local), **kwargs)
        return args[0] if is_in_place else dtensor.wrap(found, call.result)

    def _moves_operands(self, operands: Sequence[dtensor.Operand]) -> bool:
        """In a way that backward has to repeat or undo. Eager's then goes by DTensor's costs, operator by operator."""
        tensors = [(self._has_gradient(x), have, want) for x, have, want in operands if dtensor.is_spec(have)]
        return any(has_gradient for has_gradient, _, _ in tensors) and any(
            old != new and (not old.is_replicate() or (has_gradient and not new.is_partial()))
            for has_gradient, have, want in tensors
            for old, new in zip(have.placements, want.placements)
        )

    def _operand(self, op: Any, operand: dtensor.Operand, result: Any) -> Any:
        local, have, want = operand
        if not dtensor.is_spec(have):
            return want
        if have.placements != want.placements:
            local = self.convert(local, have, dtensor.placed(have, want.placements))
        if not (result and result.tensor_meta.dtype.is_floating_point and self._has_gradient(local)):
            return local
        pairs = list(zip(want.placements, result.placements))
        if not all(_is_local_derivative(op, *pair) for pair in pairs):
            raise NotImplementedError(f"the gradient of {op} is not local on {want.placements}")
        if averaged := _axes(result, [new != old and new.is_partial("avg") for old, new in pairs]):
            local = self._standing_for(local, with_share_of_gradient(self.recorder.g, self.read(local), averaged))
        return self.shared(local, _axes(result, [old.is_replicate() and not new.is_replicate() for old, new in pairs]))

    def shared(self, local: Tensor, axes: Axes) -> Tensor:
        """For work that differs between the ranks along `axes`, where `local` is the same on all."""
        if not (axes and self._has_gradient(local)):
            return local
        return self._standing_for(local, self.gradients.shared(self.read(local), axes))

    def convert(self, local: Tensor, have: Any, want: Any) -> Tensor:
        for placement in have.placements:
            if (mask := dtensor.mask_of(placement)) is not None:  # DTensor would apply it out of the gradient's sight
                local = local.masked_fill(mask if mask.dim() == local.dim() else mask.unsqueeze(-1), 0)
                have = dtensor.placed(have, [Partial() if each is placement else each for each in have.placements])
        x = self.read(local)
        with torch.no_grad(), mock.patch.object(self, "required_grad_mode", None):
            converted = dtensor.redistribute_local(local, have, want) if have.placements != want.placements else local
        if converted is local:
            return self._view_with_gradient(local, want, whole_for_partial(have.placements))
        if not self._has_gradient(local):
            return converted
        if not all(map(_is_linear, (*have.placements, *want.placements))):
            raise NotImplementedError(f"the gradient from {want.placements} to {have.placements} is not supported")
        y = self.gradients.converted(x, self.read(converted), converted, want, whole_for_partial(have.placements))
        return self._standing_for(converted, y)

    def _from_local(self, apply: Any, local: Tensor, mesh: Any, placements: Any, checks: bool, *rest: Any) -> Any:
        self._check_is_tracing()
        if checks:
            raise NotImplementedError("from_local is called with run_check=True")
        with torch.no_grad(), internals.without_top_mode():
            spec = spec_of(apply(fake_like(local), mesh, placements, checks, *rest))
        if len(rest) > 2 and rest[2] is not None and self._has_gradient(local):
            x = self.read(local)
            return dtensor.wrap(self._beside(local, self.gradients.converted(x, x, local, spec, rest[2])), spec)
        return dtensor.wrap(self._view_with_gradient(local, spec, whole_for_partial(placements)), spec)

    def _to_local(self, apply: Any, x: Any, gradient_placements: Sequence[Any] | None) -> Tensor:
        self._check_is_tracing()
        local, usual = local_of(x), whole_for_partial(x.placements)
        pairs = list(zip(usual, gradient_placements or usual))
        if not self._has_gradient(local) or all(old == new for old, new in pairs):
            return aten.alias.default(local)
        is_shared = [own.is_replicate() and new == Partial() for own, (_, new) in zip(x.placements, pairs)]
        if not all(shared or old == new for shared, (old, new) in zip(is_shared, pairs)):
            raise NotImplementedError(f"to_local takes {x.placements} to have the gradient {gradient_placements}")
        return self._beside(local, self.gradients.shared(self.read(local), _axes(spec_of(x), is_shared)))

    def _redistribute(self, apply: Any, x: Any, mesh: Any, placements: Any, is_async: bool, *dtypes: Any) -> Any:
        self._check_is_tracing()
        if mesh != x.device_mesh or set(internals.leaves(dtypes)) - {None, x.dtype}:
            raise NotImplementedError("redistribute changes the mesh or the dtype")
        want = dtensor.placed(spec_of(x), placements)
        return dtensor.wrap(self.convert(local_of(x), spec_of(x), want), want)

    def _check_is_tracing(self) -> None:
        if internals.current_mode() is not self:
            raise NotImplementedError("the backward of an autograd.Function computes with DTensors")

    def _has_gradient(self, local: Tensor) -> bool:
        return torch.is_grad_enabled() and self.read(local) in self.recorder.differentiable

    def _view_with_gradient(self, local: Tensor, spec: Any, target: Sequence[Any]) -> Tensor:
        """A write through the view loses the mark. The sum is then no longer pending where the write was."""
        view = aten.alias.default(local)
        if self._has_gradient(view):
            alias = self.alias_of(view)
            alias.value = self.gradients.converted(alias.value, alias.value, view, spec, target)
        return view

    def _beside(self, local: Tensor, value: ir.Value) -> Tensor:
        """A view whose mark must not be lost. It is tracked as a copy, so neither may be written to."""
        twin = self._standing_for(local, value)
        self.alias_of(twin).overlaps = self.alias_of(local).overlaps = self.alias_of(local).root.overlaps = True
        return twin

    def _standing_for(self, local: Tensor, value: ir.Value) -> Tensor:
        with internals.without_top_mode():
            twin = fake_like(local)
        self.recorder.differentiable.add(value)
        self.track(twin, value)
        return twin


def _axes(spec: Any, chosen: Sequence[bool]) -> Axes:
    return frozenset((spec.mesh, dim) for dim, is_chosen in enumerate(chosen) if is_chosen)


def _is_linear(placement: Any) -> bool:
    return not placement.is_partial() or placement.is_partial("sum") or placement.is_partial("avg")


def _is_local_derivative(op: Any, operand: Any, result: Any) -> bool:
    """Whether eager's gradient along one dimension of the mesh is the derivative of each rank's own work."""
    if result.is_replicate():
        return operand.is_replicate()
    if result.is_partial("avg") and not (operand.is_partial() or operand.is_replicate()):
        return op.overloadpacket is aten.mean
    return _is_linear(operand) and _is_linear(result)


def _for_local_rows(table: Any, weight: Tensor, ids: Tensor, padding: int = -1, *options: bool) -> list[Any]:
    """DTensor shifts the ids to this rank's rows. The other arguments only matter to its gradient, which is global."""
    if any(placement.is_shard(0) for placement in table.placements):
        if any(options):
            raise NotImplementedError("an embedding that is sharded by rows has a sparse or a scaled gradient")
        padding -= dtensor.offset_of(table)[0]
    return [weight, ids, padding if 0 <= padding < len(weight) else -1, *options]
