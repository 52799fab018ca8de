"""The passes, in order: from a forward graph to a `Compiled`, and from one of its ranges to a faster one."""

import onnx_ir as ir

from graph_transformers.facts import Role, facts
from graph_transformers.passes import remove_dead_nodes
from ortmodule.compiler.driver import Observer, Pass, always, rules, run_passes
from ortmodule.compiler.forward.attention import fuse_attention, lay_out_biases
from ortmodule.compiler.forward.blocks import recompute_blocks
from ortmodule.compiler.forward.dropout import seed_dropouts
from ortmodule.compiler.forward.edges import fuse_message_passing
from ortmodule.compiler.forward.heads import fuse_heads
from ortmodule.compiler.forward.images import find_resampling, keep_places_of_maxima, mark_smooth_convolutions
from ortmodule.compiler.forward.loops import roll_loops
from ortmodule.compiler.forward.norms import open_norms, split_norms
from ortmodule.compiler.forward.seeds import draw_seeds_together
from ortmodule.compiler.forward.slices import hoist_slices
from ortmodule.compiler.forward.user_rules import apply_user_rules
from ortmodule.compiler.fusion.fuse import fuse
from ortmodule.compiler.fusion.in_place import mark_spare_operands
from ortmodule.compiler.fusion.names import name_idioms
from ortmodule.compiler.markers import drop_markers
from ortmodule.compiler.packing.outputs import zero_padding
from ortmodule.compiler.packing.rewrite import pack_rows
from ortmodule.compiler.precompile import start_compiling
from ortmodule.compiler.ranges.buffers import batch_buffer_updates
from ortmodule.compiler.ranges.folding import fold_neighbours
from ortmodule.compiler.ranges.joins import stack_attention_gradients
from ortmodule.compiler.ranges.overlap import overlap_collectives
from ortmodule.compiler.ranges.repeats import Repeats
from ortmodule.compiler.ranges.weights import gather_casts, merge_sibling_products
from ortmodule.compiler.ranges.zero_rows import skip_zero_rows
from ortmodule.compiler.training.differentiate import differentiate
from ortmodule.compiler.training.recompute import choose_saved_values
from ortmodule.compiler.training.stages import split_backward
from ortmodule.compiler.training.zero_rows import mark_zero_rows
from ortmodule.compiler.windows import bypass_writes, join_slice_gradients
from ortmodule.graph.cleanup import clean_up
from ortmodule.graph.compiled import Boundary, Compiled
from ortmodule.graph.sizes import estimating_for
from ortmodule.graph.values import is_training, operator_of
from ortmodule.operators import contests
from ortmodule.operators.host import place_on_host
from ortmodule.settings import Settings


def _tidy(graph: ir.Graph, _: Settings) -> None:
    clean_up(graph, before_gradients=is_training(graph))


def _drop_idle_markers(graph: ir.Graph, _: Settings) -> None:
    if not is_training(graph):
        drop_markers(graph)


def _drop_views(graph: ir.Graph, _: Settings) -> None:
    graph.outputs[:] = [value for value in graph.outputs if facts(value).role is not Role.VIEW]
    remove_dead_nodes(graph)


def _drop_results(graph: ir.Graph, _: Settings) -> None:
    """The YieldOp has them. They were outputs so far, for the passes to keep them as they keep any output."""
    graph.outputs[:] = [value for value in graph.outputs if facts(value).gradient_of is not None]


def _mark_contested(graph: ir.Graph, _: Settings) -> None:
    for node in graph if contests.CANDIDATES else ():
        facts(node).contested = operator_of(node) in contests.CANDIDATES


FORWARD: list[Pass | str] = [
    "torch_exported",
    _drop_idle_markers,
    _tidy,
    "post_processed",
    _drop_views,
    apply_user_rules,
    fuse_attention,
    lay_out_biases,
    roll_loops,
    start_compiling,
    hoist_slices,
    rules("forward/rules"),
    seed_dropouts,
    draw_seeds_together,
    name_idioms,
    mark_smooth_convolutions,
    _tidy,
]
TRAINING: list[Pass | str] = [
    "optimized_pre_grad",
    fuse_heads,
    zero_padding,
    _tidy,
    pack_rows,
    fuse_message_passing,
    recompute_blocks,
    keep_places_of_maxima,
    find_resampling,
    open_norms,
    differentiate,
    split_norms,
    always(clean_up),
    "optimized",
    mark_zero_rows,
    rules("training/add_rows.toml"),
    choose_saved_values,  # which a later clean-up would undo
    _drop_results,
]
INFERENCE: list[Pass | str] = [
    "optimized",
    fuse_heads,
    zero_padding,
    always(remove_dead_nodes),
    pack_rows,
    fuse_message_passing,
    find_resampling,
    open_norms,
    split_norms,
]

# A range's passes keep the number and order of its inputs and outputs, and write to no input that is not donated.
OPEN_RANGE: list[Pass | str] = [
    always(drop_markers),
    always(clean_up),
    _mark_contested,
    bypass_writes,
    join_slice_gradients,
]
LAYER: list[Pass | str] = [stack_attention_gradients, fold_neighbours, fuse]  # see `ranges/repeats.py`
RANGE: list[Pass | str] = [
    merge_sibling_products,
    gather_casts,
    skip_zero_rows,
    batch_buffer_updates,
    overlap_collectives,
    mark_spare_operands,
    "lowered",
]


def compile_graph(graph: ir.Graph, boundary: Boundary, settings: Settings, observe: Observer) -> Compiled:
    trains = is_training(graph)
    passes = [*FORWARD, *(TRAINING if trains else INFERENCE), always(place_on_host), "execution_model"]
    with estimating_for(graph):
        outcome = run_passes(graph, passes, settings, observe)
        stages = split_backward(graph) if trains else []
    return Compiled(graph, boundary, stages, outcome.fired, list(map(str, outcome.near_misses)))


def lower(graph: ir.Graph, repeats: Repeats, settings: Settings, observe: Observer) -> None:
    """`graph` is a range, and `repeats` are those of the whole."""
    with estimating_for(graph):
        run_passes(graph, OPEN_RANGE, settings, observe)
        repeats.apply(graph, lambda piece: run_passes(piece, LAYER, settings, observe))
        run_passes(graph, RANGE, settings, observe)
