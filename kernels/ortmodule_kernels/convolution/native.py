"""What the C++ kernels of this package have in common."""

from pathlib import Path

import torch
from torch import Tensor

from ..toolchain import CPP_TYPES


def cpp_source(file_name: str, dtype: torch.dtype) -> str:
    return f"#define ELEMENT {CPP_TYPES[dtype]}\n{Path(__file__).with_name(file_name).read_text()}"


def cpp_refusal(image: Tensor) -> str | None:
    fits = image.is_cpu and image.dtype in CPP_TYPES and image.numel()
    return None if fits else "not a non-empty float32 or 16-bit image on the CPU"


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
