"""Faster PyTorch training through ONNX."""
