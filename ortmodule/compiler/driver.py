"""Runs a list of passes.

A pass is a function of a graph and the settings, which edits the graph in place. It may yield the name of each rewrite
that it makes, and its near misses. A string in the list names the stage that the graph has reached by then.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import onnx_ir as ir

from graph_transformers import NearMiss, Outcome, Rule, load_rules
from graph_transformers.rewriter import sweep
from ortmodule.settings import Settings

Events = Iterable[str | NearMiss]
Pass = Callable[[ir.Graph, Settings], Events | None]
Observer = Callable[[str, ir.Graph], None]


def run_passes(graph: ir.Graph, passes: Sequence[Pass | str], settings: Settings, observe: Observer) -> Outcome:
    outcome = Outcome()
    for each in passes:
        if isinstance(each, str):
            observe(each, graph)
            continue
        for event in each(graph, settings) or ():
            outcome.fired.append(event) if isinstance(event, str) else outcome.near_misses.append(event)
    return outcome


def always(function: Callable[[ir.Graph], None]) -> Pass:
    """For a function that has no use for the settings."""
    return lambda graph, settings: function(graph)


def rules(*paths: str) -> Pass:
    """One sweep of rule files, or of folders of them, which are named from this folder."""
    return lambda graph, settings: sweep(graph, [rule for path in paths for rule in rules_in(path)])


@functools.cache
def rules_in(path: str) -> list[Rule]:
    return load_rules(Path(__file__).parent / path)
