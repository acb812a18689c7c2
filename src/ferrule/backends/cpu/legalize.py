"""Matrix products and convolutions as contractions over views of channels-last and packed tensors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

from ferrule.backends.cpu.contraction import contract, panel_width, sum_type
from ferrule.backends.cpu.memory import CACHE_LINE
from ferrule.backends.cpu.pairs import paired_operands
from ferrule.backends.cpu.quantized import packed_product
from ferrule.backends.cpu.targets import Target
from ferrule.backends.cpu.unpacking import unpacking_product
from ferrule.backends.cpu.winograd.choice import in_patches
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.ir.convolution import Convolution, Convolving, ImageGradient, WeightGradient
from ferrule.ir.groups import index_symbols
from ferrule.ir.layout import Place
from ferrule.ir.matmul import MatMul, matmul, swap
from ferrule.ir.products import Product, codes_behind, widened
from ferrule.ir.quantized_product import QuantizedMatMul
from ferrule.ir.value import Value, rebuild
from ferrule.ir.views import (
    Broadcast,
    Identity,
    Overlay,
    Reshape,
    Slice,
    Transpose,
    View,
    broadcast,
    full,
    inverse,
    move_axis,
    pad,
    reshape,
    transpose,
)
from ferrule.ir.windows import Slide, Slides, Windows, fold, padded, sizes

ROW_PANEL = 24  # Rows of a packed left operand. Tiles of 4, 6 and 8 rows never straddle two panels.
PACKING_ROWS = 100  # Rows of a product from which it pays to pack its right operand.
MOST_PLANES = 4
REARRANGING = (Identity, Reshape, Transpose)
NEAR = 256  # Bytes between successive terms that the prefetcher and the cache's sets still cope with.


def legalize(value: Value, target: Target, *, winograd: bool) -> Value | None:
    if isinstance(value.op, QuantizedMatMul) and value.dtype is DataType.FLOAT32:
        a, *parts = value.operands
        return packed_product(target, value.op, a, parts) or unpacking_product(target, value.op, a, parts)
    op = value.op
    if not (isinstance(op, Product) and value.dtype.is_float) or op.rounds:
        return None
    if isinstance(op, Convolving) and op.is_depthwise(value):
        return None
    first, second = map(widened, value.operands)
    if isinstance(op, ImageGradient) and op.groups == 1 and 2 * dims.bound(value.shape[1]) <= target.lanes:
        return _narrow_image_gradient(first, second, op.slides)
    if target.multiplies_pairs and value.operands[0].dtype is DataType.BFLOAT16:
        first, second = paired_operands(op, *value.operands)
    winograd &= codes_behind(second) is None  # Sums of integers must stay exact.
    if winograd and isinstance(op, Convolving) and (result := in_patches(target, op, first, second)):
        return result
    match op:
        case MatMul():
            return _matmul(target, first, second)
        case Convolution(slides, groups):
            return _convolution(target, first, second, slides, groups)
        case WeightGradient(slides, groups):
            return _weight_gradient(target, first, second, slides, groups)
        case ImageGradient(slides, groups):
            return _image_gradient(target, first, second, slides, groups)
    return None


def _panels(target: Target, b: Value) -> Value:
    """`b` with adjacent columns, and successive rows near each other."""
    if dims.bound(b.shape[-1]) * b.dtype.itemsize <= NEAR and not isinstance(b.op, Transpose):
        return Place()(b)
    return _in_rows(b, panel_width(target, b.shape[-1]))


def _in_rows(x: Value, tile: int | None = None) -> Value:
    """`x` with adjacent columns, in panels if there is a `tile`.

    The rows of a batch of matrices are often runs of longer ones, as the heads of attention are. They are then read
    where they lie, and the layout goes to the tensor that has the longer rows.
    """
    *_, row, column = at = index_symbols(x.shape)
    base = holder = x
    while x.ndim > 2 and x.shape[-1] != 1 and type(base.op) in REARRANGING and isinstance(base.op, View):
        at = base.op.source(at, base.operands[0].type)
        (base,) = base.operands
        start = at[-1] - column
        is_run = not any(dims.as_symbol(column) in dims.symbols_of(place) for place in (*at[:-1], start))
        if is_run and start != 0 and start % (tile or 1) == 0 and dims.as_symbol(row) not in dims.symbols_of(start):
            holder = base
    return rebuild([x], {holder: Place(tile)(holder)})[0]


def _matmul(target: Target, a: Value, b: Value) -> Value:
    return contract(target, _left(a), _right(target, b), a.ndim - 2, 1)


def _left(a: Value) -> Value:
    if isinstance(a.op, Broadcast) and a.shape[-2:] == a.operands[0].shape[-2:]:
        return broadcast(_left(a.operands[0]), a.shape)
    if isinstance(a.op, Transpose) and a.op.order[-1] != a.ndim - 1:
        far = dims.bound(a.shape[-2]) * a.dtype.itemsize > NEAR
        return swap(Place(ROW_PANEL if far else None)(swap(a)))
    return _in_rows(a)


def _right(target: Target, b: Value) -> Value:
    if isinstance(b.op, Broadcast) and b.shape[-2:] == b.operands[0].shape[-2:]:
        return broadcast(_right(target, b.operands[0]), b.shape)
    return _panels(target, b)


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


def _convolution(target: Target, x: Value, w: Value, slides: Slides, groups: int) -> Value:
    weights = transpose(_grouped(w, 0, groups), (0, *range(3, w.ndim + 1), 2, 1))
    weights = _taps(Place(panel_width(target, weights.shape[-1]))(weights), [slide.live_taps for slide in slides])
    slides = tuple(slide.trimmed() for slide in slides)
    return _convolve(target, _image(padded(x, slides), groups), weights, slides)


def _taps(weights: Value, taps: Sequence[range]) -> Value:
    """Those `taps` of `weights`, which are (groups, *sizes, channels, filters)."""
    starts, steps = (0, *(tap[0] for tap in taps), 0, 0), (1, *(tap.step for tap in taps), 1, 1)
    return Slice(starts, steps, (weights.shape[0], *map(len, taps), *weights.shape[-2:]))(weights)


def _weight_gradient(target: Target, x: Value, dy: Value, slides: Slides, groups: int) -> Value:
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


def _image_gradient(target: Target, dy: Value, w: Value, slides: Slides, groups: int) -> Value:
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


def _narrow_image_gradient(dy: Value, w: Value, slides: Slides) -> Value:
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
