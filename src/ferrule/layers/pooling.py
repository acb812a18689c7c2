"""Pooling."""

from enum import auto

from ferrule.core import dims
from ferrule.core.arguments import Choice, flag
from ferrule.core.errors import ArgumentError
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply
from ferrule.ir import elementwise as each
from ferrule.ir.pooling import MaxPool, average_pool, window_sums
from ferrule.ir.value import Value
from ferrule.layers.sliding import Counts, Padding, PerAxis, Sides, axis_settings, checked_padding, per_axis
from ferrule.layers.sources import floats


class PoolingType(Choice):
    """What `Pooling` takes of each window."""

    MAX = auto()
    AVERAGE = auto()
    L2_NORM = auto()


class Pooling(Layer):
    """The maximum, the average or the L2 norm of each window, over the 1 to 3 spatial axes of (batch, channels, ...).

    A padded axis of length n gives (n - dilation * (kernel_size - 1) - 1) // stride + 1 windows.
    `stride` defaults to `kernel_size`, and `padding` is as for `Convolution`. Padding never wins a maximum; in
    an average it counts as zeros if `count_includes_padding`. With `ceil_mode`, a last partial window counts.
    """

    def __init__(
        self,
        type: PoolingType | str,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = "valid",
        dilation: PerAxis = 1,
        count_includes_padding: bool = True,
        ceil_mode: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._settings = {
            "type": PoolingType(type),
            "kernel_size": per_axis("kernel_size", kernel_size),
            "stride": per_axis("stride", kernel_size if stride is None else stride),
            "padding": checked_padding(padding),
            "dilation": per_axis("dilation", dilation),
            "count_includes_padding": flag("count_includes_padding", count_includes_padding),
            "ceil_mode": flag("ceil_mode", ceil_mode),
        }

    def forward(self, x: Tensor) -> Tensor:
        return apply("pooling", x, **self._settings)


@operation("pooling")
def _pooling(
    context: Context,
    x: Value,
    *,
    type: str,
    kernel_size: Counts,
    stride: Counts,
    padding: Sides,
    dilation: Counts,
    count_includes_padding: bool,
    ceil_mode: bool,
) -> Value:
    axes = axis_settings(x.shape, kernel_size, stride, dilation, padding)
    if any(dims.at_most(axis.reach, side) for axis in axes for side in axis.sides()):
        raise ArgumentError(
            f"padding {padding} would give windows that hold nothing else. Use less than the kernel covers."
        )
    slides = tuple(axis.slide(ceil_mode=ceil_mode) for axis in axes)
    if PoolingType(type) is PoolingType.MAX:
        return MaxPool(slides)(x)
    dtype, (x,) = floats(x)
    if PoolingType(type) is PoolingType.AVERAGE:
        after = tuple(axis.sides()[1] for axis in axes)
        return each.cast(average_pool(x, slides, after if count_includes_padding else None), dtype)
    return each.cast(each.norm_from_squares(window_sums(x * x, slides)), dtype)
