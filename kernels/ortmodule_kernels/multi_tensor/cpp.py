"""Builds and calls the kernels of kernels.cpp, one library for each operation and set of dtypes."""

import functools
from collections.abc import Sequence
from ctypes import c_double, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import toolchain
from .batch import SUMMING, Batch, chunk_table

CHUNK = 1 << 15


def launch(name: str, batch: Batch, scalars: Sequence[Any]) -> Tensor | None:
    run = toolchain.function(source(name, batch.dtypes), "run", c_void_p, c_int64, c_void_p, c_int, returns=c_double)
    table, numbers = chunk_table(batch.layout, CHUNK), np.array([float(scalar) for scalar in scalars])
    total = run(table.ctypes.data, table.shape[1], numbers.ctypes.data, torch.get_num_threads())
    return torch.tensor(total, dtype=torch.float32, device="cpu") if name in SUMMING else None


@functools.cache
def source(name: str, dtypes: tuple[torch.dtype, ...]) -> str:
    types = ", ".join(toolchain.CPP_TYPES[dtype] for dtype in dtypes)
    body = Path(__file__).with_name("kernels.cpp").read_text()
    return f"#define OPERATION {name}\n#define TYPES {types}\n#define CHUNK {CHUNK}\n{body}"
