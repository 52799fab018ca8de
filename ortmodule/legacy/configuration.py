"""The original's ways to configure a module that is wrapped already."""

import enum
import json
import os
from pathlib import Path
from typing import Any

from torch import nn

from ortmodule import DebugOptions, ORTModule, settings
from ortmodule.settings import notices
from ortmodule.wrapper import reconfigure

_CASTS = "Casts are fused into the kernels next to them."
_RETIRED_KEYS = {
    "SkipCheck": notices.RETIRED["SKIPCHECK_POLICY"],
    "OnnxOpsetVersion": notices.RETIRED["ONNX_OPSET_VERSION"],
    "EnableCustomAutogradFunction": notices.RETIRED["ENABLE_CUSTOM_AUTOGRAD"],
    "PropagateCastOps": _CASTS,
    "UseExternalGPUAllocator": "GPU memory always comes from torch's allocator.",
    "EnableGradAccOptimization": "Autograd accumulates gradients, in place.",
    "UseStaticShape": "A size is static until it changes.",
    "RunSymbolicShapeInference": "Shapes are always inferred.",
    "UseMemoryEfficientGradient": notices.RETIRED["MEMORY_OPT_CONFIG"],
}
_DEBUG_KEYS = {"LogLevel": "log_level", "SaveONNX": "save_onnx", "ONNXPrefix": "onnx_prefix"}
_DEBUG_KEYS["SaveONNXPath"] = "save_onnx_path"


def load_from_json(ortmodule: nn.Module, path: str | os.PathLike[str] | None = None) -> None:
    """Applies the file `ORTMODULE_JSON_CONFIG_PATH`, or else `path`. Graphs captured so far are dropped."""
    _require_wrapper(ortmodule)
    path = os.environ.get("ORTMODULE_JSON_CONFIG_PATH", "").strip() or path
    if not path:
        raise ValueError("load_from_json needs a path, as its argument or in ORTMODULE_JSON_CONFIG_PATH")
    try:
        config = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    _check_keys(config, ["DebugOptions", "FallbackPolicy", *_RETIRED_KEYS], str(path))

    debug_options, keywords = None, {}
    if "DebugOptions" in config:
        _check_keys(debug := config["DebugOptions"], list(_DEBUG_KEYS), f"DebugOptions in {path}")
        given = {name: settings.parse(name, key, debug[key]) for key, name in _DEBUG_KEYS.items() if key in debug}
        debug_options = DebugOptions(save_path=given.pop("save_onnx_path", ""), **given)
    if (flags := config.get("FallbackPolicy")) is not None:
        keywords["fallback_policy"] = "|".join(map(str, flags)) if isinstance(flags, list) else flags
    reconfigure(ortmodule, debug_options, keywords)
    for key, advice in _RETIRED_KEYS.items():
        if key in config:
            notices.notify(key, advice)


def _check_keys(table: Any, known: list[str], place: str) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"{place} must be a JSON object")
    if unknown := [key for key in table if key not in known]:
        raise KeyError(f"{place} has the unknown key {unknown[0]!r}; expected some of {', '.join(known)}")


class PropagateCastOpsStrategy(enum.IntEnum):
    NONE = 0
    INSERT_AND_REDUCE = 1
    FLOOD_FILL = 2


class PropagateCastLevel(enum.IntEnum):
    NOT_USED = -1
    FASTER_KEEP_PRECISION = 1
    AGGRRESSIVE_MIXED_PRECISION = 2  # spelt as in the original


def set_propagate_cast_ops_optimization(
    model: nn.Module,
    strategy: PropagateCastOpsStrategy = PropagateCastOpsStrategy.FLOOD_FILL,
    level: PropagateCastLevel = PropagateCastLevel.NOT_USED,
) -> None:
    _require_wrapper(model)
    if not isinstance(strategy, PropagateCastOpsStrategy) or not isinstance(level, PropagateCastLevel):
        raise TypeError("strategy must be a PropagateCastOpsStrategy, and level a PropagateCastLevel")
    notices.notify("set_propagate_cast_ops_optimization", _CASTS)


def _require_wrapper(model: Any) -> None:
    if not isinstance(model, ORTModule):
        raise TypeError(f"expected an ORTModule, not {type(model).__name__}")
