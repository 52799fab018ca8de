"""A block of Dynamo's graph that is like an earlier one is not run on fake tensors: its ONNX nodes are copies."""

import collections
import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from graph_transformers.facts import facts
from ortmodule.capture.symbols import SYMBOLIC, is_dense
from ortmodule.capture.tracer import Tracer
from ortmodule.graph.copying import copy_nodes
from ortmodule.graph.values import HOST, device_of, inputs_of
from ortmodule.operators.memory import behind_views
from ortmodule.private import internals
from ortmodule.private.dtensor import is_group, local_of
from ortmodule.private.dynamo.corrections import BLOCKS
from ortmodule.private.dynamo.states import kind_of
from ortmodule.private.dynamo.subgraphs import only_calls
from ortmodule.private.dynamo.traced import users_line_of
from ortmodule.private.fakes import count_transforms, fake_like


@dataclass
class _Recording:
    block: list[fx.Node]
    given: list[Any]
    values: list[ir.Value]  # of the tensors in `given`
    before: Any
    last: ir.Node | None
    work: int
    nodes: list[ir.Node] = field(default_factory=list)
    results: dict[int, tuple[Any, ir.Value | None]] = field(default_factory=dict)  # by position in the block


class Repeats:
    def __init__(self, module: fx.GraphModule, tracer: Tracer) -> None:
        self._tracer, self._g, self._bodies = tracer, tracer.recorder.g, dict(module.named_children())
        self._blocks: dict[fx.Node, list[list[fx.Node]]] = {}  # by their first node, the outermost first
        calls = [node for node in module.graph.nodes if node.op != "placeholder"]
        for depth in range(1, max((len(node.meta.get(BLOCKS, ())) for node in calls), default=0) + 1):
            for numbers, nodes in itertools.groupby(calls, lambda node: node.meta.get(BLOCKS, ())[:depth]):  # noqa: B023
                if len(numbers) == depth:
                    block = list(nodes)
                    self._blocks.setdefault(block[0], []).append(block)
        self._known: dict[Hashable, _Recording] = {}
        self._open: list[tuple[Hashable, _Recording]] = []
        self.done: dict[fx.Node, Any] = {}  # the nodes of a copied block, with the results that others read

    def before(self, node: fx.Node, env: Mapping[fx.Node, Any]) -> None:
        for block in self._blocks.get(node, ()):
            inside = set(block)
            read = list(dict.fromkeys(x for each in block for x in each.all_input_nodes if x not in inside))
            given = [env.get(x) for x in read]
            is_plain = only_calls(block, self._bodies)
            if not is_plain or not all(isinstance(x, (Tensor, int, *SYMBOLIC)) or is_group(x) for x in given):
                continue
            values = [self._tracer.read(x) for x in given if isinstance(x, Tensor)]
            key = _signature(block, read), self._kinds(given), self._modes()
            if key in self._known:
                return self._copy(self._known[key], block, given, values)
            last = next(reversed(self._g.graph), None)
            self._open.append((key, _Recording(block, given, values, self._state(given), last, self._tracer.work)))

    def after(self, node: fx.Node, env: Mapping[fx.Node, Any], result: Any) -> None:
        while self._open and self._open[-1][1].block[-1] is node:
            key, recording = self._open.pop()
            if self._finish(recording, lambda each: result if each is node else env[each]):
                self._known[key] = recording

    def _finish(self, recording: _Recording, result_of: Any) -> bool:
        """Whether it only made new tensors from the given ones."""
        tracer, inside = self._tracer, set(recording.block)
        roots = {tracer.alias_of(x).root for x in recording.given if isinstance(x, Tensor)}
        for position, node in enumerate(recording.block):
            if not inside.issuperset(node.users):
                if isinstance(x := result_of(node), Tensor):
                    if (
                        internals.is_batched(x)
                        or (alias := tracer.alias_of(x)).root in roots
                        or not is_dense(local_of(x))
                    ):
                        return False
                    roots.add(alias.root)
                elif not isinstance(x, (int, *SYMBOLIC)):
                    return False
                recording.results[position] = x, tracer.read(x) if isinstance(x, Tensor) else None
        newest_first = itertools.takewhile(lambda node: node is not recording.last, reversed(self._g.graph))
        recording.nodes, recording.work = list(newest_first)[::-1], tracer.work - recording.work
        known = {*recording.values, *(value for node in recording.nodes for value in node.outputs)}
        read = (value for node in recording.nodes for value in inputs_of(node) if value not in known)
        return (
            recording.before == self._state(recording.given)
            and all(value.const_value is not None or device_of(value) == HOST for value in read)
            and all(value is None or value in known for _, value in recording.results.values())
            and not any(node.op_type == "Item" for node in recording.nodes)
        )

    def _copy(self, recording: _Recording, block: list[fx.Node], given: list[Any], values: list[ir.Value]) -> None:
        tracer, copies = self._tracer, dict(zip(recording.values, values))
        made = copy_nodes(self._g, recording.nodes, copies, keep_names=False)
        regions: dict[str, str] = collections.defaultdict(lambda: next(tracer.recorder.regions))
        for node in made:
            if (region := facts(node).recompute) not in ("", self._g.facts.recompute):  # the block's own checkpoint
                facts(node).recompute = regions[region]
        differentiable = tracer.recorder.differentiable
        differentiable.update([copies[v] for node in recording.nodes for v in node.outputs if v in differentiable])
        tracer.work += recording.work
        self.done.update(dict.fromkeys(block))
        for position, (x, value) in recording.results.items():
            self.done[block[position]] = x if value is None else fake_like(x)
            if value is not None:
                tracer.track(self.done[block[position]], copies[value])

    def _kinds(self, given: list[Any]) -> Hashable:
        tracer, tensors = self._tracer, [x for x in given if isinstance(x, Tensor)]
        aliases = [tracer.alias_of(x) for x in tensors]
        roots, values = [alias.root for alias in aliases], [alias.value for alias in aliases]
        sharing = [(roots.index(a.root), values.index(a.value), a.is_data, a.overlaps) for a in aliases]
        flags = [(v in tracer.recorder.differentiable, behind_views(v).is_graph_input()) for v in values]
        return *map(kind_of, given), *sharing, *flags

    def _modes(self) -> Hashable:
        autocast = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")]
        return torch.is_grad_enabled(), count_transforms(), *autocast

    def _state(self, given: list[Any]) -> Any:
        aliases = [self._tracer.alias_of(x) for x in given if isinstance(x, Tensor)]
        return (
            self._modes(),
            self._tracer.hidden_writes,
            [(alias, alias.value, alias.root.version) for alias in aliases],
        )


def _signature(block: list[fx.Node], read: list[fx.Node]) -> Hashable:
    numbers, inside = {node: f"%{number}" for number, node in enumerate([*read, *block])}, set(block)
    return tuple(
        (
            node.target,
            repr(fx.map_arg((node.args, node.kwargs), numbers.get)),
            users_line_of(node),
            inside >= {*node.users},
        )
        for node in block
    )
