"""Sampling between the elements of a tensor: on a regular grid, or at places that are data."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ferrule.core import dims
from ferrule.core.arguments import axes_of, number
from ferrule.core.dims import Dim
from ferrule.core.errors import ShapeError
from ferrule.graph.functions import elementary
from ferrule.graph.functions.elementary import ceil, floor, where
from ferrule.graph.functions.taking import take, take_along_axis
from ferrule.graph.tensor import Tensor, apply
from ferrule.onnx.operators.activation import widened
from ferrule.onnx.operators.registry import Call, Ints, as_type, fixed, one_of, operator


@dataclass(frozen=True)
class Axis:
    """An axis that goes from `extent` elements to `count`, by the scale `up` / `down`, within a region."""

    extent: Dim
    count: Dim
    up: Dim
    down: Dim
    start: float = 0
    end: float = 1


class Kernel(NamedTuple):
    """The `weight` of an element at a distance, which is 0 from `reach` on."""

    reach: int
    weight: Callable[[Tensor], Tensor]


def _cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return where(distance <= 1, near, where(distance < 2, far, 0))


LINEAR = Kernel(1, lambda distance: elementary.maximum(1 - distance, 0))


def _half_pixel(j: Tensor, a: Axis) -> Tensor:
    return ((2 * j + 1) * a.down - a.up) / (2 * a.up)


def _cropped(j: Tensor, a: Axis) -> Tensor:
    share = j * 0 + 0.5 if a.count == 1 else j / dims.maximum(a.count - 1, 1)
    return (a.start + share * (a.end - a.start)) * (a.extent - 1)


# Each divides whole numbers once, in float64, so a place that is an integer or a half comes out as just that.
PLACES: Mapping[str, Callable[[Tensor, Axis], Tensor]] = {
    "asymmetric": lambda j, a: j * a.down / a.up,
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda j, a: ((2 * j + 1 - a.count) * a.down + (a.extent - 1) * a.up) / (2 * a.up),
    "pytorch_half_pixel": lambda j, a: _half_pixel(j, a) * dims.minimum(a.count - 1, 1),
    "tf_half_pixel_for_nn": lambda j, a: (2 * j + 1) * a.down / (2 * a.up),
    "align_corners": lambda j, a: j * (a.extent - 1) / dims.maximum(a.count - 1, 1),
    "tf_crop_and_resize": _cropped,
}
ROUNDINGS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda place: ceil(place - 0.5),
    "round_prefer_ceil": lambda place: floor(place + 0.5),
    "floor": floor,
    "ceil": ceil,
}


@dataclass(frozen=True)
class Resampler:
    """The attributes of `Resize` that say how one axis is sampled."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    antialias: int = 0

    def __call__(self, x: Tensor, axes: Mapping[int, Axis]) -> Tensor:
        crops = self.coordinate_transformation_mode == "tf_crop_and_resize"
        changed = {axis: a for axis, a in axes.items() if crops or a.up != a.down or a.count != a.extent}
        if not changed:
            return x
        if (fast := self._as_layer(x, changed)) is not None:
            return fast
        y = x if self.mode == "nearest" else widened(x) if x.dtype.is_float else x.astype("float32")
        inside = x.graph.constant(True)
        for axis, a in sorted(changed.items(), reverse=True):
            locate = one_of("coordinate_transformation_mode", self.coordinate_transformation_mode, PLACES)
            places = locate(x.graph.arange(a.count).astype("float64"), a)
            y = self._sampled(y, axis, a, places)
            inside = inside & _before((places >= 0) & (places <= a.extent - 1), x.ndim - 1 - axis)
        return as_type(where(inside, y, self.extrapolation_value) if crops else y, x.dtype)

    def _as_layer(self, x: Tensor, axes: Mapping[int, Axis]) -> Tensor | None:
        """What PyTorch's `interpolate` can do goes to `Upsample`, whose gradient scatters nothing."""
        places, linear = self.coordinate_transformation_mode, self.mode == "linear" and x.dtype.is_float
        if linear:
            single = places == "pytorch_half_pixel" and any(a.count == 1 for a in axes.values())
            alike = places in ("half_pixel", "pytorch_half_pixel", "align_corners") and not (self.antialias or single)
        else:
            alike = (self.mode, places, self.nearest_mode) == ("nearest", "asymmetric", "floor")
        exact = all(a.count * a.down == a.extent * a.up and a.count != 0 for a in axes.values())
        if not (alike and exact and min(axes) >= 2 and x.ndim <= 5):
            return None
        size = tuple(axes[axis].count if axis in axes else x.shape[axis] for axis in range(2, x.ndim))
        return apply("upsample", x, size=size, scale=None, mode=self.mode, align_corners=places == "align_corners")

    def _sampled(self, x: Tensor, axis: int, a: Axis, places: Tensor) -> Tensor:
        kernels = {"nearest": None, "linear": LINEAR, "cubic": Kernel(2, partial(_cubic, a=self.cubic_coeff_a))}
        kernel = one_of("mode", self.mode, kernels)
        if kernel is None:
            nearest = one_of("nearest_mode", self.nearest_mode, ROUNDINGS)(places)
            return take(x, nearest.astype("int64").clip(0, a.extent - 1), axis)
        # Against aliasing, the kernel widens by as much as the axis shrinks.
        width = max(fixed(a.down, "the scale") / fixed(a.up, "the scale"), 1) if self.antialias else 1
        reach = math.ceil(kernel.reach * width)
        taps = floor(places) + (x.graph.arange(2 * reach) - (reach - 1))[:, None]
        weights = kernel.weight(abs(taps - places) / width)
        weights = where((taps >= 0) & (taps < a.extent), weights, 0) if self.exclude_outside else weights
        weights = _before((weights / weights.sum(0)).astype(x.dtype), x.ndim - 1 - axis)
        terms = take(x, taps.astype("int64").clip(0, a.extent - 1), axis)
        return where(weights == 0, 0, terms * weights).sum(axis)


