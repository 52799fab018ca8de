"""What each ONNX operator computes, in torch; one family to a file. Importing fills the table."""

from ortmodule.interchange.definitions import (  # noqa: F401
    control,
    elementwise,
    indexing,
    layers,
    microsoft,
    old,
    quantized,
    recurrent,
    reductions,
    resampling,
    shapes,
    windows,
)
