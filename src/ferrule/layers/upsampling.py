"""Upsampling."""

from collections.abc import Sequence
from enum import auto
from fractions import Fraction
from typing import Annotated, Any

from ferrule.core import dims
from ferrule.core.arguments import Choice, dim, flag, number
from ferrule.core.dims import Dim
from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.setting_types import Length
from ferrule.graph.tensor import Tensor, apply
from ferrule.ir.elementwise import cast
from ferrule.ir.resampling import Interpolate, Sampling, repeat
from ferrule.ir.value import Requirement, Value
from ferrule.ir.views import require
from ferrule.layers.sliding import spatial_axes
from ferrule.layers.sources import floats

Scale = Annotated[float, lambda scale, rank: scale > 0]
FINEST_SCALE = 10**6  # A scale is read as a fraction with at most this denominator, so that 1 / 3 means a third.


class SampleMode(Choice):
    """How `Upsample` finds a value between the elements of its input."""

    NEAREST = auto()
    LINEAR = auto()


class Upsample(Layer):
    """Resizes the 1 to 3 spatial axes of (batch, channels, ...) to `size`, or by `scale`, as PyTorch's `interpolate`.

    Either is one value for all spatial axes, or one for each of the last ones, and may shrink them too. A scaled
    length is rounded down. With `align_corners`, the first and last elements of input and result coincide.
    """

    def __init__(
        self,
        size: Dim | Sequence[Dim] | None = None,
        *,
        scale: float | Sequence[float] | None = None,
        mode: SampleMode | str = "nearest",
        align_corners: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if (size is None) == (scale is None):
            raise ArgumentError("it takes either size or scale.")
        self._settings = {
            "size": _each(size, lambda n: dim("size", n, least=1)),
            "scale": _each(scale, lambda factor: number("scale", factor, least=1 / FINEST_SCALE)),
            "mode": SampleMode(mode),
            "align_corners": flag("align_corners", align_corners),
        }
        if align_corners and mode == SampleMode.NEAREST:
            raise ArgumentError("align_corners has no effect on nearest sampling. It is for mode='linear'.")

    def forward(self, x: Tensor) -> Tensor:
        return apply("upsample", x, **self._settings)


def _each(setting: Any, check: Any) -> Any:
    if isinstance(setting, tuple | list):
        return tuple(map(check, setting))
    return None if setting is None else check(setting)


@operation("upsample")
def _upsample(
    context: Context,
    x: Value,
    *,
    size: Length | tuple[Length, ...] | None,
    scale: Scale | tuple[Scale, ...] | None,
    mode: str,
    align_corners: bool,
) -> Value:
    shape, spatial = x.shape, spatial_axes(x.shape)
    name, setting = ("size", size) if scale is None else ("scale", scale)
    targets = setting if isinstance(setting, tuple) else (setting,) * spatial
    if not 1 <= len(targets) <= spatial:
        raise ShapeError(
            f"{name} is {setting}, but the input {shape} has {spatial} spatial axes. Give one value for each."
        )
    dtype, linear = x.dtype, SampleMode(mode) is SampleMode.LINEAR
    if linear:
        dtype, (x,) = floats(x)
    # The last axis goes first, while the tensor is small: only along it do neighbours have to be gathered.
    target: Any
    for axis, target in zip(reversed(range(x.ndim)), reversed(targets), strict=False):
        extent = shape[axis]
        up, down = (
            (target, extent) if scale is None else Fraction(target).limit_denominator(FINEST_SCALE).as_integer_ratio()
        )
        count = target if scale is None else extent * up // down
        message = f"with {name} {setting}, axis {axis} of shape {shape} would be empty. Both sides need an element."
        x = require(x, [Requirement(dims.minimum(extent, count) - 1, message)])
        if up == down or (not linear and up % down == 0):
            x = repeat(x, axis, up // down)
        elif align_corners:
            x = Interpolate(axis, Sampling(extent, count, extent - 1, 0, dims.maximum(count - 1, 1)), linear)(x)
        else:  # Linear sampling lines up the centres of the elements, and nearest sampling their starts.
            x = Interpolate(axis, Sampling(extent, count, 2 * down, down - up if linear else 0, 2 * up), linear)(x)
    return cast(x, dtype)
