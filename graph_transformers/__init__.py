"""ONNX in, ONNX out: the matcher, rule files and graph passes. Imports no torch."""
