"""From a module's Python to an ONNX forward graph. Every use of a private torch API lives in this folder."""
