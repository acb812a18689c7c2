"""A bias and a rounding that cuBLASLt applies as it writes a product, where no kernel of ours would follow anyway."""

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
        if not (type(product.op) is Gemm and isinstance(repeated.op, Broadcast) and takes_epilogue(product, dtype)):
            continue
        (bias,) = repeated.operands
        if bias.size == bias.shape[-1] == product.shape[1] and (rounds or widened_from(bias) is dtype):
            narrow = unconverted(bias) if widened_from(bias) is dtype else cast(bias, dtype)
            call = replace(product.op, arithmetic=replace(product.op.arithmetic, result=dtype))
            return reshape(call(*product.operands, Place()(narrow)), x.shape)
    return None


def takes_epilogue(product: Value, dtype: DataType) -> bool:
    """Whether a `Gemm` has just two matrices of `dtype` for operands, in sizes that allow an epilogue."""
    assert isinstance(product.op, Gemm)
    aligned = product.ndim == 2 and all(x.shape[-1] % ALIGNED == 0 for x in (product, *product.operands))
    return aligned and [x.dtype for x in product.operands] == [dtype, dtype] and product.op.has_terms(product)
