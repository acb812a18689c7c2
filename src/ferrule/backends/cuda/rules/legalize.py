"""Which rule each primitive meets."""

from ferrule.backends.cuda.quantized import packed_dots
from ferrule.backends.cuda.rules import gelu
from ferrule.backends.cuda.rules.attention import fused_attention
from ferrule.backends.cuda.rules.convolution import convolution
from ferrule.backends.cuda.rules.halves import for_halves
from ferrule.backends.cuda.rules.products import product, transposed_product
from ferrule.core import dims
from ferrule.core.dtypes import DataType, working_type
from ferrule.core.precision import Precision
from ferrule.core.settings import Optimization
from ferrule.ir.attention import Attention
from ferrule.ir.cached_attention import attend_one_by_one, cached_operands
from ferrule.ir.composite import GradientOf
from ferrule.ir.convolution import Convolving
from ferrule.ir.matmul import MatMul
from ferrule.ir.quantized_product import QuantizedMatMul
from ferrule.ir.value import Value
from ferrule.ir.views import Transpose
from ferrule.passes.precision import NARROW_TYPES

FEW_QUERIES, ATTENDING_WARPS = 128, 1024  # With more queries, products over the whole cache are faster.


def legalize(value: Value, architecture: str, precision: Precision, disabled: frozenset[Optimization]) -> Value | None:
    races, narrow = Optimization.RACES not in disabled, NARROW_TYPES.get(precision)
    if narrow and architecture in gelu.ARCHITECTURES and (fused := gelu.in_epilogue(value, narrow)):
        return fused
    match value.op:
        case MatMul() if value.dtype.is_float:
            return product(value, precision, races)
        case Attention(scale) if dims.at_most(value.shape[3], FEW_QUERIES) and (operands := cached_operands(value)):
            return attend_one_by_one(scale, operands, ATTENDING_WARPS)
        case Attention() | GradientOf(Attention()):
            return fused_attention(value, precision, races)
        case QuantizedMatMul() as op:
            return packed_dots(op, value.operands[0], value.operands[1:])
        case Transpose((1, 0)):
            return transposed_product(value.operands[0])
        case Convolving() as op if working_type(value.dtype) is DataType.FLOAT32 and not op.is_depthwise(value):
            return convolution(op, value, precision, races)
    return for_halves(value, precision)
