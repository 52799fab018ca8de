"""The program as data: typed ONNX graphs, and `Compiled`."""
