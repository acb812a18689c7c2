"""Sampling an axis at other positions, where `Resize` does not serve."""

from dataclasses import replace

from ferrule.ir.composite import GradientOf
from ferrule.ir.resampling import Interpolate
from ferrule.ir.value import Value
from ferrule.ir.views import full
from ferrule.onnx.exporting.translation import rule


@rule(Interpolate)
def _interpolate(op: Interpolate, y: Value, x: Value) -> Value | None:
    """The transpose's own decomposition needs a bound on the lengths. Differentiating the other does not."""
    if not op.transposed:
        return None
    return GradientOf(replace(op, transposed=False), 0)(x, full(y.shape, 0, y.dtype))
