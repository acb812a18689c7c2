"""ONNX's operators, one family a file. Importing a family registers it."""

from ferrule.onnx.operators import (  # noqa: F401
    activation,
    arithmetic,
    control,
    convolution,
    generators,
    indexing,
    linear,
    normalization,
    padding,
    pooling,
    reduction,
    shaping,
)
from ferrule.onnx.operators.registry import OPERATORS

__all__ = ["OPERATORS"]
