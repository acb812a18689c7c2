"""GELU's tanh form and its gradient, as epilogues of cuBLASLt's products in 16 bits. Each saves a pass over memory.

The gradient of the bias stays with a kernel of ours: the epilogue that also sums it takes three times as long.
"""

from dataclasses import dataclass

from ferrule.backends.cuda.libraries.primitives import Gemm
from ferrule.backends.cuda.rules.epilogues import product_behind, with_bias
from ferrule.core import dims
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.activations import Gelu, GeluSlope
from ferrule.ir.elements import Element, Inline, Reader
from ferrule.ir.layout import Place
from ferrule.ir.parts import Bundle, parts
from ferrule.ir.products import source_of, widened
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import reshape

ARCHITECTURES = ("sm_90",)  # The library's choice of kernels for these epilogues differs by GPU. Here it is known.
LARGE = 2**22  # Elements from which a pass over them takes longer than starting it.


@dataclass(frozen=True)
class GemmThenGelu(Gemm, Bundle):
    """GELU of a product plus its bias, and that sum itself."""

    epilogue = "gelu"
    infer = Bundle.infer

    def result_types(self, *operands: TensorType) -> list[TensorType]:
        return [self.product_type(*operands)] * 2


@dataclass(frozen=True)
class GemmTimesSlope(Gemm):
    """A product times GELU's slope at a third operand."""

    epilogue = "gelu_gradient"


@dataclass(frozen=True)
class _SlopeAt(Inline):
    """The first operand, which is GELU's slope at the second. It shows that to the product that it will meet."""

    def infer(self, slope: TensorType, x: TensorType) -> TensorType:
        return slope

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        return read(y.operands[0], index)


def in_epilogue(value: Value, dtype: DataType) -> Value | None:
    """`value`, if it is part of a GELU between products whose operands have the type `dtype`."""
    match value.op, value.operands:
        case Gelu(tanh=True) | GeluSlope(tanh=True) as op, [x] if dims.bound(x.size) >= LARGE:
            if x.dtype is DataType.FLOAT32 and (biased := with_bias(x, dtype, rounds=True)):
                call = source_of(biased)
                results = parts(GemmThenGelu(**vars(call.op))(*call.operands))
                after, before = (widened(reshape(result, x.shape)) for result in results)
                return after if isinstance(op, Gelu) else _SlopeAt()(op.formula(before), results[1])
        case each.multiply, [dy, Value(op=_SlopeAt()) as slope] | [Value(op=_SlopeAt()) as slope, dy]:
            return _times_slope(dy, slope.operands[1])
    return None


def _times_slope(dy: Value, x: Value) -> Value | None:
    product = product_behind(dy, x.dtype, rounded=True)
    if product and product.type == x.type:
        return widened(reshape(GemmTimesSlope(**vars(product.op))(*product.operands, Place()(x)), dy.shape))
    return None
