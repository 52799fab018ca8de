"""`DebugOptions` and `LogLevel`, and how an option is read from the environment."""

import enum
import functools
import operator
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from graph_transformers import RuleError

PREFIX = "ORTMODULE_"


class LogLevel(enum.IntEnum):
    """`VERBOSE`, `DEVINFO`, `INFO`, `WARNING`, `ERROR` or `FATAL`: from the most output to the least."""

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
        if not isinstance(log_level, LogLevel):
            raise TypeError(f"log_level must be a LogLevel, not {type(log_level).__name__}")
        path = from_environment("save_onnx_path", str, os.fspath(save_path) or os.getcwd())
        if save_onnx:
            check_saving(path, onnx_prefix)
        self.logging = SimpleNamespace(log_level=from_environment("log_level", member_of(LogLevel), log_level))
        self.save_onnx_models = SimpleNamespace(save=save_onnx, name_prefix=onnx_prefix, path=path)


def check_saving(folder: str, prefix: Any) -> None:
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise OSError(f"cannot save ONNX graphs in {folder!r}: it is not a folder that can be written to")
    if not isinstance(prefix, str):
        raise TypeError(f"onnx_prefix must be a string, not {type(prefix).__name__}")
    if not prefix:
        raise ValueError("onnx_prefix must be given when save_onnx is set")


def member_of(kind: type[enum.Enum]) -> Callable[[Any], Any]:
    is_flag = issubclass(kind, enum.Flag)

    def parse(value: Any) -> Any:
        if isinstance(value, kind):
            return value
        names = [name.strip().upper() for name in str(value).replace(",", "|").split("|")]
        if not set(names) <= set(kind.__members__) or (len(names) > 1 and not is_flag):
            raise ValueError(f"one of {', '.join(kind.__members__)}" + ", or several joined by |" * is_flag)
        return functools.reduce(operator.or_, (kind[name] for name in names))

    return parse


def from_environment(name: str, parse: Callable[[Any], Any], default: Any) -> Any:
    variable = PREFIX + name.upper()
    value = os.environ.get(variable, "").strip()
    return parsed(variable, parse, value) if value else default


def parsed(label: str, parse: Callable[[Any], Any], value: Any) -> Any:
    try:
        return parse(value)
    except RuleError:
        raise
    except ValueError as error:
        raise ValueError(f"{label}={value!r} is not allowed: expected {error}") from None
