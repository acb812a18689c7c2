"""Convolution."""

import math
from enum import auto
from typing import Any

from ferrule.core import dims
from ferrule.core.arguments import Choice, flag, integer
from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.graph.initializers import by_fan_in
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.setting_types import Count, Natural
from ferrule.graph.tensor import Tensor, apply
from ferrule.ir import convolution
from ferrule.ir.elementwise import cast
from ferrule.ir.value import Value
from ferrule.ir.views import reshape
from ferrule.ir.windows import Slide
from ferrule.layers.sliding import (
    AxisSettings,
    Counts,
    Padding,
    PerAxis,
    Sides,
    axis_settings,
    checked_padding,
    per_axis,
    spread,
)
from ferrule.layers.sources import fixed_length, floats


class ConvolutionType(Choice):
    """The kinds of `Convolution`."""

    STANDARD = auto()
    TRANSPOSED = auto()
    DEPTHWISE = auto()


class Convolution(Layer):
    """Slides filters over 1 to 3 spatial axes, taking (batch, inputs, ...) to (batch, channels, ...).

    y[n, f, o] = bias[f] + the sum over c and t of weight[f, c, t] * x[n, c, o * stride + t * dilation - before].

    `padding` is `"valid"`, `"same"`, a size, or one size or (before, after) for each axis. `"same"` gives
    ceil(length / stride) results, with any odd element of padding after; transposed, length * stride.

    The weight is `(channels, inputs / groups, *kernel_size)`, or if transposed `(inputs, channels / groups,
    *kernel_size)`. A depthwise convolution has a group for each input channel. `output_padding` lengthens a
    transposed convolution's result. `init` sets the weight's first values.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Padding = "valid",
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        type: ConvolutionType | str = "standard",
        output_padding: PerAxis = 0,
        init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._settings = {
            "channels": integer("channels", channels, least=1),
            "kernel_size": per_axis("kernel_size", kernel_size),
            "stride": per_axis("stride", stride),
            "padding": checked_padding(padding),
            "dilation": per_axis("dilation", dilation),
            "groups": integer("groups", groups, least=1),
            "bias": flag("bias", bias),
            "type": ConvolutionType(type),
            "output_padding": per_axis("output_padding", output_padding, least=0),
            "init": init,
        }
        extra = self._settings["output_padding"]
        if any(extra if isinstance(extra, tuple) else [extra]) and (type != "transposed" or padding == "same"):
            raise ArgumentError("output_padding is for a transposed convolution whose padding is not 'same'.")

    def forward(self, x: Tensor) -> Tensor:
        settings = self._settings
        inputs = fixed_length(x, 1, "channels", "(batch, channels, ...)", least_rank=3)
        channels, groups = settings["channels"], self._groups(x, inputs)
        transposed = settings["type"] is ConvolutionType.TRANSPOSED
        kernel = spread("kernel_size", settings["kernel_size"], x.shape)
        shape = (inputs, channels // groups, *kernel) if transposed else (channels, inputs // groups, *kernel)
        default = by_fan_in(math.prod(shape[1:]))
        weights = [self.parameter("weight", shape, default if settings["init"] is None else settings["init"])]
        if settings["bias"]:
            weights.append(self.parameter("bias", (channels,), default))
        geometry = {key: settings[key] for key in ("stride", "padding", "dilation")}
        if transposed:
            return apply(
                "transposed_convolution",
                x,
                *weights,
                groups=groups,
                output_padding=settings["output_padding"],
                **geometry,
            )
        return apply("convolution", x, *weights, groups=groups, **geometry)

    def _groups(self, x: Tensor, inputs: int) -> int:
        channels, groups = self._settings["channels"], self._settings["groups"]
        if self._settings["type"] is ConvolutionType.DEPTHWISE:
            if groups not in (1, inputs) or not inputs or channels % inputs:
                raise ShapeError(
                    f"input {x.shape} has {inputs} channels. A depthwise convolution needs channels ({channels}) "
                    f"to be a multiple of that, and groups ({groups}) to be left out."
                )
            return inputs
        if inputs % groups or channels % groups:
            raise ShapeError(
                f"{groups} groups cannot share the {inputs} channels of input {x.shape} and the {channels} of the "
                f"result evenly. Set groups to a divisor of {math.gcd(inputs, channels)}."
            )
        return int(groups)


def _with_bias(y: Value, bias: list[Value]) -> Value:
    return sum((reshape(term, (*term.shape, *[1] * (y.ndim - 2))) for term in bias), y)


@operation("convolution")
def _convolution(
    context: Context, *sources: Value, stride: Counts, padding: Sides, dilation: Counts, groups: Count
) -> Value:
    dtype, (x, weight, *bias) = floats(*sources)
    if x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups != 0:
        raise ShapeError(f"weights {weight.shape} in {groups} groups do not fit input {x.shape}.")
    slides = tuple(axis.slide() for axis in axis_settings(x.shape, weight.shape[2:], stride, dilation, padding))
    return cast(_with_bias(convolution.Convolution(slides, groups)(x, weight), bias), dtype)


@operation("transposed_convolution")
def _transposed_convolution(
    context: Context,
    *sources: Value,
    stride: Counts,
    padding: Sides,
    dilation: Counts,
    groups: Count,
    output_padding: Natural | tuple[Natural, ...],
) -> Value:
    dtype, (x, weight, *bias) = floats(*sources)
    if x.shape[1] != weight.shape[0] or weight.shape[0] % groups != 0:
        raise ShapeError(f"weights {weight.shape} in {groups} groups do not fit input {x.shape}.")
    axes = axis_settings(x.shape, weight.shape[2:], stride, dilation, padding)
    slides = tuple(map(_reversed_slide, axes, spread("output_padding", output_padding, x.shape)))
    return cast(_with_bias(convolution.ImageGradient(slides, groups)(x, weight), bias), dtype)


def _reversed_slide(axis: AxisSettings, extra: int) -> Slide:
    """The slide of the convolution whose image gradient this transposed one is."""
    if extra >= max(axis.stride, axis.dilation):
        raise ArgumentError(f"output_padding must be less than the stride or the dilation, but is {extra}.")
    if axis.padding == "same":
        return Slide(
            axis.size,
            axis.stride,
            axis.dilation,
            max(axis.reach - axis.stride, 0) // 2,
            axis.extent * axis.stride,
            axis.extent,
        )
    before, after = axis.sides()
    length = (axis.extent - 1) * axis.stride + axis.reach - before - after + extra
    if dims.at_most(length, 0):
        raise ShapeError(f"padding {axis.padding} leaves nothing of an axis of length {axis.extent}. Use less.")
    return Slide(axis.size, axis.stride, axis.dilation, before, length, axis.extent)
