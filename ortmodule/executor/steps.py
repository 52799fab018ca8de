"""One call of a plan: forward runs up to the YieldOp, and autograd resumes it there, stage by stage."""

import copy
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import facts
from ortmodule.executor import custom_gradient  # noqa: F401  (fills the table)
from ortmodule.executor.arrivals import Gates
from ortmodule.executor.checkpoints import CheckpointedCall, hidden_from_checkpoint
from ortmodule.executor.plan import PartialGraphExecutionState, Plan, Range
from ortmodule.executor.replay import Replay, ReplayedCall
from ortmodule.executor.saved import measure_saved
from ortmodule.graph.compiled import Compiled, Cut, Stage
from ortmodule.graph.values import device_of, inputs_of, is_gpu, name_of, rank_of
from ortmodule.operators.shortcuts import closed_routes, watches_among
from ortmodule.private import internals
from ortmodule_kernels import buffers

_Orders = tuple[tuple[int, tuple[int, ...]], ...]  # inputs, each with an order of axes
# From the strides of the gradients that have arrived, by output, to the order of axes that eager gives each input's
OrdersInEager = Callable[[Mapping[int, Sequence[int]]], Mapping[int, list[int]]]


def step_for(
    compiled: Compiled,
    lower: Callable[[ir.Graph], None],
    stop: list[Any] | None = None,
    orders_in_eager: OrdersInEager = lambda strides: {},
) -> "InferenceStep | TrainingStep":
    """`executor.boundary.run_inside` calls it."""
    plan = Plan(compiled.graph, lower, stop, compiled.ranges)
    return TrainingStep(plan, compiled.stages, orders_in_eager) if compiled.stages else InferenceStep(plan)


def _order_of(value: ir.Value) -> tuple[int, ...] | None:
    return None if (order := facts(value).order) is None else tuple(order)


def _forward_range(plan: Plan, results: Sequence[ir.Value], saved: Sequence[str] = ()) -> Range:
    owned = {name_of(value): _order_of(value) for value in results}
    inputs = map(name_of, plan.graph.inputs)
    return plan.range("forward", inputs, [*owned, *saved], owned=tuple(owned.items()), is_forward=True)


class InferenceStep:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.inputs = [name_of(value) for value in plan.graph.inputs]
        self.outputs = [name_of(value) for value in plan.graph.outputs]
        self.forward = _forward_range(plan, plan.graph.outputs)

    def __call__(self, inputs: list[Any], views: Any = None) -> tuple[list[Any], None]:
        values = _run_forward(self, inputs)
        return [x.detach() if isinstance(x := values[name], Tensor) else x for name in self.outputs], None


class TrainingStep:
    def __init__(self, plan: Plan, stages: Sequence[Stage], orders_in_eager: OrdersInEager) -> None:
        self.plan, results = plan, inputs_of(plan.nodes[plan.yield_position])
        self.inputs = [name_of(value) for value in plan.graph.inputs]
        self.outputs = [name_of(value) for value in results]
        saved = [name for stage in stages for name in (*stage.saved, *stage.sizes, *stage.recordings)]
        self.forward = _forward_range(plan, results, saved)
        self.replay = Replay(plan, self.forward, self.inputs, saved)
        self.saved = [plan.values[name] for stage in stages for name in stage.saved]
        self.gates: Gates | None = None
        self.watches = watches_among(plan.values[name] for name in dict.fromkeys(saved))
        self.stages = [_StageRunner(plan, stages, index, orders_in_eager) for index in range(len(stages))]

    def __call__(
        self, inputs: list[Any], views: dict[int, Callable[[list[Any]], Tensor]]
    ) -> tuple[list[Any], Callable[[], None] | None]:
        """Gives the outputs and, under a checkpoint, a function that the caller must call to save for backward.

        Outputs in `views` are made from other outputs, in time for the stages that read them, and are taken out.
        """
        call = self.replay.remember(inputs)
        if (hook := internals.checkpoint_pack_hook()) is None:
            return self._join_autograd(call, _run_forward(self, inputs), views), None
        run_again = copy.copy(call).run_fast_again  # of a copy, so as to make no cycle
        call.checkpointed = CheckpointedCall(hook, [runner.stage for runner in self.stages], run_again)
        with hidden_from_checkpoint():
            values = _run_forward(self, inputs)
            return self._join_autograd(call, values, views), functools.partial(call.checkpointed.save, values)

    def lower_backward(self) -> None:
        """Ahead of time, if one output is clearly the one to go back from. Its kernels are then built meanwhile."""
        names = {index: name for runner in self.stages for index, name in runner.stage.outputs.items()}
        losses = [name for name in names.values() if not rank_of(self.plan.values[name])]
        if len(first := losses or list(names.values())) == 1:
            arrived = {*first, *self.watches}
            for runner in reversed(self.stages):
                if not arrived.isdisjoint(runner.stage.arriving()):
                    arrived.update(self.plan.lowered(runner.cut(arrived)).fetches)
                    arrived.update([names[i] for i, name in runner.stage.inner_outputs.items() if name in arrived])

    def outputs_with_gradients(self) -> set[int]:
        """Those for which one has arrived so far."""
        return {index for runner in self.stages for index, name in runner.stage.outputs.items() if name in runner.seen}

    def _join_autograd(self, call: ReplayedCall, values: dict[str, Any], views: dict[int, Any]) -> list[Any]:
        inputs = call.inputs
        if self.plan.saved is None:
            self.plan.saved = measure_saved(self.saved, values, inputs)
        # Detached, a result shares its version counter with what backward saved, and is no view in autograd's eyes.
        outputs = [x.detach() if isinstance(x := values[name], Tensor) else x for name in self.outputs]
        tokens: dict[tuple[int, int], Tensor] = {}
        gates: list[list[Tensor]] = [[] for _ in self.stages]
        for own, runner in enumerate(self.stages):
            stage = runner.stage
            if self.gates:
                self.gates.add_before(own, inputs, gates)
            results = _apply_stage(
                (runner, values, outputs, call),
                *[inputs[index] for index in stage.inputs],
                *[outputs[index] for index in stage.inner_outputs],
                *[tokens[own, receiver] for receiver in stage.sends],
                *[inputs[index] for index in stage.holds],
                *gates[own],
            )
            for index, result in zip(stage.outputs, results):
                outputs[index] = views.pop(index)(outputs) if index in views else result
            for sender, token in zip(stage.receives, results[len(stage.outputs) :]):
                tokens[sender, own] = token
        for name in self.watches:
            values[name].show(outputs)
        return outputs


