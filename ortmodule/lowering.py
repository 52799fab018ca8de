"""Makes one range of a plan fast. The range is a graph of its own, and is never differentiated again."""

import onnx_ir as ir

from ortmodule.diagnostics import dump_generated_kernels
from ortmodule.folding import fold_neighbours
from ortmodule.fusion import fuse
from ortmodule.graph.builder import Builder
from ortmodule.graph.cleanup import clean_up
from ortmodule.graph.memory import MARKERS
from ortmodule.graph.values import inputs_of, operator_of
from ortmodule.interchange.registration import set_aside_contested
from ortmodule.settings import Settings
from ortmodule.skipping.products import skip_zero_rows


def lower(graph: ir.Graph, settings: Settings) -> None:
    """Passes keep the number and order of the graph's inputs and outputs, and never write to an input."""
    drop_markers(graph)
    clean_up(graph)
    set_aside_contested(graph)
    fold_neighbours(graph)
    if settings.use_triton:
        fuse(graph)
    if settings.triton_debug:
        dump_generated_kernels(graph)
    skip_zero_rows(graph)


def drop_markers(graph: ir.Graph) -> None:
    for node in graph:
        if operator_of(node) in MARKERS:
            for output, source in zip(node.outputs, inputs_of(node)[MARKERS[operator_of(node)] :]):
                same = Builder(graph, before=node).Identity(source, like=output)
                output.replace_all_uses_with(same, replace_graph_outputs=True)