def _before(x: Tensor, axes: int) -> Tensor:
    """`x`, to broadcast along the axes that lie before the last `axes`."""
    return x.reshape(*x.shape, *[1] * axes)


def _scaled(extent: Dim, scale: float) -> Axis:
    """The float32 nearest to 0.7 stands for 7 / 10, and so takes 10 elements to 7 rather than to 6."""
    exact = Fraction(number("a scale", scale, above=0))
    simple = exact.limit_denominator(1000)
    up, down = (simple if np.float32(float(simple)) == np.float32(scale) else exact).as_integer_ratio()
    return Axis(extent, extent * up // down, up, down)


def _sized(extents: Sequence[Dim], sizes: Sequence[Dim], policy: str) -> list[Axis]:
    pick = one_of("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max})
    pairs = list(zip(extents, sizes, strict=True))
    if pick is None:
        return [Axis(extent, size, size, extent) for extent, size in pairs]
    up, down = pick(
        Fraction(fixed(size, "a size"), fixed(extent, "a size")) for extent, size in pairs
    ).as_integer_ratio()
    return [Axis(extent, (2 * extent * up + down) // (2 * down), up, down) for extent in extents]


@operator("Upsample", "Resize")
def _upsample(call: Call, x: Tensor, scales: Tensor | tuple[float, ...], *, mode: str = "nearest") -> Tensor:
    """Before opset 11, places are counted from the start. The nearest is the earlier, unless the axis shrinks."""
    factors = call.numbers(scales, "the scales") if isinstance(scales, Tensor) else scales
    for axis, (extent, factor) in reversed(list(enumerate(zip(x.shape, factors, strict=True)))):
        x = Resampler(mode, "asymmetric", "floor" if factor >= 1 else "ceil")(x, {axis: _scaled(extent, factor)})
    return x


@operator("Resize", since=11)
def _resize(
    call: Call,
    x: Tensor,
    region: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Tensor:
    positions, resampler = axes_of(axes, x.ndim), Resampler(**attributes)
    extents = [x.shape[axis] for axis in positions]
    if sizes is not None and sizes.size == len(positions):
        resized = _sized(extents, call.sizes(sizes, "the sizes"), keep_aspect_ratio_policy)
    elif scales is not None and scales.size == len(positions):
        resized = list(map(_scaled, extents, call.numbers(scales, "the scales")))
    else:
        raise ShapeError(f"it needs a scale or a size for each of the axes {positions} of {x.shape}.")
    if resampler.coordinate_transformation_mode == "tf_crop_and_resize" and region is not None and region.size != 0:
        ends = call.numbers(region, "the region")
        resized = [replace(a, start=ends[n], end=ends[n + len(resized)]) for n, a in enumerate(resized)]
    return resampler(x, dict(zip(positions, resized, strict=True)))


@operator("GridSample")
def _grid_sample(
    call: Call, x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    kernels = {
        "nearest": None,
        "linear": LINEAR,
        "bilinear": LINEAR,
        "cubic": Kernel(2, _cubic),
        "bicubic": Kernel(2, _cubic),
    }
    kernel, extents = one_of("mode", mode, kernels), x.shape[2:]
    one_of("padding_mode", padding_mode, dict.fromkeys(["zeros", "border", "reflection"]))
    if grid.ndim != x.ndim or grid.shape[-1] != len(extents):
        raise ShapeError(f"a grid of shape {grid.shape} does not fit the spatial axes of {x.shape}.")
    points = widened(grid).reshape(grid.shape[0], 1, dims.product(grid.shape[1:-1]), len(extents))
    # A point's first coordinate belongs to the last axis.
    choices = [
        _taps(points[..., -1 - axis], extent, kernel, padding_mode, bool(align_corners))
        for axis, extent in enumerate(extents)
    ]
    flat, terms = widened(x).reshape(*x.shape[:2], dims.product(extents)), []
    for corner in product(*choices):
        position, weight = corner[0]
        for (index, factor), extent in zip(corner[1:], extents[1:], strict=True):
            position, weight = position * extent + index, weight * factor
        terms.append(take_along_axis(flat, position, 2) * weight)
    return as_type(sum(terms[1:], terms[0]), x.dtype).reshape(*x.shape[:2], *grid.shape[1:-1])


def _taps(unit: Tensor, extent: Dim, kernel: Kernel | None, padding: str, corners: bool) -> list[tuple[Tensor, Tensor]]:
    """The indices and weights of the elements around the places `unit`, which run from -1 to 1."""

    def padded(place: Tensor) -> Tensor:
        if padding == "reflection":
            edge, period = (0, dims.maximum(2 * (extent - 1), 1)) if corners else (-0.5, 2 * extent)
            place = elementary.minimum((place - edge) % period, (edge - place) % period) + edge
        return place if padding == "zeros" else place.clip(0, extent - 1)

    place = (unit + 1) / 2 * (extent - 1) if corners else ((unit + 1) * extent - 1) / 2
    if kernel is None:
        taps = [(elementary.round(padded(place)), unit.graph.constant(1, unit.dtype))]
    else:
        place = padded(place) if kernel is LINEAR else place
        # Written from the fraction, so that the gradient on an element is that of the stretch after it.
        first, steps = floor(place), range(1 - kernel.reach, 1 + kernel.reach)
        fraction = place - first
        distances = (fraction - step if step <= 0 else step - fraction for step in steps)
        weights = (1 - distance if kernel is LINEAR else kernel.weight(distance) for distance in distances)
        taps = [(padded(first + step), weight) for step, weight in zip(steps, weights, strict=True)]
    return [
        (tap.astype("int64").clip(0, extent - 1), where((tap >= 0) & (tap < extent), weight, 0)) for tap, weight in taps
    ]
