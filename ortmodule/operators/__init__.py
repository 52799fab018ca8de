"""Every operator's translation from ATen, kernel, gradient and traits, by family. Importing fills the table."""

from ortmodule.operators import (  # noqa: F401
    activations,
    arithmetic,
    aten,
    attention,
    autograd,
    convolution,
    edges,
    fused,
    host,
    indexing,
    logic,
    loss,
    many,
    matmul,
    normalization,
    projected_loss,
    random,
    reduction,
    rows,
    views,
)
