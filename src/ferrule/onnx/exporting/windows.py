"""Sliding windows, and pooling."""

from typing import Any

from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType, Number, limits
from ferrule.ir.elementwise import cast
from ferrule.ir.indexing import scatter_add
from ferrule.ir.joining import with_length
from ferrule.ir.leaves import Iota
from ferrule.ir.pooling import MaxPool
from ferrule.ir.value import Value
from ferrule.ir.views import move_axis, pad, reshape
from ferrule.ir.windows import Fold, Slide, Slides, Windows, sizes
from ferrule.onnx.exporting.indexing import taken
from ferrule.onnx.exporting.operators import operator, shaped
from ferrule.onnx.exporting.translation import rule


def sliding_attributes(slides: Slides) -> dict[str, Any]:
    return {
        "kernel_shape": sizes(slides),
        "strides": [slide.stride for slide in slides],
        "dilations": [slide.dilation for slide in slides],
    }


def _padding_after(slide: Slide) -> Dim | None:
    """A fixed padding after the axis that gives the slide's count of windows at any length, if there is one."""
    if not isinstance(slide.before, int):
        return None
    needed = (slide.count - 1) * slide.stride + slide.reach - slide.before - slide.extent
    # What is needed repeats with the stride, so a few lengths show the most.
    names = [symbol.name for symbol in dims.symbols_of(needed)]
    most = max(dims.evaluate(needed, dict.fromkeys(names, 2**20 + n)) for n in range(slide.stride))
    for after in (slide.before, max(most, 0)):
        if (slide.extent + slide.before + after - slide.reach) // slide.stride + 1 == slide.count:
            return after
    return None


def geometry(x: Value, slides: Slides, fill: Number = 0, *, pooling: bool = False) -> tuple[Value, dict[str, Any]]:
    """The operand and the attributes of an operator that slides over `x`.

    Padding that depends on a named axis, or that fills a whole `pooling` window, is done beforehand.
    """
    pads = [slide.before for slide in slides] + [_padding_after(slide) for slide in slides]
    widths = zip(pads, slides * 2, strict=True)
    if all(isinstance(width, int) and not (pooling and width >= slide.size) for width, slide in widths):
        return x, sliding_attributes(slides) | {"pads": pads}
    lengths = ((slide.count - 1) * slide.stride + slide.reach for slide in slides)
    padded = pad(x, (0, 0, *(slide.before for slide in slides)), (*x.shape[:2], *lengths), fill)
    return padded, sliding_attributes(slides)


@rule(MaxPool)
def _max_pool(op: MaxPool, y: Value, x: Value) -> Value | None:
    if not x.dtype.is_float or x.ndim != len(op.slides) + 2:
        return None
    x = cast(x, DataType.FLOAT32) if x.dtype is DataType.BFLOAT16 else x
    x, attributes = geometry(x, op.slides, limits(x.dtype)[0], pooling=True)
    return cast(operator("MaxPool", shaped(x, y.shape), x, **attributes), y.dtype)


def _places(slide: Slide) -> Value:
    """(count, size): where each tap of each window lies on the padded axis."""
    starts = reshape(Iota(slide.count, DataType.INT64)(), (slide.count, 1)) * slide.stride
    return starts + Iota(slide.size, DataType.INT64)() * slide.dilation


@rule(Windows)
def _windows(op: Windows, y: Value, x: Value) -> Value:
    for axis, slide in enumerate(op.slides, x.ndim - len(op.slides)):
        x = move_axis(taken(x, _places(slide), axis), axis + 1, -1)
    return x


@rule(Fold)
def _fold(op: Fold, y: Value, x: Value) -> Value:
    for axis, slide in reversed(list(enumerate(op.slides, y.ndim - len(op.slides)))):
        length = slide.count * slide.size
        terms = reshape(move_axis(x, -1, axis + 1), with_length(x.shape[:-1], axis, length))
        places = reshape(_places(slide), with_length((1,) * terms.ndim, axis, length))
        x = scatter_add(places, terms, axis, slide.padded)
    return x
