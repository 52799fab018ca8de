"""Records a function of tensors as CUDA graphs, for the shapes that repeat, and replays them.

A CUDA graph reads and writes fixed addresses. Parameters and the results of other recordings are read where they lie,
and any other argument is copied in. A result that the user will get is copied out. The others, such as what backward
saves, are lent: a recording is not replayed while anything still refers to their memory.
"""

import collections
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, cuda

from ortmodule.operators.many import copy_all, write_all
from ortmodule.private import internals

Function = Callable[[Sequence[Any]], list[Tensor]]

WARM_UP = 2  # calls of one kind that run as they are. They compile and choose kernels, and show that the kind repeats.
MOST_RECORDINGS = 16  # of one function, with those that were thrown away
MEMORY_SHARE = 0.25  # of a GPU, for all its recordings together
_MOST_KINDS = 256  # whose calls are counted

_lock = threading.Lock()
_recordings: weakref.WeakSet["Recording"] = weakref.WeakSet()
_lenders: weakref.WeakValueDictionary[int, "Recording"] = weakref.WeakValueDictionary()  # by the address of a storage


class Recorder:
    """`steady` are the positions of the arguments that keep their address, and `given_away` of the user's results."""

    def __init__(self, function: Function, device: torch.device, steady: Iterable[int], given_away: Sequence[int]):
        self.function, self.device, self.given_away = function, device, given_away
        self._steady = frozenset(steady)
        self._recordings: dict[Hashable, list[Recording]] = {}
        self._misses: collections.Counter[Hashable] = collections.Counter()
        self._attempts = 0

    def __call__(self, arguments: Sequence[Any]) -> list[Tensor]:
        forms = tuple(map(_form_of, arguments))
        if None not in forms:
            kind = forms, cuda.current_stream(self.device), _switches()
            addresses = tuple(map(self._address, range(len(arguments)), arguments))
            with _lock:
                free = filter(Recording.is_free, self._recordings.get((kind, addresses), ()))
                if recording := next(free, None) or self._record(kind, addresses, arguments):
                    return recording.replay(arguments)
        return self.function(arguments)

    def _address(self, position: int, x: Any) -> int | None:
        """Of an argument that is read where it lies."""
        stays = isinstance(x, Tensor) and (position in self._steady or _storage_address(x) in _lenders)
        return x.data_ptr() if stays else None

    def _record(self, kind: Hashable, addresses: Sequence[int | None], arguments: Sequence[Any]) -> "Recording | None":
        """Calls are counted whatever their addresses, so that backward is recorded in the same step as its forward."""
        if len(self._misses) > _MOST_KINDS:
            self._misses.clear()
        self._misses[kind] += 1
        if self._misses[kind] <= WARM_UP or self._attempts >= MOST_RECORDINGS:
            return None
        del self._misses[kind]
        self._attempts += 1
        copied = [i for i, x in enumerate(arguments) if isinstance(x, Tensor) and addresses[i] is None]
        try:
            recording = Recording(self, arguments, copied)
        except Exception as error:
            self._attempts = MOST_RECORDINGS
            if not isinstance(error, torch.OutOfMemoryError):
                warnings.warn(f"ortmodule runs a part of a step without a CUDA graph: {error!r}", stacklevel=1)
            return None
        size = recording.size + sum(other.size for other in _recordings if other.device == self.device)
        given = {_storage_address(x) for x in arguments if isinstance(x, Tensor) and x.numel()}
        if size > MEMORY_SHARE * cuda.get_device_properties(self.device).total_memory or given & recording.lent.keys():
            self._attempts = MOST_RECORDINGS
            return None
        self._recordings.setdefault((kind, addresses), []).append(recording)
        _recordings.add(recording)
        _lenders.update(dict.fromkeys(recording.lent, recording))
        return recording


class Recording:
    """One CUDA graph, with memory of its own."""

    def __init__(self, recorder: Recorder, arguments: Sequence[Any], copied: Sequence[int]) -> None:
        self.device, self._graph, inputs = recorder.device, cuda.CUDAGraph(), list(arguments)
        for index in copied:
            inputs[index] = inputs[index].new_empty_strided(inputs[index].shape, inputs[index].stride())
        with (
            cuda.device(self.device),
            cuda.stream(cuda.current_stream()),  # a capture that fails does not put it back
            internals.fresh_cublas_workspaces(),
            cuda.graph(self._graph, stream=cuda.Stream(), capture_error_mode="thread_local"),
        ):
            before = cuda.memory_reserved()
            self._results = recorder.function(inputs)
            self.size = cuda.memory_reserved() - before + sum(inputs[i].untyped_storage().nbytes() for i in copied)
        self._copied_in = {index: _memory_of(inputs[index]) for index in copied}
        self._given_away = {index: self._results[index] for index in recorder.given_away}
        lent = (y for index, y in enumerate(self._results) if index not in self._given_away and y.numel())
        self.lent = {_storage_address(y): y.untyped_storage() for y in lent}
        del inputs
        self._own_references = self._references()

    def is_free(self) -> bool:
        return self._references() == self._own_references

    def replay(self, arguments: Sequence[Any]) -> list[Tensor]:
        write_all(list(self._copied_in.values()), [_memory_of(arguments[index]) for index in self._copied_in])
        self._graph.replay()
        copies = dict(zip(self._given_away, copy_all(*self._given_away.values())))
        return [copies[index] if index in copies else y.detach() for index, y in enumerate(self._results)]

    def _references(self) -> list[int]:
        return list(map(internals.count_references, self.lent.values()))


def _form_of(x: Any) -> Hashable:
    """What a recording takes for granted about an argument; None if it cannot take this one."""
    if not isinstance(x, Tensor):
        return repr(x)  # 0.0 is not -0.0
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not (x.is_neg() or x.is_conj())
    return (x.shape, x.stride()) if is_plain else None


def _storage_address(x: Tensor) -> int:
    return x.data_ptr() - int(x.storage_offset()) * x.element_size()


def _memory_of(x: Tensor) -> Tensor:
    """From its first element to its last, which can be written to even if `x` is expanded."""
    if x.is_contiguous():
        return x
    return x.as_strided([1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))], [1])


def _switches() -> Hashable:
    """Those of torch's that choose among kernels."""
    backends: Any = torch.backends
    products, cudnn = backends.cuda.matmul, backends.cudnn
    sums = products.allow_fp16_reduced_precision_reduction, products.allow_bf16_reduced_precision_reduction
    precisions = products.fp32_precision, products.allow_fp16_accumulation, cudnn.conv.fp32_precision
    modes = torch.are_deterministic_algorithms_enabled(), torch.is_inference_mode_enabled()
    return sums, precisions, modes, cudnn.enabled, cudnn.deterministic
