"""The files that the setting `save_onnx` writes."""

from pathlib import Path

import onnx
import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.graph.serialization import to_proto
from ortmodule.settings import Settings


def save_graph(graph: ir.Graph, stage: str, number: int, settings: Settings) -> None:
    """Writes `{prefix}_{stage}_{mode}.onnx`. A wrapper's later graphs of that mode get their `number` after it."""
    model = to_proto(graph)
    if gradients := sum(facts(value).gradient_of is not None for value in graph.outputs):
        del model.graph.output[:-gradients]  # the results, which the YieldOp has
    name = "_".join([settings.onnx_prefix, stage, facts(graph).mode, *[str(number)] * bool(number)])
    onnx.save(model, Path(settings.save_onnx_path, f"{name}.onnx"))
