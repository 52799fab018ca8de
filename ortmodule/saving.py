"""Graphs as ONNX models and files."""

from pathlib import Path

import onnx
import onnx_ir as ir

from graph_transformers import attach_functions
from ortmodule.settings import Settings

IR_VERSION = 11


def to_proto(graph: ir.Graph) -> onnx.ModelProto:
    model = ir.Model(graph.clone(), ir_version=IR_VERSION, producer_name="ortmodule")
    attach_functions(model)
    return ir.to_proto(model)


class GraphSaver:
    """Writes `{prefix}_{stage}_{mode}.onnx`. A wrapper's later graphs of that mode get their number after it."""

    def __init__(self, settings: Settings, mode: str, number: int) -> None:
        self._settings = settings
        self._ending = f"{mode}_{number}" if number else mode

    def __call__(self, stage: str, graph: ir.Graph, hidden_outputs: int = 0) -> None:
        if self._settings.save_onnx:
            model = to_proto(graph)
            del model.graph.output[:hidden_outputs]
            onnx.save(
                model, Path(self._settings.save_onnx_path, f"{self._settings.onnx_prefix}_{stage}_{self._ending}.onnx")
            )
