"""`ORTMODULE_*` variables that are not settings: the original's that are no longer needed, and misspelt ones."""

import difflib
import os
import warnings
from collections.abc import Collection

from ortmodule.options import PREFIX

_TUNED = "Each timing is bounded, and the results are kept in `ORTMODULE_CACHE_DIR`."
RETIRED = {
    "ALLOW_AUTOGRAD_CHECKPOINT": "Checkpointing is always allowed.",
    "ATEN_SDPA_FALLBACK": "Attention stays whole. `ORTMODULE_USE_EFFICIENT_ATTENTION=1` forces ATen's kernel.",
    "CONV_ALGO_SEARCH": "Set `torch.backends.cudnn.benchmark`.",
    "DEEPCOPY_BEFORE_MODEL_EXPORT": "Capture never copies the model.",
    "ENABLE_CUSTOM_AUTOGRAD": "The backward of an `autograd.Function` is always kept.",
    "ENABLE_MEM_EFFICIENT_GRAD_MGMT": "Backward always runs in stages, and each hands over its gradients as it ends.",
    "ENABLE_ZERO_STAGE3": "DeepSpeed's ZeRO-3 works without it.",
    "MAX_TUNING_DURATION_MS": _TUNED,
    "MEMORY_OPT_CONFIG": "Use `ORTMODULE_MEMORY_OPT_LEVEL`.",
    "ONNX_OPSET_VERSION": "Graphs are always in opset 23. `onnx.version_converter` can convert a saved one.",
    "PRINT_INPUT_DENSITY": "`ortmodule.explain(model)` shows the share of rows that are skipped.",
    "SKIPCHECK_POLICY": "Each call is checked against the graph that was captured.",
    "TRITON_CONFIG_FILE": "Whatever can be fused is fused. `ORTMODULE_GENERATE_KERNELS=0` turns that off.",
    "TUNING_RESULTS_PATH": _TUNED,
}
READ_ELSEWHERE = {"JSON_CONFIG_PATH": "The file that the original's `load_from_json` reads, in place of its argument."}

_given: set[str] = set()


class SettingWarning(UserWarning):
    """An option was given that has no effect."""


def notify(name: str, advice: str) -> None:
    """Once in a process."""
    if name not in _given:
        _given.add(name)
        warnings.warn(f"{name} has no effect. {advice}", SettingWarning, stacklevel=3)


def review_environment(settings: Collection[str]) -> None:
    known = [*map(str.upper, settings), *READ_ELSEWHERE]
    for variable, value in os.environ.items():
        name = variable[len(PREFIX) :]
        if variable.upper().startswith(PREFIX) and value.strip() and variable.removeprefix(PREFIX) not in known:
            close = difflib.get_close_matches(name.upper(), [*known, *RETIRED], n=1)
            guess = f"Did you mean {PREFIX}{close[0]}?" if close else "There is no such setting."
            notify(variable, RETIRED.get(name, guess))
