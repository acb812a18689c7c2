"""Choosing which of the CPU's schedules computes a matrix product or a convolution."""

from ferrule.backends.cpu.convolutions import (
    lower_convolution,
    lower_image_gradient,
    lower_narrow_image_gradient,
    lower_weight_gradient,
)
from ferrule.backends.cpu.matrices import lower_matmul
from ferrule.backends.cpu.pairs import paired_operands
from ferrule.backends.cpu.quantized import packed_product
from ferrule.backends.cpu.targets import Target
from ferrule.backends.cpu.unpacking import unpacking_product
from ferrule.backends.cpu.winograd.choice import in_patches
from ferrule.core import dims
from ferrule.core.dtypes import DataType
from ferrule.ir.convolution import Convolution, Convolving, ImageGradient, WeightGradient
from ferrule.ir.matmul import MatMul
from ferrule.ir.products import Product, codes_behind, widened
from ferrule.ir.quantized_product import QuantizedMatMul
from ferrule.ir.value import Value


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
        return lower_narrow_image_gradient(first, second, op.slides)
    if target.multiplies_pairs and value.operands[0].dtype is DataType.BFLOAT16:
        first, second = paired_operands(op, *value.operands)
    winograd &= codes_behind(second) is None  # Sums of integers must stay exact.
    if winograd and isinstance(op, Convolving) and (result := in_patches(target, op, first, second)):
        return result
    match op:
        case MatMul():
            return lower_matmul(target, first, second)
        case Convolution(slides, groups):
            return lower_convolution(target, first, second, slides, groups)
        case WeightGradient(slides, groups):
            return lower_weight_gradient(target, first, second, slides, groups)
        case ImageGradient(slides, groups):
            return lower_image_gradient(target, first, second, slides, groups)
    return None
