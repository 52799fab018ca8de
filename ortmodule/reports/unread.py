"""Advice on the settings by which a caller says what it does not read."""

import statistics
from collections.abc import Sequence

from graph_transformers.facts import facts
from ortmodule.compiler.packing import plan as packing
from ortmodule.compiler.packing.sources import masks_of
from ortmodule.executor.plan import Plan
from ortmodule.graph.values import operator_of
from ortmodule.operators.attention import ATTENTION
from ortmodule.operators.packing import FIND_ROWS
from ortmodule.operators.projected_loss import PROJECTED_LOSS, has_logits
from ortmodule.settings import Settings

MUCH_PADDING = 0.1  # of the rows


def setting_to_try(plans: Sequence[Plan], settings: Settings) -> str:
    padding = _share_of_padding(plans)
    saving = f"about {padding:.0%} of the rows, which get no gradient, are left out of forward too"
    losses = [node for plan in plans for node in plan.nodes if operator_of(node) == PROJECTED_LOSS]
    if not settings.outputs and any(map(has_logits, losses)):
        advice = 'if you read only the loss, pass outputs=["loss"], so that the logits are never held whole'
        return advice + f", and {saving}" * (padding > MUCH_PADDING)
    if not settings.zero_padding and padding > MUCH_PADDING:
        return f"if you mask the padded positions of the outputs, pass zero_padding=True, so that {saving}"
    return ""


def _share_of_padding(plans: Sequence[Plan]) -> float:
    """What a typical product of backward has skipped, in the graphs that have a mask and are not packed."""
    sites = (site for plan in filter(_could_pack, plans) for each in plan.programs for site in each.sites.values())
    tallies = [site.tally for site in sites if site.tally and site.tally.asked and site.node.op_type == "RowProduct"]
    return statistics.median([tally.skipped / tally.asked for tally in tallies] or [0])


def _could_pack(plan: Plan) -> bool:
    """Whether it is large enough, and a result shows the rows of an attention with a mask."""
    forward = plan.nodes[: plan.yield_position]
    attentions = [node for node in forward if operator_of(node) == ATTENTION]
    return (
        any(any(masks_of(node)) for node in attentions)
        and all(operator_of(node) != FIND_ROWS for node in forward)
        and sum(map(packing.weights_of, forward)) >= packing.LEAST_WEIGHTS
        and any(facts(x).order is not None for x in packing.find_layouts(forward))
    )
