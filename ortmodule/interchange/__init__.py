"""ONNX files out and in: `export`, `from_onnx`, and operators and kernels of the user's own."""
