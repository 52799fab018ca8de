"""What a call costs. Eager and ortmodule are counted by this one rule.

Launches: one for each Triton kernel, and one for each ATen call that reads or writes GPU memory, unless `_SEVERAL`
knows it to be more. Views and allocations are free.
Host waits: each call that needs a value from the GPU, each copy to the host, and each blocking copy from it.
Bytes: each operand read once and each result written once. Caches are ignored, and so is reading twice in one kernel.
Eager's attention is always one of its fused kernels.
"""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_ALLOCATES = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FREE = _ALLOCATES | {"_unsafe_view", "lift_fresh", "resize_", "set_", "record_stream", "is_same_size"}
_READS_NO_DATA = {
    "zeros_like",
    "ones_like",
    "full_like",
    "rand_like",
    "randn_like",
    "new_zeros",
    "new_ones",
    "new_full",
}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "_foreach_copy_"}
_GATHERS = {"embedding", "index_select", "gather", "index", "nll_loss_forward"}  # read what they write, not their table
_SCATTERS = {"index_add_", "index_put_", "_index_put_impl_", "index_copy_", "scatter_", "scatter_add_"}
_ASKS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_consecutive", "bincount"}
_TENSORS_IN_A_LAUNCH = 48  # of a `_foreach_` call with three lists


def _attention_backward(args: Sequence[Any]) -> int:
    return 3  # a row sum, the gradients, and dq's conversion


# ATen calls that are several kernels, as read in torch's source. A library's own helper kernels are not known.
_SEVERAL: dict[str, Callable[[Sequence[Any]], int]] = {
    "convolution": lambda args: 1 + (args[2] is not None),
    "convolution_backward": lambda args: sum(args[-1]),
    "native_layer_norm_backward": lambda args: args[-1][0] + any(args[-1][1:]),
    "native_group_norm": lambda args: 3,
    "native_group_norm_backward": lambda args: 4,
    "native_batch_norm": lambda args: 3 if args[5] else 2,
    "max_pool2d_with_indices_backward": lambda args: 2,
    "embedding_dense_backward": lambda args: 2 if args[1].numel() <= 3072 else 8,  # beyond this, it sorts
    "nll_loss_backward": lambda args: 2,
    "slice_backward": lambda args: 2,
    "select_backward": lambda args: 2,
    "constant_pad_nd": lambda args: 2,
    "nonzero": lambda args: 3,
    "_scaled_dot_product_flash_attention_backward": _attention_backward,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "_scaled_dot_product_cudnn_attention_backward": _attention_backward,
}


@dataclass
class Counts:
    """Each by the name of the kernel."""

    launches: collections.Counter[str] = field(default_factory=collections.Counter)
    waits: collections.Counter[str] = field(default_factory=collections.Counter)
    moved: collections.Counter[str] = field(default_factory=collections.Counter)

    def add_kernel(self, name: str, arguments: Any) -> None:
        self.launches[name] += 1
        self.moved[name] += _size(on_gpu(arguments))

    def add_call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        name = op.overloadpacket.__name__
        read, written = on_gpu((args, {key: x for key, x in kwargs.items() if key != "out"})), on_gpu(result)
        if is_free(op) or not (written or op._schema.is_mutable or name in _ASKS or name == "_to_copy"):
            return
        if needs_values(op, args) or _is_blocking_copy(name, args, kwargs, result):
            self.waits[name] += 1
        if written and not any(x.numel() for x in written):
            return
        if name in _READS_NO_DATA:
            read = []
        elif name in _OVERWRITES:
            read = on_gpu(args[1:])
        elif name in _GATHERS:
            read = [*read[1:], *written]
        elif name in _SCATTERS:
            read, written = read[1:], read[-1:]
        if not op._schema.returns:
            written = on_gpu(args[0])
        if name == "convolution_backward":  # a kernel for each gradient, which reads two of the three operands
            dy, x, weight = read
            read = [t for pair, wanted in zip([(dy, weight), (dy, x), (dy,)], args[-1]) if wanted for t in pair]
        self.launches[name] += _launches(name, args)
        self.moved[name] += _size(read) + _size(written)


def _launches(name: str, args: Sequence[Any]) -> int:
    if name.startswith("_foreach_"):
        return -(-len(args[0]) // _TENSORS_IN_A_LAUNCH)
    return _SEVERAL[name](args) if name in _SEVERAL else 1


def on_gpu(nested: Any) -> list[Tensor]:
    return [x for x in tree_leaves(nested) if isinstance(x, Tensor) and hasattr(x, "fake_device")]


def is_free(op: Any) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket.__name__ in _FREE


def needs_values(op: Any, args: Sequence[Any]) -> bool:
    """Whether the result, or its shape, depends on what a tensor holds."""
    name = op.overloadpacket.__name__
    return name in _ASKS or (name == "index" and any(x.dtype == torch.bool for x in on_gpu(args[1])))


def _is_blocking_copy(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
    if name not in ("_to_copy", "copy_") or kwargs.get("non_blocking") or any(args[2:]):
        return False
    return bool(on_gpu(args[name == "copy_"])) != bool(on_gpu(result))


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(x.element_size() * math.prod(n for n, step in zip(x.shape, x.stride()) if step) for x in tensors)
