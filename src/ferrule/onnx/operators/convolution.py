"""Convolution, its transpose, and the settings of sliding windows."""

import math
from typing import Any

from ferrule.core.dims import Shape
from ferrule.core.errors import ShapeError
from ferrule.graph.functions.padding import pad
from ferrule.graph.tensor import Tensor, apply
from ferrule.layers.sliding import AxisSettings, axis_settings, per_axis, spatial_axes, spread
from ferrule.onnx.operators.registry import Call, Ints, fixed, given, one_of, operator
from ferrule.onnx.operators.shaping import along

AUTO_PAD = {"NOTSET": None, "": None, "VALID": None, "SAME_UPPER": True, "SAME_LOWER": False}
"""For the kinds that keep the length, whether an odd element of padding goes after."""


def geometry(
    shape: Shape,
    kernel: Shape,
    *,
    auto_pad: str = "NOTSET",
    pads: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
) -> dict[str, Any]:
    """The attributes of a sliding window, as the settings that convolution and pooling take."""
    rank = spatial_axes(shape)
    stride, dilation = per_axis("strides", strides or 1), per_axis("dilations", dilations or 1)
    padding: Any = _pairs(pads, rank)
    if (odd_after := one_of("auto_pad", auto_pad, AUTO_PAD)) is not None:
        axes = axis_settings(shape, tuple(kernel), stride, dilation, "same")
        padding = "same" if odd_after else tuple(axis.sides()[::-1] for axis in axes)
    elif auto_pad == "VALID":
        padding = "valid"
    return {"stride": stride, "padding": padding, "dilation": dilation}


def axes_of_window(shape: Shape, kernel: Ints, **window: Any) -> list[AxisSettings]:
    return axis_settings(shape, kernel, **geometry(shape, kernel, **window))


def _pairs(pads: Ints, rank: int) -> tuple[tuple[int, int], ...]:
    per_axis("pads", pads, least=0)
    if len(pads) not in (0, 2 * rank):
        raise ShapeError(f"the pads are {pads}, but must be two for each of {rank} spatial axes.")
    return tuple(zip(pads[:rank], pads[rank:], strict=True)) or ((0, 0),) * rank


def _kernel(x: Tensor, weight: Tensor, declared: Ints) -> Ints:
    if weight.ndim != x.ndim or declared not in ((), weight.shape[2:]):
        raise ShapeError(f"weights {weight.shape} do not fit input {x.shape} and kernel_shape {declared}.")
    return tuple(fixed(length, "the kernel's size") for length in weight.shape[2:])


@operator("Conv")
def convolve(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **window: Any,
) -> Tensor:
    settings = geometry(x.shape, _kernel(x, weight, kernel_shape), **window)
    return apply("convolution", x, weight, *given(bias), groups=group, **settings)


@operator("ConvTranspose")
def _transposed(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    auto_pad: str = "NOTSET",
    **window: Any,
) -> Tensor:
    kernel, odd_after = _kernel(x, weight, kernel_shape), one_of("auto_pad", auto_pad, AUTO_PAD)
    settings = geometry(x.shape, kernel, **window)
    axes = axis_settings(x.shape, kernel, **settings)
    extras = spread("output_padding", per_axis("output_padding", output_padding or 0, least=0), x.shape)
    wanted: Shape = output_shape[-len(axes) :] or (
        () if odd_after is None else tuple(a.extent * a.stride for a in axes)
    )
    sides: list[tuple[int, int]] = list(settings["padding"])
    for number, length in enumerate(wanted):
        axis = axes[number]
        whole = fixed(axis.stride * (axis.extent - 1) + extras[number] + axis.reach - length, "the padding")
        before = max(whole, 0) // 2 if odd_after else max(whole, 0) - max(whole, 0) // 2
        sides[number] = before, whole - before
    # What the result has beyond the reach of every window is only the bias.
    extra = tuple(more - min(after, 0) for more, (_, after) in zip(extras, sides, strict=True))
    settings["padding"] = tuple((before, max(after, 0)) for before, after in sides)
    if all(more < max(axis.stride, axis.dilation) for more, axis in zip(extra, axes, strict=True)):
        return apply("transposed_convolution", x, weight, *given(bias), groups=group, output_padding=extra, **settings)
    kept = [slice(before, -after if after else None) for before, after in settings["padding"]]
    y = apply("transposed_convolution", x, weight, groups=group, output_padding=0, **settings | {"padding": 0})
    y = pad(y, [(0, 0), (0, 0), *((0, more) for more in extra)])[(..., *kept)]
    return y if bias is None else y + along(bias, 1, y.ndim)


@operator("Col2Im")
def _columns_to_image(call: Call, x: Tensor, image_shape: Tensor, block_shape: Tensor, **window: Any) -> Tensor:
    """A transposed convolution whose filters each put one row of `x` on one tap."""
    extents, kernel = (
        call.sizes(image_shape, "the image's shape"),
        tuple(call.numbers(block_shape, "the block's shape")),
    )
    area = math.prod(kernel)
    image = (x.shape[0], x.shape[1] // area, *extents)
    axes = axes_of_window(image, kernel, **window)
    blocks = x.reshape(image[0] * image[1], area, *(axis.slide().count for axis in axes))
    spare = tuple(fixed((a.extent + sum(a.sides()) - a.reach) % a.stride, "the image's shape") for a in axes)
    rows = call.graph.arange(area)
    taps = call.importer.folder.fold((rows[:, None] == rows).astype(x.dtype).reshape(area, 1, *kernel))
    return _transposed(call, blocks, taps, output_padding=spare, **window).reshape(image)
