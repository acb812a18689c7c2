"""Padding, which may also crop."""

from collections.abc import Sequence

from ferrule.core import dims
from ferrule.core.arguments import axes_of
from ferrule.core.dims import Dim
from ferrule.core.errors import ShapeError
from ferrule.graph.functions.elementary import minimum, where
from ferrule.graph.functions.padding import pad
from ferrule.graph.functions.shaping import ones_like
from ferrule.graph.functions.taking import take
from ferrule.graph.tensor import Tensor
from ferrule.onnx.operators.registry import Call, Ints, one_of, operator


@operator("Pad")
def _pad_by_attributes(call: Call, x: Tensor, *, pads: Ints, mode: str = "constant", value: float = 0.0) -> Tensor:
    return _padded(call, x, pads, call.constant(value, x.dtype), None, mode)


@operator("Pad", since=11)
def _pad(
    call: Call,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    return _padded(call, x, call.sizes(pads, "the pads"), value, call.axes(axes), mode)


def _padded(call: Call, x: Tensor, pads: Sequence[Dim], value: Tensor | None, axes: Ints | None, mode: str) -> Tensor:
    positions = axes_of(axes, x.ndim)
    if len(pads) != 2 * len(positions):
        raise ShapeError(f"the pads are {pads}, but must be two for each of {len(positions)} axes.")
    sides = dict(zip(positions, zip(pads, pads[len(positions) :], strict=False), strict=True))
    pairs = [sides.get(axis, (0, 0)) for axis in range(x.ndim)]
    widths = [(dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in pairs]
    if mode == "constant":
        return _cropped(_filled(call, x, widths, value), pairs) if x.ndim else x
    x = _cropped(x, pairs)
    source = one_of("mode", mode, {"constant": _edge, "edge": _edge, "reflect": _reflected, "wrap": _wrapped})
    for axis, (before, after) in enumerate(widths):
        extent = x.shape[axis]
        if (before, after) == (0, 0):
            continue
        if mode == "reflect" and not any(dims.at_most(extent, side) for side in (before, after)):
            x = pad(x, [(before, after) if number == axis else (0, 0) for number in range(x.ndim)], "reflect")
        else:
            x = take(x, source(call.graph.arange(before + extent + after) - before, extent), axis)
    return x


def _cropped(x: Tensor, pads: Sequence[tuple[Dim, Dim]]) -> Tensor:
    """`x` without what the negative ones among `pads` take away."""
    cuts = [(-dims.minimum(before, 0), -dims.minimum(after, 0)) for before, after in pads]
    if any(dims.at_most(extent + 1, sum(cut)) for cut, extent in zip(cuts, x.shape, strict=True)):
        raise ShapeError(f"the pads {pads} take away more than shape {x.shape} has.")
    kept = tuple(slice(before, extent - after) for (before, after), extent in zip(cuts, x.shape, strict=True))
    return x[kept] if any(map(any, cuts)) else x


def _filled(call: Call, x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: Tensor | None) -> Tensor:
    if value is None or value.size == 0:
        return pad(x, widths)
    if value in call.importer.folder.constants and call.importer.folder.constants[value].dtype != object:
        return pad(x, widths, constant_values=call.number(value, "the value"))
    return where(pad(ones_like(x, "bool"), widths), pad(x, widths), value.reshape(()))


def _edge(places: Tensor, extent: Dim) -> Tensor:
    return places.clip(0, extent - 1)


def _wrapped(places: Tensor, extent: Dim) -> Tensor:
    return places % extent


def _reflected(places: Tensor, extent: Dim) -> Tensor:
    period = dims.maximum(2 * (extent - 1), 1)
    return minimum(places % period, -places % period)
