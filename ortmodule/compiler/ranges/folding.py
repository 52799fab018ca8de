"""Folds into a hand-written kernel the neighbouring nodes that it can do on its way."""

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.passes import remove_dead_nodes
from ortmodule.compiler.ranges.batch_norm import fold_batch_norm, fold_batch_norm_gradient
from ortmodule.compiler.ranges.products import fold_convolution, fold_product
from ortmodule.graph.values import operator_of
from ortmodule.settings import Settings

_FOLDS = {
    "MatMul": fold_product,
    "Conv": fold_convolution,
    "ortmodule::ConvInputGrad": fold_convolution,
    "ortmodule::ConvWeightGrad": fold_convolution,
    "BatchNormalization": fold_batch_norm,
    "ortmodule::BatchNormalizationGrad": fold_batch_norm_gradient,
}


def fold_neighbours(graph: ir.Graph, _: Settings) -> None:
    """A folded node takes the place of its anchor, so the order of the work and the lifetimes of values stay."""
    computed = set(graph.inputs)
    for node in list(graph):
        if node.graph is None:
            continue
        if (fold := _FOLDS.get(operator_of(node))) and not facts(node).contested:
            node = fold(node, computed) or node
        computed.update(node.outputs)
    remove_dead_nodes(graph)
