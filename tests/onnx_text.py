"""Small graphs for tests, written in ONNX's text syntax."""

import onnx
import onnx_ir as ir


def model_from(signature, body, infer=True, opset=23):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ortmodule": 1]>'
    proto = onnx.parser.parse_model(f"{header} main {signature} {{ {body} }}")
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto) if infer else proto)


def graph_from(signature, body, infer=True):
    return model_from(signature, body, infer).graph


def ops(graph):
    return [node.op_type for node in graph]
