"""Convolutions and their gradients as calls of cuDNN."""

from collections.abc import Sequence
from dataclasses import replace

from ferrule.backends.cuda.libraries.primitives import ALIGNED, Arithmetic, Conv
from ferrule.backends.cuda.rules.products import for_library
from ferrule.backends.cuda.rules.stems import fold_strides
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.precision import Precision
from ferrule.ir.convolution import Convolution, Convolving, ImageGradient, WeightGradient
from ferrule.ir.elementwise import cast
from ferrule.ir.layout import Place
from ferrule.ir.matmul import MatMul, swap
from ferrule.ir.products import widened
from ferrule.ir.value import Value
from ferrule.ir.views import move_axis, reshape, squeeze
from ferrule.ir.windows import Slide, padded, unpadded
from ferrule.passes.precision import NARROW_TYPES

SMALL_GRADIENT = 2**26  # Multiply-adds up to which a weight's gradient is not worth rounding.
UNIT = Slide(size=1, stride=1, dilation=1, before=0, extent=1, count=1)


def convolution(op: Convolving, y: Value, precision: Precision, races: bool) -> Value:
    return (
        _pointwise(op, y) or fold_strides(op, y) or cast(_convolve(op, *_for_cudnn(op, y, precision, races)), y.dtype)
    )


def _for_cudnn(op: Convolving, y: Value, precision: Precision, races: bool) -> tuple[Arithmetic, Sequence[Value]]:
    """Few of its engines give float32 from 16-bit operands, and those for a weight's gradient are slow. So a large
    such gradient is rounded. For the rest TF32 serves, which holds any 16-bit float exactly."""
    aligned = op.groups == 1 and all(x.shape[1] % ALIGNED == 0 for x in (y, y.operands[0]))
    if y.dtype is y.operands[0].dtype or (aligned and not isinstance(op, WeightGradient)):
        return for_library(y, precision, races)
    if isinstance(op, WeightGradient) and precision in NARROW_TYPES and dims.bound(y.size * _terms(y)) > SMALL_GRADIENT:
        return Arithmetic(y.operands[0].dtype, tf32=False, races=races), y.operands
    return Arithmetic(y.dtype, tf32=True, races=races), list(map(widened, y.operands))


def _terms(gradient: Value) -> Dim:
    """Of each element of a convolution's weight gradient."""
    dy = gradient.operands[1]
    return dy.shape[0] * dims.product(dy.shape[2:])


def _pointwise(op: Convolving, y: Value) -> Value | None:
    """The gradient of a 16-bit weight whose window is one pixel, as a product of matrices, which gives float32."""
    unit = all((s.size, s.stride, s.before, s.count) == (1, 1, 0, s.extent) for s in op.slides)
    if not (isinstance(op, WeightGradient) and unit and op.groups == 1 and y.operands[0].dtype.itemsize == 2):
        return None
    x, dy = (reshape(Place()(move_axis(x, 1, -1)), (_terms(y), x.shape[1])) for x in y.operands)
    return reshape(MatMul(rounds=op.rounds)(swap(dy), x), y.shape)


def _convolve(op: Convolving, arithmetic: Arithmetic, operands: Sequence[Value]) -> Value:
    # cuDNN's engines want the same padding on both sides. Any other becomes part of the image.
    explicit = not all(map(_is_symmetric, op.slides))
    slides = tuple(replace(s, before=0, extent=s.padded) for s in op.slides) if explicit else op.slides
    first, second = operands
    if isinstance(op, ImageGradient):
        image = _call(Conv("image", slides, op.groups, arithmetic), second, first)
        return unpadded(image, op.slides) if explicit else image
    call = Conv("result" if isinstance(op, Convolution) else "weights", slides, op.groups, arithmetic)
    return _call(call, padded(first, op.slides) if explicit else first, second)


def _is_symmetric(slide: Slide) -> bool:
    count = (slide.extent + 2 * slide.before - slide.reach) // slide.stride + 1
    return isinstance(slide.before, int) and slide.before < slide.reach and count == slide.count


def _call(call: Conv, *operands: Value) -> Value:
    if len(call.slides) == 1:  # It has no convolution along one axis.
        flat = (reshape(x, (*x.shape[:2], 1, x.shape[2])) for x in operands)
        return squeeze(_call(replace(call, slides=(UNIT, *call.slides)), *flat), [2])
    return move_axis(call(*(Place()(move_axis(x, 1, -1)) for x in operands)), -1, 1)
