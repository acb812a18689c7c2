"""Matrix products as calls of cuBLASLt, unless they are small."""

from collections.abc import Sequence

from ferrule.backends.cuda.dots import Dots
from ferrule.backends.cuda.emitter import LANES
from ferrule.backends.cuda.libraries.primitives import Arithmetic, Gemm
from ferrule.backends.cuda.outers import Outers
from ferrule.core import dims
from ferrule.core.dtypes import DataType, working_type
from ferrule.core.precision import Precision
from ferrule.ir.layout import Place
from ferrule.ir.matmul import swap
from ferrule.ir.products import unconverted, widened
from ferrule.ir.reductions import total
from ferrule.ir.value import Value
from ferrule.ir.views import Transpose, reshape

# Multiply-adds, and elements, up to which a generated kernel beats a library's: a schedule's, or the decomposition's.
SMALL_PRODUCT, SMALL_RESULT, TINY_PRODUCT = 2**26, 2**19, 2**20
SMALL_NARROW_PRODUCT = 2**22  # The first of those where the library would use tensor cores.
FEW_ROWS = 8  # Up to this many, a product is bound by reading its right operand, and tensor cores gain nothing.
WIDE = 512  # Results for each term from which lanes are better spent on columns than on the depth.


def product(y: Value, precision: Precision, races: bool) -> Value | None:
    a, b = y.operands
    arithmetic, operands = for_library(y, precision, races)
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


def transposed_product(y: Value) -> Value | None:
    """The gradient of a weight that is used transposed. Swapping its factors gives the weight's own layout."""
    match y.op:
        case Gemm(True, False) | Outers() if len(y.operands) == 2:
            return y.op(*reversed(y.operands))
    return None


def for_library(y: Value, precision: Precision, races: bool) -> tuple[Arithmetic, Sequence[Value]]:
    """Tensor cores round to TF32 as they read, so a library takes such operands as they were."""
    tf32 = precision is Precision.TF32 and y.operands[0].dtype is DataType.FLOAT32
    return Arithmetic(y.dtype, tf32, races), [unconverted(x) if tf32 else x for x in y.operands]
