"""A bias and a rounding that cuBLASLt applies as it writes a product, where no kernel of ours would follow anyway."""

from dataclasses import replace

from ferrule.backends.cuda.libraries.primitives import ALIGNED, Gemm
from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import Cast, cast
from ferrule.ir.layout import Place
from ferrule.ir.products import unconverted
from ferrule.ir.value import Value
from ferrule.ir.views import Broadcast, Reshape, reshape
from ferrule.passes.precision import widened_from


def with_bias(x: Value, dtype: DataType, *, rounds: bool = False) -> Value | None:
    """`x` in the 16-bit `dtype` from one call, if it is a product of such matrices plus a number for each column.

    The library wants the bias in `dtype` too, and rounds the sum once. Unless that is what `x` means anyway, the caller
    must allow it with `rounds`.
    """
    for term, repeated in (x.operands, x.operands[::-1]) if x.op is each.add else ():
        product = product_behind(term, dtype, rounded=rounds)
        if not (product and isinstance(product.op, Gemm) and isinstance(repeated.op, Broadcast)):
            continue
        (bias,) = repeated.operands
        if bias.size == bias.shape[-1] == product.shape[1] and (rounds or widened_from(bias) is dtype):
            narrow = unconverted(bias) if widened_from(bias) is dtype else cast(bias, dtype)
            call = replace(product.op, arithmetic=replace(product.op.arithmetic, result=dtype))
            return reshape(call(*product.operands, Place()(narrow)), x.shape)
    return None


def product_behind(x: Value, dtype: DataType, *, rounded: bool) -> Value | None:
    """The `Gemm` that `x` reshapes, or widens too if it may be `rounded`, provided that it can take an epilogue: it has
    just two matrices of `dtype` for operands, and aligned rows."""
    while isinstance(x.op, Reshape) or (rounded and x.op == Cast(DataType.FLOAT32)):
        (x,) = x.operands
    if type(x.op) is not Gemm or x.ndim != 2 or [factor.dtype for factor in x.operands] != [dtype, dtype]:
        return None
    return x if all(matrix.shape[-1] % ALIGNED == 0 for matrix in (x, *x.operands)) and x.op.has_terms(x) else None
