"""Every operator's translation from ATen, kernel and gradient, one family to a file. Importing fills the table."""

from ortmodule.operators import (  # noqa: F401
    activations,
    aten,
    attention,
    autograd,
    convolution,
    edges,
    elementwise,
    host,
    indexing,
    loss,
    matmul,
    normalization,
    random,
    reduction,
    views,
)
