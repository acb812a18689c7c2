"""Convolutions and their gradients as contractions over the windows of a channels-last image."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

from ferrule.backends.cpu.contraction import contract, panel_width, sum_type
from ferrule.backends.cpu.memory import CACHE_LINE
from ferrule.backends.cpu.targets import Target
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.ir.layout import Place
from ferrule.ir.matmul import matmul, swap
from ferrule.ir.value import Value
from ferrule.ir.views import Overlay, Slice, full, inverse, move_axis, pad, reshape, transpose
from ferrule.ir.windows import Slide, Slides, Windows, fold, padded, sizes

PACKING_ROWS = 100  # Rows of a product from which it pays to pack its right operand.
MOST_PLANES = 4  # Channels of an image that is not turned channels-last.


def _grouped(x: Value, axis: int, groups: int) -> Value:
    """`x` with `axis` split into groups and their members."""
    return reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _image(x: Value, groups: int, tile: int | None = None) -> Value:
    """(batch, groups, channels, ...), as a view of memory that holds one image for each group.

    That is channels-last, except that a few channels stay in planes, which can be copied a vector at a time.
    """
    grouped, space = _grouped(x, 1, groups), range(3, x.ndim + 1)
    order = (1, 0, 2, *space) if _has_planes(grouped) else (1, 0, *space, 2)
    return transpose(Place(tile)(transpose(grouped, order)), inverse(order))


def _has_planes(image: Value) -> bool:
    return dims.at_most(image.shape[2], MOST_PLANES)


def _convolve(target: Target, image: Value, weights: Value, slides: Slides) -> Value:
    """The convolution of a grouped and padded `image` with placed `weights` (groups, *sizes, channels, filters)."""
    n = len(slides)
    a = transpose(Windows(slides)(image), (1, 0, *range(3, 3 + 2 * n), 2))
    if _has_planes(image):  # The innermost sum then runs along a row.
        a, weights = move_axis(a, -1, 2 + n), move_axis(weights, -2, 1)
    y = contract(target, a, weights, 1, 1 + n)
    y = transpose(y, (1, 0, 2 + n, *range(2, 2 + n)))
    return reshape(y, (y.shape[0], y.shape[1] * y.shape[2], *y.shape[3:]))


def lower_convolution(target: Target, x: Value, w: Value, slides: Slides, groups: int) -> Value:
    weights = transpose(_grouped(w, 0, groups), (0, *range(3, w.ndim + 1), 2, 1))
    weights = _taps(Place(panel_width(target, weights.shape[-1]))(weights), [slide.live_taps for slide in slides])
    slides = tuple(slide.trimmed() for slide in slides)
    return _convolve(target, _image(padded(x, slides), groups), weights, slides)


def _taps(weights: Value, taps: Sequence[range]) -> Value:
    """Those `taps` of `weights`, which are (groups, *sizes, channels, filters)."""
    starts, steps = (0, *(tap[0] for tap in taps), 0, 0), (1, *(tap.step for tap in taps), 1, 1)
    return Slice(starts, steps, (weights.shape[0], *map(len, taps), *weights.shape[-2:]))(weights)


def lower_weight_gradient(target: Target, x: Value, dy: Value, slides: Slides, groups: int) -> Value:
    n, whole, slides = len(slides), slides, tuple(slide.trimmed() for slide in slides)
    # Here successive terms are successive pixels, so wide ones are cut into panels.
    far = dims.bound(x.shape[1] // groups) * x.dtype.itemsize >= 2 * CACHE_LINE
    taps = Windows(slides)(_image(padded(x, slides), groups, CACHE_LINE // x.dtype.itemsize if far else None))
    a = transpose(taps, (1, *range(3 + n, 3 + 2 * n), 2, 0, *range(3, 3 + n)))
    b = transpose(_grouped(dy, 1, groups), (1, 0, *range(3, 3 + n), 2))
    # Packing `dy` pays only if many rows will use it.
    few_rows = dims.bound(dims.product(a.shape[1 : n + 2])) < PACKING_ROWS
    b = Place(None if few_rows else panel_width(target, b.shape[-1]))(b)
    live, skipped = contract(target, a, b, 1, n + 1), (slide.live_taps.start for slide in whole)
    dw = pad(live, (0, *skipped, 0, 0), (groups, *sizes(whole), *live.shape[-2:]), 0)
    dw = transpose(dw, (0, n + 2, n + 1, *range(1, n + 1)))
    return reshape(dw, (dy.shape[1], *dw.shape[2:]))


def lower_image_gradient(target: Target, dy: Value, w: Value, slides: Slides, groups: int) -> Value:
    """Places a stride apart see the same taps. So each such phase is a plain convolution of `dy` with those
    taps in reverse, and nothing is multiplied by the zeros that spreading `dy` out would bring."""
    shape = (dy.shape[0], w.shape[1] * groups, *(slide.extent for slide in slides))
    weights = transpose(_grouped(w, 0, groups), (0, *range(3, w.ndim + 1), 1, 2))
    by_axis = list(map(_phases, slides))
    dx = full(shape, 0, sum_type(dy.dtype))
    if not all(by_axis):
        return dx
    common = tuple(_enclosing([reverse for _, _, reverse in phases]) for phases in by_axis)
    source = _image(padded(dy, common), groups)
    for phases in product(*by_axis):
        starts, taps, reverse = zip(*phases, strict=True)
        skipped = (whole.before - own.before for whole, own in zip(common, reverse, strict=True))
        image = Slice((0, 0, 0, *skipped), (1,) * source.ndim, (*source.shape[:3], *(s.padded for s in reverse)))(
            source
        )
        chosen = Place(panel_width(target, weights.shape[-1]))(_taps(weights, taps))
        part = _convolve(target, image, chosen, reverse)
        dx = Overlay((0, 0, *starts), (1, 1, *(slide.stride for slide in slides)))(dx, part)
    # The phases interleave cheaply only as whole pixels.
    return dx if all(s.stride == 1 for s in slides) else move_axis(Place()(move_axis(dx, 1, -1)), -1, 1)


def _enclosing(slides: Sequence[Slide]) -> Slide:
    """A slide whose padding includes that of each of `slides`, so that they can share one padded copy."""
    before = reduce(dims.maximum, (slide.before for slide in slides))
    length = reduce(dims.maximum, (slide.padded + before - slide.before for slide in slides))
    return Slide(1, 1, 1, before, slides[0].extent, length)


def lower_narrow_image_gradient(dy: Value, w: Value, slides: Slides) -> Value:
    """Too few channels to fill a vector. So each tap's share is an image of its own, and they are summed into place."""
    n, filters = len(slides), w.shape[0]
    shares = matmul(
        swap(reshape(w, (filters, dims.product(w.shape[1:])))), reshape(dy, (*dy.shape[:2], dims.product(dy.shape[2:])))
    )
    taps_first = reshape(shares, (dy.shape[0], *w.shape[1:], *dy.shape[2:]))
    return fold(transpose(taps_first, (0, 1, *range(2 + n, 2 + 2 * n), *range(2, 2 + n))), slides)


def _phases(slide: Slide) -> Sequence[tuple[Dim, range, Slide]]:
    """For each phase that any tap reaches: its first place, its taps from last to first, and their slide."""
    phases = []
    for phase in range(slide.stride):
        taps = [tap for tap in reversed(slide.live_taps) if tap * slide.dilation % slide.stride == phase]
        first = (phase - slide.before) % slide.stride
        places = dims.ceildiv(slide.extent - first, slide.stride)
        if taps and places != 0:
            step = taps[0] - taps[1] if len(taps) > 1 else 1
            reverse = replace(
                slide,
                size=len(taps),
                stride=1,
                dilation=max(step * slide.dilation // slide.stride, 1),
                before=(taps[0] * slide.dilation - slide.before - first) // slide.stride,
                extent=slide.count,
                count=places,
            )
            phases.append((first, range(taps[0], taps[-1] - 1, -step), reverse))
    return phases
