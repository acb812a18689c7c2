"""Matrix products and convolutions as library calls, unless they are small."""

from collections.abc import Sequence
from dataclasses import replace

from ferrule.backends.cuda.attention import fused_attention
from ferrule.backends.cuda.dots import Dots
from ferrule.backends.cuda.emitter import LANES
from ferrule.backends.cuda.halves import for_halves
from ferrule.backends.cuda.library import Arithmetic, Conv, Gemm
from ferrule.backends.cuda.outers import Outers
from ferrule.backends.cuda.quantized import packed_dots
from ferrule.backends.cuda.stems import fold_strides
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType, working_type
from ferrule.core.precision import Precision
from ferrule.core.settings import Optimization
from ferrule.ir.attention import Attention
from ferrule.ir.cached_attention import attend_one_by_one, cached_operands
from ferrule.ir.composite import GradientOf
from ferrule.ir.convolution import Convolution, Convolving, ImageGradient, WeightGradient
from ferrule.ir.elementwise import cast
from ferrule.ir.layout import Place
from ferrule.ir.matmul import MatMul, swap
from ferrule.ir.products import unconverted, widened
from ferrule.ir.quantized_product import QuantizedMatMul
from ferrule.ir.reductions import total
from ferrule.ir.value import Value
from ferrule.ir.views import Transpose, move_axis, reshape, squeeze
from ferrule.ir.windows import Slide, padded, unpadded
from ferrule.passes.precision import NARROW_TYPES

# Multiply-adds, and elements, up to which a generated kernel beats a library's: a schedule's, or the decomposition's.
SMALL_PRODUCT, SMALL_RESULT, TINY_PRODUCT = 2**26, 2**19, 2**20
SMALL_NARROW_PRODUCT = 2**22  # The first of those where the library would use tensor cores.
FEW_ROWS = 8  # Up to this many, a product is bound by reading its right operand, and tensor cores gain nothing.
ALIGNED = 8  # 16-bit channels that fill the 16 bytes which tensor cores load at a time.
WIDE = 512  # Results for each term from which lanes are better spent on columns than on the depth.
FEW_QUERIES, ATTENDING_WARPS = 128, 1024  # With more queries, products over the whole cache are faster.
UNIT = Slide(size=1, stride=1, dilation=1, before=0, extent=1, count=1)


def legalize(value: Value, precision: Precision, disabled: frozenset[Optimization]) -> Value | None:
    races = Optimization.RACES not in disabled
    match value.op:
        case MatMul() if value.dtype.is_float:
            return _matmul(value, precision, races)
        case Attention(scale) if dims.at_most(value.shape[3], FEW_QUERIES) and (operands := cached_operands(value)):
            return attend_one_by_one(scale, operands, ATTENDING_WARPS)
        case Attention() | GradientOf(Attention()):
            return fused_attention(value, precision, races)
        case QuantizedMatMul() as op:
            return packed_dots(op, value.operands[0], value.operands[1:])
        case Transpose((1, 0)):
            return _transposed(value.operands[0])
        case Convolving() as op if working_type(value.dtype) is DataType.FLOAT32 and not op.is_depthwise(value):
            simpler = _pointwise(op, value) or fold_strides(op, value)
            return simpler or cast(_convolve(op, *_for_cudnn(op, value, precision, races)), value.dtype)
    return for_halves(value, precision)


def _transposed(y: Value) -> Value | None:
    """The gradient of a weight that is used transposed. Swapping its factors gives the weight's own layout."""
    match y.op:
        case Gemm(True, False) | Outers():
            return y.op(*reversed(y.operands))
    return None


def _for_library(y: Value, precision: Precision, races: bool) -> tuple[Arithmetic, Sequence[Value]]:
    """Tensor cores round to TF32 as they read, so a library takes such operands as they were."""
    tf32 = precision is Precision.TF32 and y.operands[0].dtype is DataType.FLOAT32
    return Arithmetic(y.dtype, tf32, races), [unconverted(x) if tf32 else x for x in y.operands]


def _for_cudnn(op: Convolving, y: Value, precision: Precision, races: bool) -> tuple[Arithmetic, Sequence[Value]]:
    """Few of its engines give float32 from 16-bit operands, and those for a weight's gradient are slow. So a large
    such gradient is rounded. For the rest TF32 serves, which holds any 16-bit float exactly."""
    aligned = op.groups == 1 and all(x.shape[1] % ALIGNED == 0 for x in (y, y.operands[0]))
    if y.dtype is y.operands[0].dtype or (aligned and not isinstance(op, WeightGradient)):
        return _for_library(y, precision, races)
    if isinstance(op, WeightGradient) and precision in NARROW_TYPES and dims.bound(y.size * _terms(y)) > SMALL_PRODUCT:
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


def _matmul(y: Value, precision: Precision, races: bool) -> Value | None:
    a, b = y.operands
    arithmetic, operands = _for_library(y, precision, races)
    results, depth = dims.bound(y.size), dims.bound(a.shape[-1])
    if a.ndim == 2 and a.shape[0] == 1 and depth >= LANES and not dims.is_open(b.size):
        return _one_row(a, b) if y.dtype is working_type(y.dtype) else None
    on_tensor_cores = arithmetic.tf32 or (a.dtype.itemsize == 2 and dims.bound(a.shape[-2]) > FEW_ROWS)
    most = SMALL_NARROW_PRODUCT if on_tensor_cores else SMALL_PRODUCT
    small = a.ndim == 2 and results * depth <= most and results <= SMALL_RESULT
    outer = small and isinstance(a.op, Transpose) and results >= WIDE * depth
    if outer or (small and depth >= LANES):
        if y.dtype is not working_type(y.dtype):
            return None  # Its decomposition is the product that does not round, and a cast for the epilogue.
        return Outers()(Place()(swap(a)), Place()(b)) if outer else Dots()(Place()(a), Place()(swap(b)))
    if results * depth <= TINY_PRODUCT:
        return None
    turned = [isinstance(x.op, Transpose) and x.op.order[-1] != x.ndim - 1 for x in operands]
    placed = (Place()(swap(x) if turn else x) for x, turn in zip(operands, turned, strict=True))
    return Gemm(turned[0], turned[1], arithmetic)(*placed)


def _one_row(a: Value, b: Value) -> Value:
    """Plain sums over `b` as it lies, which fuse with their neighbours."""
    if isinstance(b.op, Transpose):
        return reshape(total(widened(Place()(a)) * widened(Place()(swap(b))), [1]), (1, b.shape[1]))
    return total(widened(swap(Place()(a))) * widened(Place()(b)), [0])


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
