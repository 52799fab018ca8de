"""Runs ONNX graphs: plans, the Python they become, and their place in torch's autograd graph."""
