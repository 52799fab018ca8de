"""Folds into a hand-written kernel the neighbouring nodes that it can do on its way."""

import onnx_ir as ir

from graph_transformers.passes import remove_dead_nodes
from ortmodule.folding.batch_norm import fold_batch_norm, fold_batch_norm_gradient
from ortmodule.folding.products import fold_convolution, fold_product
from ortmodule.folding.windows import bypass_writes
from ortmodule.graph.values import operator_of

_FOLDS = {
    "MatMul": fold_product,
    "Conv": fold_convolution,
    "ortmodule::ConvInputGrad": fold_convolution,
    "ortmodule::ConvWeightGrad": fold_convolution,
    "BatchNormalization": fold_batch_norm,
    "ortmodule::BatchNormalizationGrad": fold_batch_norm_gradient,
}


def fold_neighbours(graph: ir.Graph) -> None:
    """A folded node takes the place of its anchor, so the order of the work and the lifetimes of values stay."""
    bypass_writes(graph)
    computed = set(graph.inputs)
    for node in list(graph):
        if node.graph is None:
            continue
        if fold := _FOLDS.get(operator_of(node)):
            node = fold(node, computed) or node
        computed.update(node.outputs)
    remove_dead_nodes(graph)
