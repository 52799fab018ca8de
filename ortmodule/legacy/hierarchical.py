"""`HierarchicalORTModule`."""

from typing import Any

from torch import nn

from ortmodule import DebugOptions, LogLevel, ORTModule


class HierarchicalORTModule(nn.Module):
    """An `ORTModule`, which runs by itself whatever parts it can capture, under the original's state dict keys."""

    def __init__(self, module: nn.Module, debug_options: DebugOptions | None = None) -> None:
        super().__init__()
        self._original_module = ORTModule(module, debug_options or DebugOptions(LogLevel.ERROR))

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._original_module(*inputs, **kwargs)
