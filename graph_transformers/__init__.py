"""ONNX in, ONNX out: the matcher, rule files and graph passes. Imports no torch."""

from graph_transformers import attention, masks  # noqa: F401  (they register functions for rules)
from graph_transformers.expressions import RuleError
from graph_transformers.functions import attach_functions
from graph_transformers.graph_matcher import GraphMatcher
from graph_transformers.patterns import Rule
from graph_transformers.rewriter import NearMiss, Outcome, apply_rules
from graph_transformers.rule_files import builtin_rules, load_rules

__all__ = [
    "GraphMatcher",
    "NearMiss",
    "Outcome",
    "Rule",
    "RuleError",
    "apply_rules",
    "attach_functions",
    "builtin_rules",
    "load_rules",
]
