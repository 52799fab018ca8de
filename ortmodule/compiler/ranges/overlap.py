"""Lets work go on while a collective is in flight. Collectives start in the order that they had."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from graph_transformers.passes import effect_of
from ortmodule.graph.values import HOST, device_of, inputs_of, is_collective
from ortmodule.operators.aten import aten_name
from ortmodule.operators.memory import owner_of
from ortmodule.operators.table import traits_of
from ortmodule.settings import Settings

_Order = Callable[[ir.Node, ir.Node], bool]  # whether the first has to stay on its side of the second


def overlap_collectives(graph: ir.Graph, _: Settings) -> None:
    """Each starts as soon as its operand is there, and is waited for only when its result is read."""
    if any(map(is_collective, nodes := list(graph))):
        started = _pull_forward(nodes, _is_start, _must_follow)
        graph.remove(nodes)
        graph.extend(reversed(_pull_forward(reversed(started), _is_wait, lambda a, b: _must_follow(b, a))))


def _is_wait(node: ir.Node) -> bool:
    return aten_name(node).endswith("::wait_tensor")


def _is_start(node: ir.Node) -> bool:
    return is_collective(node) and not _is_wait(node)


def _must_follow(node: ir.Node, other: ir.Node) -> bool:
    if any(x.producer() is other for x in inputs_of(node)):
        return True
    if _is_wait(other):  # it returns its operand, so a program may go on with either
        return owner_of(inputs_of(other)[0]) in map(owner_of, inputs_of(node))
    return _is_start(node) and other.op_type.startswith("ATen")  # any of which might communicate


def _pull_forward(nodes: Iterable[ir.Node], moves: Callable[[ir.Node], bool], stays_behind: _Order) -> list[ir.Node]:
    """Each node that `moves` goes towards the front as far as it can, with the views and sizes in its way."""
    order: list[ir.Node] = []
    for node in nodes:
        carried, passed = [node], list[ir.Node]()
        while order and moves(node):
            is_in_the_way = any(stays_behind(each, order[-1]) for each in carried)
            if is_in_the_way and not _is_free(order[-1]):
                break
            (carried if is_in_the_way else passed).append(order.pop())
        order += [*reversed(carried), *reversed(passed)]
    return order


def _is_free(node: ir.Node) -> bool:
    return not effect_of(node) and (traits_of(node).view or all(device_of(y) == HOST for y in node.outputs))