def _run_forward(step: InferenceStep | TrainingStep, inputs: list[Any]) -> dict[str, Any]:
    values, grad_mode = dict(zip(step.inputs, inputs)), torch.is_grad_enabled()
    internals.set_grad_mode(False)  # `torch.no_grad` costs as much as a small kernel. On an error, Boundary resets it.
    try:
        PartialGraphExecutionState(step.plan, values).run(step.forward)
    except IndexError:  # a fused kernel met a bad index; torch's own operators say so in eager's words
        if not step.plan.communicates:  # the other ranks would not join in
            PartialGraphExecutionState(Plan(step.plan.graph), dict(zip(step.inputs, inputs))).run_to(step.outputs)
        raise
    internals.set_grad_mode(grad_mode)
    return values


class Backward(torch.autograd.Function):
    """One stage. Stages are joined by empty tokens, whose gradients carry the values that cross between them."""

    @staticmethod
    def forward(ctx: Any, call: tuple["_StageRunner", dict[str, Any], list[Any], ReplayedCall], *_: Tensor) -> Any:
        ctx.runner, values, outputs, ctx.call = call
        stage = ctx.runner.stage
        ctx.set_materialize_grads(False)
        ctx.others = {name: values[name] for name in stage.sizes}
        if ctx.call.checkpointed is None:
            ctx.save_for_backward(*map(values.__getitem__, stage.saved))
            for name in stage.recordings:
                ctx.others[name] = values[name]
        for index, name in stage.outputs.items():
            if name in ctx.runner.seen:  # as logits are, whose loss the caller computes
                buffers.release_when_freed(outputs[index])
        return *[outputs[index] for index in stage.outputs], *map(_token, ctx.runner.tokens)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        runner, stage = ctx.runner, ctx.runner.stage
        values = {}
        for (index, name), dy in zip(stage.outputs.items(), gradients):
            if dy is not None:
                values[name] = dy = dy.to_dense() if dy.is_sparse else dy.clone() if internals.is_lazy(dy) else dy
                if ctx.call is not None:
                    ctx.call.strides[index] = dy.stride()
        for token in gradients[len(stage.outputs) :]:
            if token is not None:
                values.update(token.carried)
                token.carried = None
        if values:
            values = runner.run(ctx, values)
        found = (
            None,
            *map(values.get, stage.inputs.values()),
            *map(values.get, stage.inner_outputs.values()),
            *[_carry({name: values[name] for name in names if name in values}, to) for names, to in runner.sends],
        )
        return found + (None,) * (len(ctx.needs_input_grad) - len(found))  # for what it only holds back


_apply_stage = internals.plain_apply(Backward)


def _token(device: str) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device=device)


