"""Writing small ONNX files, and running files in onnxruntime."""

import onnx
import onnxruntime
import torch


def run_in_onnxruntime(path, inputs):
    """The file's outputs by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {name: x.detach().numpy() for name, x in inputs.items()})
    return {info.name: torch.tensor(y) for info, y in zip(session.get_outputs(), outputs)}


def write(path, text, opset=21, **initializers):
    """Save a graph, and any functions after it, that is given in ONNX's text syntax."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x.numpy(), name) for name, x in initializers.items())
    onnx.save(model, path)
    return path
