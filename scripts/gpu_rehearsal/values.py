"""The values of a whole small step, with a GPU's graphs on CPU tensors and Triton's kernels in its interpreter.

The interpreter's bfloat16 is wrong, so the steps are in float32 and under float16 autocast.
"""

import collections
import contextlib
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from triton.runtime.jit import JITFunction

from gpu_stand_ins import cpu_as_gpu
from ortmodule import ORTModule
from ortmodule_kernels import cross_entropy
from ortmodule_kernels.cross_entropy import gpu as loss_on_gpu
from ortmodule_kernels.generated import gpu
from small_jobs import assert_as_near_as_eager, expectations, small_job, step_of
from triton_targets import interpreting

ROUNDINGS = {None: 2**-20, torch.float16: 2**-11}
_KERNELS = "attention.flash_kernels", "cross_entropy.gpu_kernels", "generated.triton_library"


@contextlib.contextmanager
def _in_the_interpreter() -> Iterator[collections.Counter[str]]:
    """Gives the launches, by the module of their kernel."""
    launches: collections.Counter[str] = collections.Counter()
    for name in _KERNELS:  # before the interpreter is switched on
        importlib.import_module(f"ortmodule_kernels.{name}")
    with cpu_as_gpu(gpu.bind), interpreting(), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("error", "ortmodule does not use its kernel|flash attention was asked for")

        load = mock.patch.dict(os.environ, TRITON_INTERPRET="0")(gpu._load)  # else Triton interprets it its own way

        def run(kernel: JITFunction, *args: Any, interpret: Any = JITFunction.run, **kwargs: Any) -> Any:
            launches[kernel.fn.__module__.split(".")[1]] += 1
            return interpret(kernel, *args, **kwargs)

        with (
            mock.patch.object(JITFunction, "run", run),
            mock.patch.object(gpu, "_load", load),
            mock.patch.object(cross_entropy.dispatch, "back_end", lambda _: loss_on_gpu),
        ):
            yield launches


def compare_step(name: str, autocast: torch.dtype | None) -> dict[str, int]:
    """Raises unless the loss and every gradient are as near to float64's as eager's are."""
    torch.manual_seed(0)
    model, batch = small_job(name, head=16, length=20, depth=1)
    expected = expectations(model, batch(0), autocast)
    with _in_the_interpreter() as launches:
        net = ORTModule(
            model, use_flash_attention=True, enable_tuning=False, fallback_policy="FALLBACK_DISABLE", log_level="ERROR"
        )
        found = step_of(net, batch(0), autocast)
    assert_as_near_as_eager(found, *expected, ROUNDINGS[autocast])
    assert launches.keys() >= {"attention", "cross_entropy", "generated"}, f"only {set(launches)} ran in Triton"
    return dict(launches)
