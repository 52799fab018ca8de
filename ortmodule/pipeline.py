"""The way from an exported forward graph to a step that runs it. Each line is one stage of docs/architecture.md."""

import functools
from collections.abc import Callable
from typing import Any

from graph_transformers.passes import remove_dead_nodes
from ortmodule.blocks import recompute_blocks
from ortmodule.capture.export import Exported
from ortmodule.differentiate import differentiate
from ortmodule.executor.plan import Plan
from ortmodule.executor.steps import InferenceStep, TrainingStep
from ortmodule.fusion import prepare_for_fusion
from ortmodule.fusion.edges import fuse_message_passing
from ortmodule.fusion.embeddings import accumulate_embedding_gradients
from ortmodule.graph.cleanup import clean_up
from ortmodule.lowering import drop_markers, lower
from ortmodule.operators.attention import fuse_attention
from ortmodule.operators.random import seed_dropouts
from ortmodule.precompile import start_compiling
from ortmodule.recompute import choose_saved_values
from ortmodule.report import Record
from ortmodule.saving import GraphSaver
from ortmodule.settings import Settings
from ortmodule.skipping.causes import mark_zero_rows
from ortmodule.skipping.heads import fuse_heads
from ortmodule.skipping.slices import hoist_slices
from ortmodule.user_rules import apply_user_rules


def build_step(
    exported: Exported, title: str, settings: Settings, record: Record, stop: list[Any], show: Callable[[str], None]
) -> InferenceStep | TrainingStep:
    graph, trains = exported.graph, any(exported.trainable)
    mode = "training" if trains or exported.views_have_gradients else "inference"
    save = GraphSaver(settings, mode, record.count(mode))
    save("torch_exported", graph)
    if not trains:
        drop_markers(graph)
    tidy = functools.partial(clean_up, before_gradients=trains)
    tidy(graph)
    save("post_processed", graph)
    del graph.outputs[len(exported.orders) :]  # the views, which are taken outside the graph
    remove_dead_nodes(graph)
    start_compiling(graph, trains)

    show("applying rules")
    graph, by_user = apply_user_rules(graph, settings.rules, title)
    if by_user.fired:
        tidy(graph)
    use_flash = settings.use_triton and settings.use_flash_attention
    for outcome in (by_user, fuse_attention(graph, settings.use_efficient_attention, use_flash)):
        record.rewrites += outcome.fired
        record.near_misses += outcome.near_misses
    if settings.enable_compute_optimizer and settings.enable_embedding_sparse_optimizer:
        record.rewrites += hoist_slices(graph)
    record.rewrites += prepare_for_fusion(graph)
    seed_dropouts(graph)
    tidy(graph)

    if trains:
        save("optimized_pre_grad", graph)
        show("building gradients")
        record.rewrites += fuse_heads(graph, settings, exported.trainable)
        tidy(graph)
        record.rewrites += fuse_message_passing(graph)
        if settings.memory_opt_level:
            record.rewrites += recompute_blocks(graph)
        results = len(graph.outputs)
        reached = differentiate(graph, exported.trainable)
        clean_up(graph)
        save("optimized", graph, hidden_outputs=results)
        mark_zero_rows(graph, settings)
        accumulate_embedding_gradients(graph)
        choose_saved_values(graph, exported.changeable)
        del graph.outputs[:results]  # only now, so that the passes above kept them as they keep any output
    else:
        save("optimized", graph)
        record.rewrites += fuse_heads(graph, settings, exported.trainable)
        remove_dead_nodes(graph)
        record.rewrites += fuse_message_passing(graph)
    save("execution_model", graph)

    show("preparing kernels")
    plan = Plan(graph, functools.partial(lower, settings=settings), stop)
    step = (
        TrainingStep(plan, exported.orders, reached, exported.input_orders, exported.layouts)
        if trains
        else InferenceStep(plan, exported.orders)
    )
    record.plans.append((mode, plan))
    return step
