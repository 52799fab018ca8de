"""Real values for the GPU's paths on a machine with no GPU."""

import contextlib
import ctypes
import functools
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ortmodule.graph import values
from ortmodule_kernels import matmul
from ortmodule_kernels.generated import Kernel


def _widening_mm(a, b, out_dtype):
    return a.to(out_dtype) @ b.to(out_dtype)


def _widening_addmm(total, a, b, out_dtype, *, out):
    return out.copy_(total + _widening_mm(a, b, out_dtype))


@contextlib.contextmanager
def cpu_as_gpu(bind=None):
    """The CPU gets a GPU's graphs. Products take cuBLAS's calls, and fused groups run on `bind` or on plain torch."""
    in_torch = functools.cache(lambda group, device_type: Kernel(group, bind))
    with (
        mock.patch.object(values, "GPU_TYPES", {"cpu"}),
        mock.patch("ortmodule.compiler.fusion.groups.kernel_for", in_torch),
        mock.patch("ortmodule.operators.fused.kernel_for", in_torch),
        mock.patch("ortmodule_kernels.generated.kernel_for", in_torch),
        mock.patch.multiple(matmul.gpu, DEVICE_TYPE="cpu", _widens_bfloat16=lambda device: True),
        mock.patch.multiple(matmul.product, candidates=[], _rankings={}),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        with warnings.catch_warnings(action="ignore"):
            library.impl("mm.dtype", _widening_mm, "CPU")
            library.impl("mm.dtype_out", lambda *given, out: out.copy_(_widening_mm(*given)), "CPU")
            library.impl("addmm.dtype_out", _widening_addmm, "CPU")
        yield


def _by_address(x):
    """Like a kernel's pointer, it does not keep the memory alive."""
    storage = x.untyped_storage()
    if not x.numel():
        return x.clone()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


class RecordedGraph(TorchDispatchMode):
    """For `torch.cuda.CUDAGraph`: a replay runs no Python of ours, and reads and writes the recorded addresses."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.calls, self.pool = gpu, [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default or args[0].dtype == torch.int64, "the host waits"
        result = op(*args, **kwargs or {})
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        tensors = [y for y in tree_leaves(result) if isinstance(y, torch.Tensor)]
        new = [y for y in tensors if y.untyped_storage().data_ptr() not in given]
        self.pool += [y.untyped_storage() for y in new]
        self.gpu.reserved += sum(y.nbytes for y in new)
        if op is torch.ops.aten.lift_fresh.default:  # a scalar, which a real kernel would get by value
            self.pool.append(result.untyped_storage())
        if new or op._schema.is_mutable:
            self.calls.append((op, *tree_map_only(torch.Tensor, _by_address, (args, kwargs or {}, new))))
        return result

    def replay(self):
        self.gpu.replays += 1
        for op, args, kwargs, buffers in self.calls:
            for buffer, y in zip(buffers, tree_leaves(op(*args, **kwargs))):
                buffer.copy_(y)


class GpuWithGraphs:
    """For `torch.cuda`, as far as recordings use it."""

    def __init__(self):
        self.recorded = self.replays = self.reserved = 0
        self.total_memory = 1 << 30
        self.device = self.stream = contextlib.nullcontext
        self.Stream = self.current_stream = lambda device=None: None
        self.CUDAGraph = lambda: RecordedGraph(self)
        self.memory_reserved = lambda: self.reserved
        self.get_device_properties = lambda device: SimpleNamespace(total_memory=self.total_memory)

    @contextlib.contextmanager
    def graph(self, graph, **_):
        """A capture computes nothing and draws nothing."""
        self.recorded += 1
        with torch.random.fork_rng([]), graph:
            yield
        for *_, buffers in graph.calls:
            for buffer in buffers:
                buffer.fill_(torch.nan if buffer.is_floating_point() else 1)
