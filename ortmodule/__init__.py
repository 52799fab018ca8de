"""Faster PyTorch training through ONNX: `model = ORTModule(model)`."""

import importlib
from types import ModuleType

from graph_transformers import GraphMatcher
from ortmodule.compiler.forward.user_rules import register_graph_optimizer
from ortmodule.executor.program import Terminated
from ortmodule.fallback import FallbackWarning, ORTModuleFallbackException
from ortmodule.function import ORTFunction
from ortmodule.interchange.exporting import export
from ortmodule.interchange.importing import from_onnx
from ortmodule.interchange.registration import register_operator
from ortmodule.operators.contests import register_kernel
from ortmodule.options import DebugOptions, LogLevel
from ortmodule.verification import verify
from ortmodule.wrapper import ORTModule, explain, terminate

__version__ = "0.2.0"

__all__ = [
    "DebugOptions",
    "FallbackWarning",
    "GraphMatcher",
    "LogLevel",
    "ORTFunction",
    "ORTModule",
    "ORTModuleFallbackException",
    "Terminated",
    "explain",
    "export",
    "from_onnx",
    "register_graph_optimizer",
    "register_kernel",
    "register_operator",
    "terminate",
    "verify",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("amp", "optim"):  # imported on first use
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
