"""Names a generated kernel after the calls that it has parts of: `fused_dropout_layer_norm`, `fused_silu_grad`."""

import re
from collections.abc import Sequence

import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.graph.values import inputs_of, source_of
from ortmodule.settings import Settings

_COMMON = re.compile("(add|r?sub|mul|div|neg|pow|to_copy|cast|sum|where|cat|linear|addmm|matmul|view|expand)(_grad)?")


def name_idioms(graph: ir.Graph, _: Settings) -> None:
    """What models spell out in several calls."""
    for node in graph:
        if facts(node).rule == "rotary_embedding":
            facts(node).operator = "rotary_embedding"
        elif node.op_type == "Sqrt":
            for part in _rms_norm_around(node):
                facts(part).operator = "rms_norm"


def _rms_norm_around(root: ir.Node) -> list[ir.Node]:
    total = inputs_of(root)[0]
    mean = source_of(total, "Add") or total
    squares = source_of(mean, "ReduceMean")
    x = squares and (source_of(squares, "Pow") or source_of(squares, "Mul"))
    if not (squares and x) or source_of(x, "Sub"):  # around the mean, it is a variance
        return []
    parts = [value.producer() for value in (total, mean, squares)]
    return [root, *filter(None, parts), *root.outputs[0].consumers()]


def most_telling(nodes: Sequence[ir.Node]) -> Sequence[ir.Node]:
    return [node for node in nodes if not _COMMON.fullmatch(_word(node))] or nodes


def kernel_name(nodes: Sequence[ir.Node]) -> str:
    words = dict.fromkeys(map(_word, most_telling(nodes)))
    return "_".join(["fused", *[word for word in words if f"{word}_grad" not in words][:3]])


def _word(node: ir.Node) -> str:
    word = facts(node).operator or re.sub("(?<=.)(?=[A-Z])", "_", node.op_type).lower()
    return re.sub(r"\W", "_", word.replace("entropy_loss", "entropy"), flags=re.ASCII)
