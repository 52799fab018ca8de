"""Whether the C++ compiler can build the kernels, found out by building them."""

import torch

from . import rows, toolchain
from .attention import cpp as attention
from .convolution import depthwise, winograd
from .convolution.native import cpp_source
from .cross_entropy import Options, blocks
from .generated import cpp as generated
from .matmul import native as matmul
from .multi_tensor import cpp as multi_tensor


def build_kernels(dtype: torch.dtype = torch.bfloat16) -> None:
    """Build one kernel of each family, or raise `toolchain.Unavailable`. A 16-bit type asks most of a compiler."""
    toolchain.load(generated.DRIVER)  # a hopeless compiler fails here, and soon
    toolchain.load_all(
        [
            attention.source(dtype),
            matmul.source(dtype),
            winograd.source(dtype, 2),
            *(cpp_source(f"{name}.cpp", dtype) for name in ("interleave", "max_pool", "norms", "resample", "unfold")),
            cpp_source("direct.cpp", torch.float32),
            depthwise.source(dtype, 3, 1),
            generated.render(blocks.gradient_group(dtype, None, Options(cap=1.0), dtype, True, True)).text,
            multi_tensor.source("scale", (dtype, torch.float32)),
            rows.SOURCE,
        ]
    )
