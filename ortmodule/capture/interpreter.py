"""Runs Dynamo's FX graph on fake tensors under the tracer, and handles the nodes that never reach the dispatcher."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from ortmodule.capture.recorder import Recorder
from ortmodule.capture.repeats import Repeats
from ortmodule.capture.symbols import SYMBOLIC, Symbols
from ortmodule.capture.tracer import Tracer
from ortmodule.fallback import Uncapturable
from ortmodule.graph.values import DOUBLE, HOST, INT64, Type, new_value, type_of
from ortmodule.private import internals
from ortmodule.private.dtensor import DTensor, local_of
from ortmodule.private.dynamo.corrections import CALL_SITE
from ortmodule.private.dynamo.traced import users_line_of
from ortmodule.private.fakes import (
    HigherOrderOperator,
    below_autograd,
    count_transforms,
    enable_python_dispatcher,
    fake_like,
    leave_vmap,
    tracing_context,
)
from ortmodule.settings.outputs import MARK_RESULT

# Calls that need autograd above the tracer, or that change state which a graph cannot hold.
_REFUSED = re.compile(
    r"_saved_tensors_hooks_disable|requires_grad_|detach_|retain_grad|register_hook|backward|grad|_enter_dual_level|_(grad|jvp)_increment_nesting"
    r"|_set_deterministic_algorithms|(set|wait|record|synchronize)_(stream|event)|set_|manual_seed"
)


class Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, tracer: Tracer, compares: bool = True) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.tracer = tracer
        self.recorder = tracer.recorder
        self.compares = compares  # whether the FX nodes' examples were made in the gradient mode that they run in
        self.hidden_writes: list[tuple[fx.Node, str]] = []
        self.marked: list[Tensor] = []  # as results of the module
        self._autocasts: list[Any] = []
        self._repeats = Repeats(module, tracer)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run(*args, **kwargs)
        except BaseException:
            for context in reversed(self._autocasts):
                context.__exit__(None, None, None)
            raise

    def run_node(self, n: fx.Node) -> Any:
        if n.op in ("placeholder", "output"):
            return super().run_node(n)
        if n not in self._repeats.done:
            self._repeats.before(n, self.env)
        result = self._repeats.done.pop(n) if n in self._repeats.done else self._run_alone(n)
        self._repeats.after(n, self.env, result)
        return result

    def _run_alone(self, n: fx.Node) -> Any:
        if n.op == "get_attr":
            return super().run_node(n)
        place = self.recorder.g.facts.source = users_line_of(n)
        writes = self.tracer.hidden_writes
        try:
            result = self._run_call(n)
        except Uncapturable:
            raise
        except Exception as error:
            site = n.meta.get(CALL_SITE) if _can_run_alone(n) else None
            raise Uncapturable(str(error).partition("\n")[0] or type(error).__name__, place, site) from error
        if self.tracer.hidden_writes > writes:
            self.hidden_writes.append((n, place))
        return result

    def _run_call(self, node: fx.Node) -> Any:
        name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if isinstance(node.target, HigherOrderOperator):
            if name not in _HIGHER_ORDER:
                raise NotImplementedError(f"torch.ops.higher_order.{name} is not supported")
            return _HIGHER_ORDER[name](self, *args, **kwargs)
        if node.target is MARK_RESULT:
            return self.marked.append(args[0])
        if _REFUSED.fullmatch(name):
            raise NotImplementedError(f"{name} cannot be part of a graph")
        if name == "_enter_inference_mode":  # which, inside a graph, is no more than no_grad
            return torch.set_grad_enabled(torch.is_grad_enabled() and not args[0])
        if name == "_exit_inference_mode":
            return args[0].__exit__(None, None, None)
        if name == "item":
            return self._item(args[0], node.meta["example_value"])

        is_torchs = isinstance(node.target, str) or (getattr(node.target, "__module__", None) or "").startswith("torch")
        self.tracer.required_grad_mode = None if is_torchs else torch.is_grad_enabled()
        torch.set_autocast_cache_enabled(False)  # the cache would outlive a write, and hold fake tensors
        with self.tracer:
            result = getattr(self, node.op)(node.target, args, kwargs)
        if name == "_enter_autocast":
            self._autocasts.append(result)
        elif name == "_exit_autocast" and self._autocasts:
            self._autocasts.pop()
        elif name == "_get_data_attr":
            self.tracer.alias_of(result).is_data = True
        elif isinstance(result, Tensor) and any(x is not result and local_of(x) is result for x in args):
            with self.tracer:  # a DTensor's own tensor, which autograd does not know
                result = result.detach()
        self._compare(node, result)
        return result

    def _compare(self, node: fx.Node, result: Any) -> None:
        """Dynamo ran the same call with autograd on. It knows which operators have no derivative."""
        examples = internals.leaves(node.meta.get("example_value"))
        given = internals.leaves([source.meta.get("example_value") for source in node.all_input_nodes])
        had_gradient = self.compares and any(isinstance(x, Tensor) and x.requires_grad for x in given)
        for tensor, example in zip(internals.leaves(result), examples):
            if isinstance(tensor, Tensor) and isinstance(example, Tensor) and not internals.is_batched(tensor):
                if tensor.dtype != example.dtype:
                    raise NotImplementedError(f"{node.name} gives {tensor.dtype} where eager gives {example.dtype}")
                if str(getattr(tensor, "placements", "")) != str(getattr(example, "placements", "")):
                    raise NotImplementedError(f"{node.name} is not placed as in eager")
                alias = self.tracer.alias_of(tensor)
                if had_gradient and not example.requires_grad and not any(example is x for x in given):
                    alias.value = self.recorder.detached(alias.value)

    def _item(self, tensor: Tensor, number: Any) -> Any:
        """A Python float that has changed between calls arrives in a tensor."""
        if self.recorder.symbols.define(number, "scalar"):
            dtype = DOUBLE if isinstance(number, torch.SymFloat) else INT64
            value = self.recorder.g.op("ortmodule::Item", self.tracer.read(tensor), like=Type(dtype, (), HOST))
            value.name = str(self.recorder.symbols.dim(number))
        return number

    def checkpoint(self, body: fx.GraphModule, *args: Any, **options: Any) -> Any:
        known = self.recorder.g.facts
        outer = known.recompute
        known.recompute = outer or next(self.recorder.regions)
        given = {
            alias: alias.root.version for alias in (self.tracer.alias_of(x) for x in args if isinstance(x, Tensor))
        }
        try:
            result = Interpreter(body, self.tracer, self.compares).run(*args)
        finally:
            known.recompute = outer
        if torch.is_grad_enabled() and any(alias.root.version != version for alias, version in given.items()):
            raise NotImplementedError("a checkpoint writes to a buffer, which eager does again in backward")
        return result

    def autograd_function(self, forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **options: Any) -> Any:
        if options.keys() - {"non_differentiable_idx", "saved_for_backward_idx"}:
            raise NotImplementedError("an autograd.Function changes its input in place, or sets a gradient's dtype")
        recorder, tracer = self.recorder, self.tracer
        inputs = [tracer.read(x) if isinstance(x, Tensor) else None for x in args]
        with torch.no_grad():
            output, saved = Interpreter(forward, tracer, compares=False).run(*args)
        if not torch.is_grad_enabled() or recorder.differentiable.isdisjoint(inputs):
            return output
        if any(type(x) is DTensor for x in internals.leaves((args, output, saved))):
            raise NotImplementedError("an autograd.Function computes with DTensors")

        outputs = list(output) if isinstance(output, tuple | list) else [output]
        places = [index for index, y in enumerate(outputs) if isinstance(y, Tensor)]
        graph, gradients = _trace_backward(backward, outputs, saved, recorder)
        wanted = [(x, dx) for x, dx in zip(inputs, gradients) if x in recorder.differentiable and dx is not None]
        graph.outputs.extend(dx for _, dx in wanted)
        results = [recorder.detached(tracer.read(outputs[index])) for index in places]
        kept = [recorder.symbols.number(recorder.g, x) if isinstance(x, SYMBOLIC) else tracer.read(x) for x in saved]
        operands = [*results, *(x for x, _ in wanted), *(x for x in kept if isinstance(x, ir.Value))]
        node = recorder.g.node("ortmodule::CustomGradient", operands, list(map(type_of, results)), backward=graph)
        for index, value in zip(places, node.outputs):
            recorder.derived(value, operands)
            outputs[index] = fake_like(outputs[index])
            tracer.track(
                outputs[index], recorder.detached(value) if index in options["non_differentiable_idx"] else value
            )
        return tuple(outputs) if isinstance(output, tuple | list) else outputs[0]


_HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "tag_activation_checkpoint": Interpreter.checkpoint,
    "autograd_function_apply": Interpreter.autograd_function,
}


def _can_run_alone(node: fx.Node) -> bool:
    """Dynamo cannot end a graph inside a torch.func transform, nor at torch's control flow."""
    if isinstance(node.target, HigherOrderOperator):
        return node.target.__name__ in _HIGHER_ORDER
    return "_functorch" not in (node.meta.get("stack_trace") or "")


