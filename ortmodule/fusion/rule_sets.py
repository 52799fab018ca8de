"""The rule files in `rules/`."""

import functools
from pathlib import Path

import onnx_ir as ir

from graph_transformers import Rule, load_rules
from ortmodule.fusion import roles  # noqa: F401  (defines the predicate `can_fuse`)


@functools.cache
def rules(name: str) -> list[Rule]:
    return load_rules(Path(__file__).with_name("rules") / name)


def is_decomposed(node: ir.Node) -> bool:
    """Whether a rule takes this kind of node apart into fusable ones."""
    return (node.domain, node.op_type) in _decomposed()


@functools.cache
def _decomposed() -> set[tuple[str, str] | None]:
    return {head for rule in rules("decompositions") for head in rule.ends[0].heads}
