"""Without a C++ compiler, a graph on the CPU is ATen's kernels with more steps between them. Eager is then faster."""

import torch

from ortmodule.fallback import Cause, FallbackPolicy
from ortmodule.settings import Settings
from ortmodule_kernels.generated import can_compile

NO_COMPILER = Cause("no C++ compiler works, and without one eager is faster; see `python -m ortmodule doctor`", "")


def may_run_in_eager(settings: Settings) -> bool:
    """Whether the user allows it, and has asked for nothing that takes a graph."""
    policy = settings.fallback_policy
    changes_the_step = settings.rules or settings.outputs or settings.zero_padding or settings.memory_opt_level
    watches_the_step = settings.save_onnx or settings.print_memory_stats
    allowed = not policy.is_disabled() and policy.is_set(FallbackPolicy.FALLBACK_UNSUPPORTED_DEVICE)
    return allowed and not (changes_the_step or watches_the_step)


def has_no_kernels() -> bool:
    """A process that has not touched a GPU has only the CPU's to hope for. The toolchain warns once."""
    return not torch.cuda.is_initialized() and not can_compile("cpu")
