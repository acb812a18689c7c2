"""ONNX's operators, one family a file. Importing a family registers it."""

from ferrule.onnx.operators import (  # noqa: F401
    activation,
    arithmetic,
    attention,
    control,
    convolution,
    generators,
    indexing,
    integer_products,
    linear,
    normalization,
    padding,
    pooling,
    quantization,
    quantized_layers,
    recurrent,
    reduction,
    resizing,
    scatter,
    shaping,
    signal,
    sorting,
)
from ferrule.onnx.operators.registry import OPERATORS as OPERATORS
