"""Faster PyTorch training through ONNX: `model = ORTModule(model)`."""

from ortmodule.executor.program import Terminated
from ortmodule.fallback import FallbackWarning, ORTModuleFallbackException
from ortmodule.options import DebugOptions, LogLevel
from ortmodule.wrapper import ORTModule, explain, terminate

__all__ = [
    "DebugOptions",
    "FallbackWarning",
    "LogLevel",
    "ORTModule",
    "ORTModuleFallbackException",
    "Terminated",
    "explain",
    "terminate",
]
