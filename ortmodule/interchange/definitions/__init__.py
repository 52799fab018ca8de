"""What ONNX operators compute where a file may ask more than our own graphs do. Importing fills the table."""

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
