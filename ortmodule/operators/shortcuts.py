"""Lets a gradient pass by a result of the graph, on those calls where nobody can tell.

The loss's gradient reaches the logits through autograd, as one dense tensor, so that hooks and `autograd.grad` see it.
Hardly any call looks. So the graph has two routes, and each backward sends the gradient down one of them:

    watch = Watch()                         in forward; it is shown the results once autograd knows them
    direct = Route(dy, watch, direct=1)     dy if backward feeds True for the watch, and else zeros
    through = Route(dy, watch, direct=0)    the other way round

The graph is right as it stands. A step only saves work, by declaring the route of zeros absent.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.graph.builder import Builder
from ortmodule.graph.values import HOST, INT64, Type, name_of, operator_of
from ortmodule.operators.table import Call, binder, kernel, traits
from ortmodule.private import internals
from ortmodule.private.hooks import only_starts_backward

_WATCH, _ROUTE = "ortmodule::Watch", "ortmodule::Route"

traits(_WATCH, _ROUTE, needs_host=True)


def new_watch(g: Builder, results: list[int]) -> ir.Value:
    """`results` are the positions, among the graph's, of those that the direct route passes by."""
    return g.node(_WATCH, [], [Type(INT64, (), HOST)], results=results).outputs[0]


def fork(g: Builder, dy: ir.Value, watch: ir.Value) -> list[ir.Value]:
    """The direct route, and the one through the results."""
    return [g.op(_ROUTE, dy, watch, direct=direct) for direct in (1, 0)]


def watches_among(values: Iterable[ir.Value]) -> list[str]:
    return [name_of(value) for value in values if operator_of(value.producer()) == _WATCH]


def closed_routes(watch: ir.Value, direct: bool) -> list[str]:
    routes = [node for node in watch.consumers() if operator_of(node) == _ROUTE]
    return [name_of(node.outputs[0]) for node in routes if node.attributes["direct"].as_int() != direct]


class _History:
    """What the calls of one graph have shown."""

    def __init__(self) -> None:
        self.went_direct = self.has_second_loss = False

    def note(self, gradients: Sequence[Tensor | None]) -> None:
        """With another loss on the results, the direct route would repeat products that run anyway."""
        self.has_second_loss |= self.went_direct and any(gradient is not None for gradient in gradients)


class Watch:
    """Knows, for one call, whether the gradient of some results can be seen."""

    def __init__(self, positions: Sequence[int], history: _History) -> None:
        self._positions, self._history = positions, history
        self._results: list[weakref.ref[Tensor]] = []
        self._hooks: list[tuple[Mapping[int, Any], int]] = []  # autograd's own tables, and how many of ours each holds

    def show(self, results: Sequence[Any]) -> None:
        for x in map(results.__getitem__, self._positions):
            if x.grad_fn is not None:  # hooks outlive their tensor, so their tables are fetched now
                handles = [x.register_hook(print), x.grad_fn.register_hook(print)]
                self._hooks += [(handle.hooks_dict_ref(), 0) for handle in handles]
                self._hooks.append((x.grad_fn.register_prehook(self._history.note).hooks_dict_ref(), 1))
                self._results.append(weakref.ref(x))
                for handle in handles:
                    handle.remove()

    def goes_direct(self) -> bool:
        """Asked during backward."""
        self._history.went_direct = (
            bool(self._results)
            and not self._history.has_second_loss
            and internals.backward_is_complete()
            and all(sum(not only_starts_backward(x) for x in hooks.values()) == ours for hooks, ours in self._hooks)
            and not any((x := result()) is not None and x.retains_grad for result in self._results)
        )
        return self._history.went_direct


@binder(_WATCH)
def _bind_watch(node: ir.Node) -> Call:
    return Call(Watch, [], {"positions": node.attributes["results"].as_ints(), "history": _History()})


@kernel(_ROUTE, aliases=True)
def route(dy: Tensor, watch: bool, *, direct: int) -> Tensor:
    return dy if (watch is True) == direct else torch.zeros_like(dy)
