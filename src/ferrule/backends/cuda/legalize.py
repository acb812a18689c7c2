"""Matrix products and convolutions as library calls, unless they are small."""

from dataclasses import replace

from ferrule.backends.cuda.dots import Dots
from ferrule.backends.cuda.emitter import LANES
from ferrule.backends.cuda.library import Conv, Gemm
from ferrule.backends.cuda.outers import Outers
from ferrule.backends.cuda.quantized import packed_dots
from ferrule.core import dims
from ferrule.core.dtypes import DataType
from ferrule.core.precision import Precision
from ferrule.ir.attention import Attention
from ferrule.ir.cached_attention import attend_one_by_one, cached_operands
from ferrule.ir.convolution import Convolution, Convolving, ImageGradient
from ferrule.ir.layout import Place
from ferrule.ir.matmul import MatMul, swap
from ferrule.ir.quantized_product import QuantizedMatMul
from ferrule.ir.value import Value
from ferrule.ir.views import Transpose, move_axis, reshape, squeeze
from ferrule.ir.windows import Slide, Slides, padded, unpadded

# Multiply-adds, and elements, up to which a generated kernel beats a library's: a schedule's, or the decomposition's.
SMALL_PRODUCT, SMALL_RESULT, TINY_PRODUCT = 2**26, 2**19, 2**20
WIDE = 512  # Results for each term from which lanes are better spent on columns than on the depth.
FEW_QUERIES, ATTENDING_WARPS = 128, 1024  # With more queries, products over the whole cache are faster.
UNIT = Slide(size=1, stride=1, dilation=1, before=0, extent=1, count=1)


def legalize(value: Value, precision: Precision) -> Value | None:
    match value.op:
        case MatMul() if value.dtype.is_float:
            return _matmul(value.operands[0], value.operands[1], dims.bound(value.size))
        case Attention(scale) if dims.at_most(value.shape[3], FEW_QUERIES) and (operands := cached_operands(value)):
            return attend_one_by_one(scale, operands, ATTENDING_WARPS)
        case QuantizedMatMul() as op:
            return packed_dots(op, value.operands[0], value.operands[1:])
        case Transpose(order) if order == (1, 0) and value.operands[0].op in (Gemm(True, False), Outers()):
            # The gradient of a weight that is used transposed. Swapping its factors gives the weight's own layout.
            return value.operands[0].op(*reversed(value.operands[0].operands))
        case Convolving() as op if value.dtype is DataType.FLOAT32 and not op.is_depthwise(value):
            return _convolve(op, value.operands[0], value.operands[1])
    return None


def _matmul(a: Value, b: Value, results: int) -> Value | None:
    depth = dims.bound(a.shape[-1])
    small = a.ndim == 2 and results * depth <= SMALL_PRODUCT and results <= SMALL_RESULT
    if small and isinstance(a.op, Transpose) and results >= WIDE * depth:
        return Outers()(Place()(swap(a)), Place()(b))
    if small and depth >= LANES:
        return Dots()(Place()(a), Place()(swap(b)))
    if results * depth <= TINY_PRODUCT:
        return None
    operands = a, b
    turned = [isinstance(x.op, Transpose) and x.op.order[-1] != x.ndim - 1 for x in operands]
    return Gemm(*turned)(*(Place()(swap(x) if turn else x) for x, turn in zip(operands, turned, strict=True)))


def _convolve(op: Convolving, first: Value, second: Value) -> Value:
    # cuDNN's engines want the same padding on both sides. Any other becomes part of the image.
    explicit = not all(map(_is_symmetric, op.slides))
    slides = tuple(replace(s, before=0, extent=s.padded) for s in op.slides) if explicit else op.slides
    if isinstance(op, ImageGradient):
        image = _call("image", slides, op.groups, second, first)
        return unpadded(image, op.slides) if explicit else image
    gives = "result" if isinstance(op, Convolution) else "weights"
    return _call(gives, slides, op.groups, padded(first, op.slides) if explicit else first, second)


def _is_symmetric(slide: Slide) -> bool:
    count = (slide.extent + 2 * slide.before - slide.reach) // slide.stride + 1
    return isinstance(slide.before, int) and slide.before < slide.reach and count == slide.count


def _call(gives: str, slides: Slides, groups: int, *operands: Value) -> Value:
    if len(slides) == 1:  # It has no convolution along one axis.
        flat = (reshape(x, (*x.shape[:2], 1, x.shape[2])) for x in operands)
        return squeeze(_call(gives, (UNIT, *slides), groups, *flat), [2])
    return move_axis(Conv(gives, slides, groups)(*(Place()(move_axis(x, 1, -1)) for x in operands)), -1, 1)
