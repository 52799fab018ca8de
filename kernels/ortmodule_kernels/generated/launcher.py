"""Launches a Triton kernel again without binding its arguments again, which takes longer than a small kernel runs."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

_ALIGNMENT = 16  # bytes. Triton compiles a kernel for pointers that are multiples of this, and another for the rest.


class Launcher:
    """For calls that differ only in their addresses and numbers: the device and all dtypes and strides stay.

    The kernel takes pointers, then numbers, then `sizes`, then `constants`. Each number must be annotated with its
    type and be listed in `do_not_specialize`, so that one binary is right for all its values.
    """

    def __init__(self, kernel: Any, programs: int, sizes: Sequence[int], constants: dict[str, Any], **options: Any):
        self._kernel, self._programs, self._options = kernel, programs, options
        self._last = (*sizes, *constants.values())
        self._aligned: Callable[..., None] | None = None
        self._index: int | None = None
        self._may_skip_binding = True

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any] = ()) -> None:
        addresses = [x.data_ptr() for x in tensors]
        is_aligned = not functools.reduce(operator.or_, addresses) % _ALIGNMENT
        if self._aligned and is_aligned and torch.cuda.current_device() == self._index:
            try:
                return self._aligned(*addresses, *numbers, *self._last)
            except TypeError:  # a Triton whose binaries take their arguments otherwise; nothing was launched
                self._aligned, self._may_skip_binding = None, False
        device = tensors[0].device
        with torch.cuda.device(device if device.type == "cuda" else -1):
            binary = self._kernel[(self._programs,)](*tensors, *numbers, *self._last, **self._options)
            if is_aligned and self._may_skip_binding and hasattr(binary, "__getitem__"):  # not the interpreter's
                self._aligned, self._index = binary[self._programs, 1, 1], device.index
