"""Small graphs for tests, written in ONNX's text syntax."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from graph_transformers import apply_rules, attach_functions


def model_from(signature, body, infer=True, opset=23):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ortmodule": 1]>'
    proto = onnx.parser.parse_model(f"{header} main {signature} {{ {body} }}")
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto) if infer else proto)


def graph_from(signature, body, infer=True):
    return model_from(signature, body, infer).graph


def ops(graph):
    return [node.op_type for node in graph]


def run(model, **sizes):
    """The outputs of stock onnxruntime, for random inputs that depend only on the signature."""
    random = np.random.default_rng(0)
    feed = {}
    for value in model.graph.inputs:
        numbers = random.standard_normal([dim if isinstance(dim, int) else sizes[dim.value] for dim in value.shape])
        feed[value.name] = np.asarray(numbers > 0 if value.dtype == ir.DataType.BOOL else numbers, value.dtype.numpy())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options).run(None, feed)


def rewrite(model, rules, **sizes):
    """Apply `rules`, and check that the model is still valid and computes the same."""
    before, names = run(model, **sizes), [value.name for value in model.graph.outputs]
    outcome = apply_rules(model, rules)
    assert not attach_functions(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert [value.name for value in model.graph.outputs] == names
    for old, new in zip(before, run(model, **sizes), strict=True):
        np.testing.assert_allclose(new, old, rtol=1e-5, atol=1e-6, strict=True)
    return outcome
