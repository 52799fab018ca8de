"""Finds the stretches of a range that a CUDA graph can hold, and makes each of them one `Recorded` node.

Views and sizes are computed on both sides, where needed. So a stretch gives only tensors that own their memory.
"""

import itertools
from collections.abc import Iterator, Sequence

import onnx_ir as ir
import torch

from graph_transformers.facts import Effect, facts
from graph_transformers.passes import disconnect, effect_of, remove_dead_nodes
from ortmodule.executor.cuda_graphs import Recorder
from ortmodule.executor.program import emit
from ortmodule.graph.builder import Builder
from ortmodule.graph.copying import extract
from ortmodule.graph.values import HOST, device_of, inputs_of, is_gpu, operator_of, rank_of, type_of
from ortmodule.operators.host import can_run_on_host
from ortmodule.operators.memory import behind_views
from ortmodule.operators.table import Call, Wants, bind, binder, traits_of

RECORDED = "ortmodule::Recorded"
LEAST_KERNELS = 4  # a replay costs about as many launches


def with_recorded_stretches(graph: ir.Graph, is_parameter: Sequence[bool], is_owned: Sequence[bool]) -> ir.Graph:
    """A copy of `graph`. Parameters among its inputs keep their addresses, and owned outputs go to the user."""
    graph = extract(graph.name or "range", list(graph), graph.inputs, graph.outputs)
    steady = set(itertools.compress(graph.inputs, is_parameter))
    for nodes in list(_stretches(graph)):
        if sum(not _is_free(node) for node in nodes) >= LEAST_KERNELS:
            _outline(graph, nodes, steady, set(map(behind_views, itertools.compress(graph.outputs, is_owned))))
    remove_dead_nodes(graph)
    return graph


def _stretches(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    nodes: list[ir.Node] = []
    for node in graph:
        if not (_is_size(node) or _is_recordable(node)):
            yield nodes
            nodes = []
        elif _is_size(node):
            nodes += [node] * bool(nodes)
        elif not nodes or device_of(node.outputs[0]) == device_of(nodes[0].outputs[0]):
            nodes.append(node)
        else:
            yield nodes
            nodes = [node]
    yield nodes


def _is_size(node: ir.Node) -> bool:
    on_host = bool(node.outputs) and device_of(node.outputs[0]) == HOST
    return on_host and (can_run_on_host(node) or operator_of(node) in ("Shape", "Size"))


def _is_free(node: ir.Node) -> bool:
    return _is_size(node) or traits_of(node).view


def _is_recordable(node: ir.Node) -> bool:
    if traits_of(node).needs_host or facts(node).contested or effect_of(node) not in (None, Effect.RANDOM):
        return False
    device, call = device_of(node.outputs[0]), bind(node, fast=True)

    def stays(value: ir.Value | None, wants: Wants) -> bool:
        """Whether it reaches the kernel without a copy between the host and the GPU."""
        if value is None or value.const_value is not None:
            return True
        if device_of(value) == HOST:
            return wants is not Wants.TENSOR or not rank_of(value)
        return device_of(value) == device and wants in (Wants.TENSOR, Wants.EITHER) and not facts(value).sparse

    has_own_results = traits_of(node).view or not call.is_view
    on_one_gpu = is_gpu(device) and all(device_of(y) == device and not facts(y).sparse for y in node.outputs)
    return on_one_gpu and has_own_results and all(map(stays, node.inputs, call.wants))


def _outline(graph: ir.Graph, nodes: list[ir.Node], steady: set[ir.Value], given_away: set[ir.Value]) -> None:
    hidden = set(nodes)  # those that nothing outside the stretch will run

    def is_needed(value: ir.Value) -> bool:
        return value.is_graph_output() or not hidden.issuperset(value.consumers())

    for node in filter(_is_free, reversed(nodes)):
        if effect_of(node) or any(map(is_needed, node.outputs)):
            hidden.remove(node)
    results = [value for node in nodes if node in hidden for value in node.outputs if is_needed(value)]
    made = {value for node in nodes for value in node.outputs}
    read = [x for x in dict.fromkeys(x for n in nodes for x in inputs_of(n)) if x not in made and x.const_value is None]
    body = extract("recorded", nodes, read, results)
    remove_dead_nodes(body)
    recorded = Builder(graph, before=nodes[0]).node(
        RECORDED,
        read,
        list(map(type_of, results)),
        body=body,
        device=device_of(nodes[0].outputs[0]),
        steady=[index for index, value in enumerate(read) if behind_views(value) in steady],
        given_away=[index for index, value in enumerate(results) if value in given_away],
    )
    facts(recorded).effect = next(filter(None, map(effect_of, hidden)), None)
    for node in hidden:
        disconnect(node)
    for old, new in zip(results, recorded.outputs):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(hidden)


@binder(RECORDED)
def _bind(node: ir.Node) -> Call:
    body, attributes = node.attributes["body"].as_graph(), node.attributes
    feeds, fetches = [f"x{i}" for i in range(len(body.inputs))], [f"y{i}" for i in range(len(body.outputs))]
    program = emit(body, feeds, fetches, {}, fast=True, is_forward=False)

    def run(arguments: Sequence[object]) -> list[torch.Tensor]:
        program.run(values := dict(zip(feeds, arguments)), [])
        return [values[name] for name in fetches]  # type: ignore[misc]

    device = torch.device(attributes["device"].as_string())
    recorder = Recorder(run, device, attributes.get_ints("steady", ()), attributes.get_ints("given_away", ()))

    def cuda_graph(*arguments: object) -> object:
        results = recorder(arguments)
        return results[0] if len(results) == 1 else results

    return Call(cuda_graph, [Wants.EITHER] * len(node.inputs))
