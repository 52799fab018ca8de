"""Building and copying typed ONNX graphs."""
