"""What each value of a graph is computed from."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from graph_transformers.facts import Effect, Role, facts
from graph_transformers.passes import effect_of
from ortmodule.compiler.flow import trained_values
from ortmodule.graph.values import HOST, device_of, is_state
from ortmodule.operators.table import traits_of


class Sources:
    def __init__(self, graph: ir.Graph) -> None:
        def following(start: Iterable[ir.Value], through: Callable[[ir.Node], bool] = lambda _: True) -> set[ir.Value]:
            found = set(start)
            for node in graph:
                if not found.isdisjoint(node.inputs) and through(node):
                    found.update(node.outputs)
            return found

        inputs = graph.inputs
        # What follows a product or an effect. The rest can be computed before any row is packed, and is not packed.
        self.late = following(value for node in graph if _comes_late(node) for value in node.outputs)
        self.trained = trained_values(graph)
        self.from_parameters = following((x for x in inputs if facts(x).role is Role.PARAMETER), _reads_contents)
        self.from_batch = following((x for x in inputs if device_of(x) != HOST and not is_state(x)), _reads_contents)

    def can_choose_rows(self, mask: ir.Value) -> bool:
        """A trained mask's gradient reads every row. Parameters count under `no_grad` too, so that dropout repeats."""
        return not (mask in self.late or mask in self.trained or mask in self.from_parameters)

    def early_masks(self, attention: ir.Node) -> tuple[ir.Value | None, ...]:
        return tuple(None if mask in self.late else mask for mask in masks_of(attention))


def masks_of(attention: ir.Node) -> list[ir.Value | None]:
    """Its bias and its `keep`."""
    return [*attention.inputs, None, None][3:5]


def _comes_late(node: ir.Node) -> bool:
    return bool(traits_of(node).flops) or effect_of(node) not in (None, Effect.SIZE)


def _reads_contents(node: ir.Node) -> bool:
    return node.op_type != "Shape"
