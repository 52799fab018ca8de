"""`DebugOptions` and `LogLevel`."""

import enum
import os
from types import SimpleNamespace
from typing import Any


class LogLevel(enum.IntEnum):
    VERBOSE = 0
    DEVINFO = 1
    INFO = 2
    WARNING = 3
    ERROR = 4
    FATAL = 5


class DebugOptions:
    """How much a wrapper logs, and whether it saves its graphs as `{onnx_prefix}_{stage}_{mode}.onnx` in `save_path`.

    `ORTMODULE_LOG_LEVEL` and `ORTMODULE_SAVE_ONNX_PATH` override the arguments. `config` is accepted and unused.
    """

    def __init__(
        self,
        log_level: LogLevel = LogLevel.WARNING,
        save_onnx: bool = False,
        onnx_prefix: str = "",
        save_path: str | os.PathLike[str] = "",
        config: Any = None,
    ) -> None:
        from ortmodule.settings import check_saving, from_environment  # whose table needs LogLevel

        if not isinstance(log_level, LogLevel):
            raise TypeError(f"log_level must be a LogLevel, not {type(log_level).__name__}")
        path = from_environment("save_onnx_path", os.fspath(save_path) or os.getcwd())
        if save_onnx:
            check_saving(path, onnx_prefix)
        self.logging = SimpleNamespace(log_level=from_environment("log_level", log_level))
        self.save_onnx_models = SimpleNamespace(save=save_onnx, name_prefix=onnx_prefix, path=path)