def _device_of_stage(plan: Plan, stage: Stage) -> str:
    devices = (device_of(plan.values[name]) for name in (*stage.arriving(), *stage.leaving(), *stage.saved))
    return next(filter(is_gpu, devices), "cpu")


def _carry(values: dict[str, Any], device: str) -> Tensor | None:
    if not values:
        return None
    token = _token(device)
    token.carried = values  # type: ignore[attr-defined]
    return token


class _StageRunner:
    def __init__(self, plan: Plan, stages: Sequence[Stage], index: int, orders_in_eager: OrdersInEager) -> None:
        self.plan, self.name = plan, f"backward{len(stages) - 1 - index}"
        self.stage = stage = stages[index]
        # Autograd takes a node's stream from its results on a GPU, so a stage that has none gives a token to nobody.
        device = _device_of_stage(plan, stage)
        lacks_stream = is_gpu(device) and all(device_of(plan.values[name]) != device for name in stage.outputs.values())
        self.tokens = [device] * max(len(stage.receives), lacks_stream)
        self.sends = [(names, _device_of_stage(plan, stages[receiver])) for receiver, names in stage.sends.items()]
        self._donated = tuple(name for sender in stage.receives for name in stages[sender].donates)
        self._input_orders = {index: _order_of(plan.graph.inputs[index]) for index in stage.inputs}
        self._find_orders = orders_in_eager
        self._matrices = [index for index, order in self._input_orders.items() if len(order or ()) > 1]
        self._watches = watches_among(plan.values[name] for name in stage.sizes)
        self._ranges: dict[tuple[Plan, tuple[str, ...], _Orders], Range] = {}
        self.seen: set[str] = set()  # the gradients that have ever arrived

    def run(self, ctx: Any, values: dict[str, Any]) -> dict[str, Any]:
        """From the gradients that arrived to those that leave."""
        stage, call, plan, arrived = self.stage, ctx.call, self.plan, tuple(values)
        replays = torch.is_grad_enabled() or any(map(internals.is_batched, values.values()))
        if stage.saved:
            values.update(zip(stage.saved, ctx.saved_tensors))  # raises if one was changed in place, or has been freed
        # As in eager, what saved nothing can run again. So can the sum of two losses' gradients for one weight.
        saves = bool(stage.saved or stage.recordings)
        if call is None and (saves or replays):
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        values.update(ctx.others)
        if saves and call.checkpointed:
            values.update(call.checkpointed.take(stage))
        if replays:
            self.plan.is_replayed = True
            plan = call.replay.plan
            values.update(call.values({name: values[name] for name in (*stage.saved, *stage.recordings)}))
        for name in self._watches:
            values[name] = values[name].goes_direct()
            arrived += (name,) * values[name]
        key = plan, arrived, () if call is None else self._orders_in_eager(call)
        if not internals.backward_retains_graph():
            ctx.maybe_clear_saved_tensors()  # so that each is freed after its last use
            ctx.call, ctx.others = None, None if saves else ctx.others
        if key not in self._ranges:
            self.seen.update(arrived)
            self._ranges[key] = plan.range_of(self.cut(*key[1:], call.replay.activations if replays else ()))
        PartialGraphExecutionState(plan, values, plan.yield_position + 1).run(self._ranges[key])
        return values

    def _orders_in_eager(self, call: ReplayedCall) -> _Orders:
        """Of the gradients that somebody may see, those that eager does not lay out as their inputs."""
        seen = self._matrices
        if internals.backward_is_complete():
            seen = [index for index in seen if internals.has_visible_gradient(call.inputs[index])]
        if not seen:
            return ()
        orders = self._find_orders(call.strides)
        return tuple((i, tuple(orders[i])) for i in seen if i in orders and tuple(orders[i]) != self._input_orders[i])

    def cut(self, arrived: Container[str], in_eager: _Orders = (), also_fed: Sequence[str] = ()) -> Cut:
        stage, plan = self.stage, self.plan
        closed = [route for name in self._watches for route in closed_routes(plan.values[name], name in arrived)]
        feeds = [*stage.arriving(), *closed, *stage.saved, *stage.sizes, *stage.recordings, *also_fed]
        absent = tuple(name for name in (*stage.arriving(), *closed) if name not in arrived)
        orders = self._input_orders | dict(in_eager)
        owned: dict[str, tuple[int, ...] | None] = dict.fromkeys(stage.donates)
        for index, name in stage.inputs.items():
            owned[name] = None if facts(plan.values[name]).sparse else orders[index]
        options = {"absent": absent, "owned": tuple(owned.items()), "donated": self._donated}
        return Cut.of(self.name, feeds, stage.leaving(), **options)
