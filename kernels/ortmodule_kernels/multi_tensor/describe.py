"""The addresses, sizes and types of many tensors, as one table of integers.

Asking hundreds of small tensors for these from Python takes longer than the arithmetic on them, so C++ asks.
"""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import toolchain

PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])  # a subclass may have no memory of its own
SCATTERED = -1

_SOURCE = Path(__file__).with_name("describe.cpp").read_text()


class Facts(NamedTuple):
    """Each is indexed by column and row. The last four are codes, comparable only within one table."""

    address: np.ndarray  # 0 without memory of its own
    size: np.ndarray
    shape: np.ndarray
    order: np.ndarray  # equal shapes of equal order lie alike in memory, and without gaps, unless it is SCATTERED
    dtype: np.ndarray  # below 2**8
    device: np.ndarray  # below 2**15


def describe(columns: Sequence[Sequence[Tensor]]) -> Facts:
    if any(len(column) != len(columns[0]) for column in columns):
        raise ValueError("the lists of tensors differ in length")
    tensors = list(itertools.chain.from_iterable(columns))
    table = np.empty((len(Facts._fields), len(tensors)), np.int64)
    if not (PLAIN_TYPES.issuperset(map(type, tensors)) and _fill_in_cpp(tensors, table)):
        _fill_in_python(tensors, table)
    return Facts(*table.reshape(len(table), len(columns), len(columns[0])))


def _fill_in_cpp(tensors: list[Tensor], table: np.ndarray) -> bool:
    with contextlib.suppress(toolchain.Unavailable, AttributeError):
        fill = _holding_the_gil(toolchain.load(_SOURCE))
        return fill(Tensor.__dlpack_c_exchange_api__, tensors, len(tensors), table.ctypes.data)
    return False


@functools.cache
def _holding_the_gil(library: ctypes.CDLL) -> Callable[..., bool]:
    signature = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.py_object, ctypes.py_object, ctypes.c_int64, ctypes.c_void_p)
    return signature(("describe", library))


def _fill_in_python(tensors: list[Tensor], table: np.ndarray) -> None:
    dtypes: dict[torch.dtype, int] = {}
    devices: dict[torch.device, int] = {}
    for index, tensor in enumerate(tensors):
        has_memory = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
        table[:, index] = (
            tensor.data_ptr() if has_memory else 0,
            tensor.numel(),
            hash(tensor.shape),
            0 if has_memory and tensor.is_contiguous() else SCATTERED,
            dtypes.setdefault(tensor.dtype, len(dtypes)),
            devices.setdefault(tensor.device, len(devices)),
        )