def _trace_backward(
    body: fx.GraphModule, outputs: Sequence[Any], saved: Sequence[Any], outer: Recorder
) -> tuple[ir.Graph, list[ir.Value | None]]:
    tracer = Tracer(Recorder(outer.symbols, outer.eager_rng))
    graph = tracer.recorder.g.graph
    given: list[Any] = []
    graph.name = "backward"
    for x in [*outputs, *saved]:
        if isinstance(x, Tensor):
            x = fake_like(x)
            graph.inputs.append(tracer.track(x, new_value(outer.symbols.type_of(x), f"in{len(given)}")).value)
        elif isinstance(x, SYMBOLIC) and isinstance(value := outer.symbols.number(outer.g, x), ir.Value):
            graph.inputs.append(new_value(type_of(value), value.name))
        given.append(x)
    # Backward runs outside autocast, and a second derivative differentiates it.
    with internals.without_autocast(), torch.enable_grad():
        gradients = Interpreter(body, tracer, compares=False).run(*given)
    if any(isinstance(x, Tensor) and tracer.alias_of(x).version for x in given[len(outputs) :]):
        raise NotImplementedError("the backward of an autograd.Function changes a saved tensor")
    return graph, [tracer.recorder.g.Identity(tracer.read(dx)) if isinstance(dx, Tensor) else None for dx in gradients]


@contextlib.contextmanager
def tracing(fake_mode: Any = None) -> Iterator[Symbols]:
    """Fake tensors (by default Dynamo's), no autograd, and the caller's autocast; all undone afterwards."""
    symbols = Symbols(is_guarded=fake_mode is None)
    fake_mode = fake_mode or tracing_context().fake_mode
    grad_mode, cache = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    transforms = count_transforms()
    try:
        with (
            internals.without_modes(),
            fake_mode,
            enable_python_dispatcher(),
            below_autograd(),
        ):
            yield symbols
    finally:
        while count_transforms() > transforms:
            leave_vmap()  # the other transforms are refused before they begin
        torch.set_grad_enabled(grad_mode)
        torch.set_autocast_cache_enabled(cache)


def has_tensors(module: fx.GraphModule) -> bool:
    """Whether it makes any. One that does not only computes with Python's numbers, or switches a mode."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    return any(
        isinstance(x, Tensor) for node in calls for x in internals.leaves(node.meta.get("example_value"))
    ) or any(node.meta.get("example_value") is None and node.all_input_nodes for node in calls)
