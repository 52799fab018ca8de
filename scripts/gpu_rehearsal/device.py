"""A pretended GPU: everything that would reach the driver is answered here.

    with pretended_gpu() as gpu:
        model = ORTModule(gpu.place(model))
        with gpu.counting() as counts:
            backward(model(x.cuda()))

No kernel runs, so none is checked or timed: each choice takes the first candidate that accepts the call.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from torch._subclasses import FakeTensor
from triton.runtime.jit import JITFunction

from ortmodule.executor import program
from ortmodule.private import internals
from ortmodule_kernels.choice import Choice
from ortmodule_kernels.generated.kernel import Kernel
from triton_targets import TARGETS, Target, compile_for

from .backward import run_engine
from .counts import Counts
from .eager_choices import eager_choices
from .tensors import GPU, GpuTensors

H100 = next(target for target in TARGETS if target.name == "sm_90")


class Gpu:
    def __init__(self, target: Target, compiles: bool) -> None:
        self.target, self.compiles = target, compiles
        self.tensors = GpuTensors()
        self.place = self.tensors.place
        self.is_recording = False  # a CUDA graph
        self.compiled: dict[str, Any] = {}  # Triton's kernels, by their hash

    @contextlib.contextmanager
    def counting(self, recording: bool = False) -> Iterator[Counts]:
        self.tensors.counts, self.is_recording = Counts(), recording
        try:
            yield self.tensors.counts
        finally:
            self.tensors.counts, self.is_recording = Counts(), False

    def wait(self, *_: Any) -> None:
        self.tensors.counts.waits["synchronize"] += 1

    def launch(self, kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> "Binary":
        if self.compiles:
            compiled = compile_for(self.target, kernel, *args, **kwargs)
            self.compiled[compiled.hash] = compiled
        binary = Binary(self, kernel.fn.__name__)
        if not warmup:
            binary.run(*args, *kwargs.values())
        return binary


class Binary:
    """In place of Triton's `CompiledKernel`."""

    function = packed_metadata = None

    def __init__(self, gpu: Gpu, name: str) -> None:
        self.gpu, self.name = gpu, name

    def run(self, *arguments: Any, **_: Any) -> None:
        self.gpu.tensors.counts.add_kernel(self.name, [x.tensor if isinstance(x, _Address) else x for x in arguments])

    def __getitem__(self, grid: Any) -> Any:
        return self.run


class _Generator:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._on_host = gpu, torch.Generator()

    def get_offset(self) -> int:
        if self._gpu.is_recording:  # a GPU raises here, as it does at a wait
            self._gpu.tensors.counts.waits["generator's offset"] += 1
        return 0

    def set_offset(self, offset: int) -> None:
        self.get_offset()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._on_host, name)


def _first_willing(choice: Choice, key: Any, args: Any, kwargs: Any) -> list[Any]:
    return [*choice.candidates, choice.reference]


class _Address(int):
    """Knows its tensor, so that a kernel's bytes are counted though it is given only addresses."""

    tensor: Tensor


def _address(x: Tensor) -> int:
    address = _Address(x.untyped_storage()._cdata * 512 + x.storage_offset() * x.element_size())
    address.tensor = x
    return address


def _torch_cuda(gpu: Gpu) -> dict[str, Any]:
    arch = gpu.target.gpu.arch
    major, minor = divmod(arch, 10) if isinstance(arch, int) else (9, 4)
    properties = SimpleNamespace(
        name=f"pretended {gpu.target.name}",
        major=major,
        minor=minor,
        gcnArchName=gpu.target.name,
        multi_processor_count=132,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        L2_cache_size=50 << 20,
        total_memory=80 << 30,
        shared_memory_per_block_optin=gpu.target.shared_memory,
        warp_size=gpu.target.gpu.warp_size,
    )
    stream = SimpleNamespace(cuda_stream=0, device=GPU, synchronize=gpu.wait)
    return {
        "_lazy_init": lambda: None,
        "_exchange_device": lambda index: 0,
        "_maybe_exchange_device": lambda index: 0,
        "current_device": lambda: 0,
        "current_stream": lambda device=None: stream,
        "default_generators": (_Generator(gpu),),
        "get_device_properties": lambda device=None: properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: gpu.is_recording,
        "synchronize": gpu.wait,
    }


@contextlib.contextmanager
def pretended_gpu(target: Target = H100, compiles: bool = False) -> Iterator[Gpu]:
    """If it `compiles`, each Triton launch is also compiled for `target`, and must fit its shared memory."""
    gpu = Gpu(target, compiles)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device=None: 0, get_current_target=lambda: target.gpu
    )

    engine = functools.partial(run_engine, torch.autograd._engine_run_backward)

    def constant(*args: Any, make: Any = program._to_tensor) -> Tensor:
        with gpu.tensors:  # Dynamo switches it off for its backend
            return make(*args)

    with (
        warnings.catch_warnings(),
        mock.patch.multiple(torch.cuda, **_torch_cuda(gpu)),
        mock.patch.object(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        mock.patch.object(torch.version, "hip", "7.0" if target.gpu.backend == "hip" else None),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, create=True),
        mock.patch.object(torch.autograd, "_engine_run_backward", engine),
        mock.patch("torch._subclasses.fake_tensor.init_gpu_context", lambda device: None),
        mock.patch.object(FakeTensor, "data_ptr", _address),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", lambda *args, **kwargs: gpu.launch(*args, **kwargs)),
        mock.patch.object(program, "_to_tensor", constant),
        mock.patch.object(Choice, "_rank", _first_willing),
        mock.patch.object(Kernel, "_check", lambda *_: None),
        mock.patch("ortmodule_kernels.generated.kernel._triton_works", lambda device: True),
        mock.patch.multiple(internals, backward_retains_graph=lambda: False, backward_is_complete=lambda: True),
        eager_choices(gpu.tensors),
        gpu.tensors,
    ):
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        yield gpu
