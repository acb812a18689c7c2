"""Work that cuBLASLt does as it writes a product.

That is only a bias and a rounding, and only where no kernel of ours would follow anyway. Its GELU is the tanh form
alone, and the epilogues for gradients take longer than a kernel that also sums the bias's gradient.
"""

from dataclasses import replace

from ferrule.backends.cuda.libraries.primitives import Gemm
from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import Cast, cast
from ferrule.ir.layout import Place
from ferrule.ir.products import unconverted
from ferrule.ir.value import Value
from ferrule.ir.views import Broadcast, Reshape, reshape
from ferrule.passes.precision import widened_from

ALIGNED = 8  # Elements of each row, for the kernels that have epilogues.


def with_bias(x: Value, dtype: DataType, *, rounds: bool = False) -> Value | None:
    """`x` in the 16-bit `dtype` from one call, if it is a product of such matrices plus a number for each column.

    The library wants the bias in `dtype` too, and rounds the sum once. Unless that is what `x` means anyway, the caller
    must allow it with `rounds`.
    """
    for product, repeated in (x.operands, x.operands[::-1]) if x.op is each.add else ():
        while isinstance(product.op, Reshape) or (rounds and product.op == Cast(DataType.FLOAT32)):
            (product,) = product.operands
        if not (isinstance(product.op, Gemm) and isinstance(repeated.op, Broadcast) and product.ndim == 2):
            continue
        (bias,), columns = repeated.operands, product.shape[1]
        factors = [factor.dtype is dtype and factor.shape[1] % ALIGNED == 0 for factor in product.operands]
        fits = factors == [True, True] and columns % ALIGNED == 0 and bias.size == bias.shape[-1] == columns
        if fits and (rounds or widened_from(bias) is dtype) and product.op.has_terms(product):
            narrow = unconverted(bias) if widened_from(bias) is dtype else cast(bias, dtype)
            call = replace(product.op, arithmetic=replace(product.op.arithmetic, result=dtype))
            return reshape(call(*product.operands, Place()(narrow)), x.shape)
    return None
