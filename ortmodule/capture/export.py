"""One of Dynamo's graphs as an ONNX forward graph, with what must happen around it: writes and views."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn

from graph_transformers.facts import Role, facts
from ortmodule.capture.aliases import Alias
from ortmodule.capture.interpreter import Interpreter, tracing
from ortmodule.capture.recorder import Recorder
from ortmodule.capture.shards import edges
from ortmodule.capture.shards.tracer import ShardTracer
from ortmodule.capture.symbols import SYMBOLIC, Symbols
from ortmodule.capture.tracer import Tracer
from ortmodule.fallback import Uncapturable
from ortmodule.graph.compiled import Argument, Boundary, Output, Update, ViewOf, root_of
from ortmodule.graph.values import DOUBLE, HOST, INT64, Type, new_value, type_of
from ortmodule.operators.table import traits_of
from ortmodule.private import internals
from ortmodule.private.dtensor import is_group, local_of
from ortmodule.private.fakes import fake_like, is_traceable_wrapper_subclass
from ortmodule.private.saved_tensors import check_saved_tensors, saved_storages, storage_of

PARAMETER_PREFIX = "_original_module."

_SAVE_NOTHING = {"Add", "Sub", "Neg", "Cast", "Concat", "Copy", "ReduceSum", "ReduceMean"}  # nor do views


class Label(NamedTuple):
    name: str
    is_state: bool = False  # a parameter or a buffer


def export(
    module: fx.GraphModule, inputs: Sequence[Any], known: Mapping[int, Label], eager_rng: bool
) -> tuple[ir.Graph, Boundary]:
    """`known` has the labels of the real `inputs`, by id, as far as the caller knows them."""
    placeholders = module.graph.find_nodes(op="placeholder")
    for x in map(local_of, inputs):
        if isinstance(x, Tensor) and is_traceable_wrapper_subclass(x):
            raise Uncapturable(f"{type(x).__name__} is a tensor subclass with operators of its own")
        if isinstance(x, Tensor) and (x.is_neg() or x.is_conj()):
            raise Uncapturable("an argument is a lazily negated or conjugated view")
    edges.check_arguments(inputs)
    grad_mode = torch.is_grad_enabled()
    with tracing() as symbols:
        tracer = ShardTracer(Recorder(symbols, eager_rng))
        fakes = [x if is_group(x) else node.meta["example_value"] for x, node in zip(inputs, placeholders)]
        fakes = [fake_like(x) if isinstance(x, Tensor) else x for x in fakes]
        labels = [known.get(id(x)) or _label_from_source(node, x) for x, node in zip(inputs, placeholders)]
        positions = _add_inputs(tracer, symbols, fakes, inputs, labels)
        sources = {tracer.alias_of(fakes[i]): i for i in positions if isinstance(fakes[i], Tensor)}
        autocast = _autocast_state()
        interpreter = Interpreter(module, tracer)
        with tracer.converting():
            results = interpreter.run(*fakes)
        if autocast != _autocast_state():
            raise Uncapturable("autocast is switched without a `with` block")

        outputs = _Outputs(tracer, sources)
        examples = [getattr(node, "meta", {}).get("example_value") for node in module.graph.output_node().args[0]]  # type: ignore[union-attr]
        updates = [outputs.update(alias, position) for alias, position in sources.items() if alias.version]
        described = outputs.describe(results, examples)
        views = [tracer.read(x) for x, r in zip(results, described) if isinstance(r, Argument | ViewOf)]
        described = [edges.describe_result(*pair, inputs, outputs.number) for pair in zip(results, described)]
        new_mode = None if torch.is_grad_enabled() == grad_mode else torch.is_grad_enabled()
    if tracer.has_writes:
        check_saved_tensors(module, interpreter.hidden_writes)
    graph, differentiable = tracer.recorder.g.graph, tracer.recorder.differentiable
    boundary = Boundary(positions, updates, described, outputs.views, new_mode)
    for output in filter(None, map(outputs.without_views, interpreter.marked)):
        facts(output).is_result = True
    if trains := not differentiable.isdisjoint(graph.outputs):
        for value in graph.inputs:
            facts(value).requires_grad = value in differentiable
        _mark_changeable(module, graph, boundary, examples)
    with tracing():
        edges.complete(tracer, boundary, inputs)
    for view in views:
        graph.outputs.append(shown := tracer.recorder.g.Identity(view, like=view))
        shown.name, facts(shown).role = f"output-{len(graph.outputs) - 1}", Role.VIEW
    facts(graph).mode = "training" if trains or not differentiable.isdisjoint(views) else "inference"
    facts(graph).work, facts(graph).sizes = tracer.work, symbols.large_sizes()
    return graph, boundary


def _mark_changeable(module: fx.GraphModule, graph: ir.Graph, boundary: Boundary, results: Sequence[Any]) -> None:
    arguments = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    examples = {value: arguments[position] for value, position in zip(graph.inputs, boundary.positions)}
    for result, example in zip(map(root_of, boundary.results), results):
        if isinstance(result, Output):
            examples[graph.outputs[result.index]] = example
    saved = saved_storages(module)
    for value, x in examples.items():
        facts(value).changeable = isinstance(x, Tensor) and storage_of(x) not in saved


def _add_inputs(
    tracer: Tracer, symbols: Symbols, fakes: list[Any], reals: Sequence[Any], labels: list[Label]
) -> list[int]:
    """The user's tensors, the parameters, then the integers that are no tensor's size. Gives their positions."""
    graph = tracer.recorder.g.graph
    tensors = [position for position, x in enumerate(fakes) if isinstance(x, Tensor)]
    positions = sorted(tensors, key=lambda position: labels[position].is_state)
    names = [PARAMETER_PREFIX * label.is_state + label.name for label in labels]
    for position in positions:
        for axis, size in enumerate(local_of(fakes[position]).shape):
            symbols.define(size, f"{names[position]}_dim{axis}")
    taken: set[str] = set()
    for position in positions:
        name = names[position]
        while name in taken:
            name += "_"
        taken.add(name)
        value = new_value(symbols.type_of(local_of(fakes[position])), name)
        if reals[position].requires_grad:
            tracer.recorder.differentiable.add(value)
        if isinstance(reals[position], nn.Parameter) or labels[position].is_state:
            facts(value).role = Role.PARAMETER if isinstance(reals[position], nn.Parameter) else Role.BUFFER
        facts(value).order = tracer.track(fakes[position], value).order
        graph.inputs.append(value)
    for position, x in enumerate(fakes):
        if symbols.define(x, f"{names[position]}_value"):
            dtype = DOUBLE if isinstance(x, torch.SymFloat) else INT64
            graph.inputs.append(new_value(Type(dtype, (), HOST), str(symbols.dim(x))))
            positions.append(position)
    return positions


def _label_from_source(placeholder: fx.Node, x: Any) -> Label:
    return Label(re.sub(r"^[LlGg]_|_+$", "", placeholder.name) or "input", isinstance(x, nn.Parameter))


def _autocast_state() -> list[Any]:
    return [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")]


class _Outputs:
    """A graph's outputs never share memory. Results that do are made again, outside it, as views of one root."""

    def __init__(self, tracer: Tracer, sources: dict[Alias, int]) -> None:
        self.tracer, self.recorder, self.sources = tracer, tracer.recorder, sources
        self.views: dict[int, ViewOf] = {}
        self._results: set[Alias] = set()
        self._known: dict[Alias, Any] = {alias: Argument(position) for alias, position in sources.items()}

    def update(self, alias: Alias, position: int) -> Update:
        value = alias.value if alias.has_recorded_write else self.recorder.detached(alias.value)
        output = self._add(value, alias.order)
        is_last = alias.has_counted_write and not self._is_followed_by_saving(self.recorder.g.graph.outputs[-1])
        return Update(position, output.index, alias.has_recorded_write, alias.has_counted_write, is_last)

    def _is_followed_by_saving(self, value: ir.Value) -> bool:
        nodes = reversed(self.recorder.g.graph)
        later = itertools.takewhile(lambda node: node is not value.producer(), nodes)
        saving = (node for node in later if node.op_type not in _SAVE_NOTHING and not traits_of(node).view)
        return any(self.recorder.differentiable.intersection(node.outputs) for node in saving)

    def describe(self, results: Sequence[Any], examples: Sequence[Any]) -> list[Any]:
        aliases = dict.fromkeys(self.tracer.alias_of(x) for x in results if isinstance(x, Tensor))
        self._results.update(aliases)
        sharers = collections.Counter(alias.root for alias in aliases)
        described = []
        for x, example in zip(results, examples, strict=True):
            if not isinstance(x, Tensor):
                described.append(self.number(x))
                continue
            alias = self.tracer.alias_of(x)
            has_gradient = alias.read(self.recorder) in self.recorder.differentiable
            shared = sharers[alias.root] > 1 or alias.root in self.sources or alias.overlaps
            rebuilt_detached = shared and any(view.detaches for view in alias.path())
            if (has_gradient and rebuilt_detached) or (example.requires_grad and not has_gradient and not alias.view):
                raise Uncapturable("a result's gradient takes a way that the graph does not show")
            if not shared and not example.requires_grad:
                alias.value = self.recorder.detached(alias.value)
            described.append(self._tensor(alias, shared))
        return described

    def without_views(self, x: Tensor) -> ir.Value | None:
        """The output that `x` is, if no other result lies in its memory."""
        alias = self.tracer.alias_of(x)
        is_alone = all(other is alias or other.root is not alias.root for other in self._results)
        result = self._known.get(alias)
        if is_alone and isinstance(result, Output) and result.index not in self.views:
            return self.recorder.g.graph.outputs[result.index]
        return None

    def _tensor(self, alias: Alias, shared: bool) -> Any:
        if alias not in self._known:
            if shared and alias.parent and (view := alias.view):
                arguments = [self.number(argument) for argument in view.arguments]
                parent = self._tensor(alias.parent, shared)
                self._known[alias] = rebuilt = ViewOf(
                    parent, *internals.name_of(view.op), arguments, view.index, view.detaches
                )
                if self._is_read_inside(alias):
                    self._known[alias] = output = self._add(alias.value, alias.order)
                    self.views[output.index] = rebuilt
            else:
                self._known[alias] = self._add(alias.read(self.recorder), alias.order)
        return self._known[alias]

    def _is_read_inside(self, alias: Alias) -> bool:
        """The gradient from inside the graph must then pass through the rebuilt view, for its hooks to see."""
        is_written_back = alias.root in self.sources and alias.root.version
        is_read = alias.value in self.recorder.differentiable and bool(alias.value.uses())
        return alias in self._results and is_read and not is_written_back

    def number(self, x: Any) -> Any:
        if isinstance(x, list):
            return [self.number(item) for item in x]
        number = self.recorder.symbols.number(self.recorder.g, x) if isinstance(x, SYMBOLIC) else x
        return self._add(number, None) if isinstance(number, ir.Value) else number

    def _add(self, value: ir.Value, order: list[int] | None) -> Output:
        """Later nodes read the output itself, so that a hook on it sees their gradients too."""
        g = self.recorder.g
        users = list(value.uses()) if order is not None else []
        with g.right_after(value):
            output = self.recorder.derived(g.Identity(value, like=type_of(value)), [value])
        for user, index in users:
            user.replace_input_with(index, output)
        output.name, facts(output).order = f"output-{len(g.graph.outputs)}", order
        g.graph.outputs.append(output)
        return Output(len(g.graph.outputs) - 1)
