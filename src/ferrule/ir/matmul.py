"""Matrix products."""

from dataclasses import dataclass, replace

import numpy as np

from ferrule.core import dims
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType, HostArray, promote, working_type
from ferrule.core.errors import DataTypeError, ShapeError
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import cast
from ferrule.ir.products import Product
from ferrule.ir.reductions import total
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import assume_shape, broadcast, common_shape, move_axis, reshape, squeeze


@dataclass(frozen=True)
class MatMul(Product):
    """(..., m, k) times (..., k, n), with the same leading axes on both sides."""

    def result_shape(self, a: Shape, b: Shape) -> Shape:
        return (*a[:-1], b[-1])

    def reference(self, a: HostArray, b: HostArray) -> HostArray:
        return np.asarray(a @ b)

    def multiply(self, a: Value, b: Value) -> Value:
        terms = reshape(a, (*a.shape, 1)) * reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        return squeeze(total(terms, [a.ndim - 1]), [a.ndim - 1])

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value | None, ...]:
        return self(dy, swap(b)), self(swap(a), dy)


@dataclass(frozen=True)
class Gram(Composite):
    """The products of all pairs of rows of (..., m, k). They are symmetric, so the gradient takes just one product."""

    def infer(self, x: TensorType) -> TensorType:
        return replace(x, shape=(*x.shape[:-1], x.shape[-2]))

    def decompose(self, x: Value) -> Value:
        return MatMul()(x, swap(x))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (MatMul()(dy + swap(dy), x),)


def swap(x: Value) -> Value:
    """`x` with its last two axes exchanged."""
    return move_axis(x, -1, -2)


def matmul(a: Value, b: Value) -> Value:
    """NumPy's `matmul`. 16-bit floats are multiplied and summed in float32."""
    message = f"cannot multiply matrices of shapes {a.shape} and {b.shape}."
    if 0 in (a.ndim, b.ndim):
        raise ShapeError(message)
    dtype = promote(a.dtype, b.dtype)
    if dtype is DataType.BOOL:
        raise DataTypeError("cannot multiply Boolean matrices. Convert them with astype.")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    a = a if rows else reshape(a, (1, *a.shape))
    b = b if columns else reshape(b, (*b.shape, 1))
    b = assume_shape(b, (*b.shape[:-2], a.shape[-1], b.shape[-1]), message)
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    if b.ndim == 2:
        # One tall product is faster than a batch, and sums the gradient of `b` as it goes.
        a = reshape(a, (dims.product(a.shape[:-1]), a.shape[-1]))
    else:
        a, b = broadcast(a, batch + a.shape[-2:]), broadcast(b, batch + b.shape[-2:])
    product = MatMul()(cast(a, working_type(dtype)), cast(b, working_type(dtype)))
    return cast(reshape(product, batch + rows + columns), dtype)
