"""The table of settings. Each is a keyword argument of `ORTModule` and, in capitals, an `ORTMODULE_*` variable.

A keyword beats the variable, which beats `DebugOptions`. Variables are read when a module is wrapped.
"""

import dataclasses
import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graph_transformers import Rule, load_rules
from ortmodule.fallback import FallbackPolicy
from ortmodule.options import DebugOptions, LogLevel, check_saving, from_environment, member_of, parsed
from ortmodule.settings.notices import review_environment
from ortmodule.settings.outputs import output_names

_TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def boolean(value: Any) -> bool:
    if (text := str(value).strip().lower()) not in _TRUTH:
        raise ValueError(f"one of {', '.join(_TRUTH)}")
    return _TRUTH[text]


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a string")
    return os.fspath(value)


def rule_files(value: Any) -> tuple[Rule, ...]:
    paths = value if isinstance(value, list | tuple) else text(value).split(os.pathsep)
    return tuple(load_rules([os.path.expanduser(path) for given in paths if (path := text(given).strip())]))


def level(value: Any) -> int:
    if str(value).strip() not in ("0", "1", "2"):
        raise ValueError("0, 1 or 2")
    return int(value)


def setting(default: Any, parse: Callable[[Any], Any], doc: str) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "doc": doc})


@dataclass(frozen=True)
class Settings:
    fallback_policy: FallbackPolicy = setting(
        FallbackPolicy(120),
        member_of(FallbackPolicy),
        "Which failures may run in eager, with a warning. `FALLBACK_DISABLE` makes each of them an error.",
    )
    fallback_retry: bool = setting(False, boolean, "Try again, on each call, to capture a function that fell back.")
    eager_rng: bool = setting(
        False, boolean, "Draw the very random numbers that eager draws. Dropout is then neither fused nor recomputed."
    )
    rules: tuple[Rule, ...] = setting(
        (), rule_files, "Your own rule files, or folders of them: a list, or paths joined as in `PATH`."
    )
    use_efficient_attention: bool | None = setting(
        None, boolean, "ATen's fused attention. Unset, it competes by measurement; 1 forces it and 0 rules it out."
    )
    use_flash_attention: bool | None = setting(
        None,
        boolean,
        "The same for Triton attention, which wins if both are 1. With both at 0, attention is not fused.",
    )
    outputs: tuple[str, ...] = setting(
        (),
        output_names,
        "The outputs that you read, such as `loss`. In training the others are None, and cost nothing.",
    )
    zero_padding: bool = setting(
        False, boolean, "Per-token outputs are zeros at padded positions, so that padding is never computed."
    )
    memory_opt_level: int = setting(0, level, "1 or 2: backward computes each repeated block again, to save memory.")
    enable_compute_optimizer: bool = setting(
        True, boolean, "Skip the rows whose result is zero or is never read. 0 also turns off the next two."
    )
    enable_label_sparse_optimizer: bool = setting(True, boolean, "Skip the rows of ignored labels.")
    enable_embedding_sparse_optimizer: bool = setting(True, boolean, "Skip padding and other rows that nothing reads.")
    generate_kernels: bool | None = setting(
        None, boolean, "Generate fused kernels: Triton on a GPU, C++ on the CPU. Unset, it follows `use_triton`."
    )
    use_triton: bool = setting(True, boolean, "0 rules out Triton attention and, by default, generated kernels.")
    cuda_graphs: bool = setting(
        False, boolean, "Replay CUDA graphs for the shapes that repeat. They may take a quarter of the GPU's memory."
    )
    enable_tuning: bool | None = setting(
        None, boolean, "Time the kernels that could run an operator. With 0, the wrapper takes the likely winner."
    )
    log_level: LogLevel = setting(
        LogLevel.WARNING,
        member_of(LogLevel),
        "`INFO` logs each compilation, `VERBOSE` also its programs. `ERROR` hides warnings and progress.",
    )
    print_memory_stats: bool = setting(False, boolean, "Print the memory in use around each forward and backward.")
    triton_debug: bool = setting(False, boolean, "Write each generated kernel and its steps to `./triton_debug`.")
    save_onnx: bool = setting(False, boolean, "Save each graph after each stage.")
    onnx_prefix: str = setting("", text, "How the names of saved graphs begin.")
    save_onnx_path: str = setting(
        "", text, "The folder for `save_onnx`, which it does not turn on. Unset, the current one."
    )
    cache_dir: str = setting(
        "",
        text,
        "Where kernels, timings and graphs are kept, for the whole process; by default the user's cache folder.",
    )
    cache_graphs: bool = setting(True, boolean, "Keep compiled graphs there, so that a later run traces nothing.")


TABLE = {field.name: field for field in dataclasses.fields(Settings)}
DEFAULTS: dict[str, Any] = {name: field.default for name, field in TABLE.items()}  # ortmodule.legacy changes some


def parse(name: str, label: str, value: Any) -> Any:
    return parsed(label, TABLE[name].metadata["parse"], value)


def resolve(debug_options: DebugOptions | None, keywords: dict[str, Any]) -> Settings:
    if debug_options is not None and not isinstance(debug_options, DebugOptions):
        raise TypeError(f"debug_options must be a DebugOptions, not {type(debug_options).__name__}")
    for name in keywords:
        if name not in TABLE:
            close = difflib.get_close_matches(name, TABLE, n=1)
            raise TypeError(f"ORTModule has no setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    values = dict(DEFAULTS)
    if debug_options is not None:
        saving = debug_options.save_onnx_models
        values |= {"save_onnx": saving.save, "onnx_prefix": saving.name_prefix, "save_onnx_path": saving.path}
        values["log_level"] = debug_options.logging.log_level
    for name, default in values.items():
        given = keywords.get(name)
        read = TABLE[name].metadata["parse"]
        values[name] = from_environment(name, read, default) if given is None else parsed(name, read, given)
    settings = Settings(**values)
    if settings.log_level <= LogLevel.WARNING:
        review_environment(TABLE)
    if settings.save_onnx:
        check_saving(settings.save_onnx_path or os.getcwd(), settings.onnx_prefix)
    return settings
