"""The matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from ferrule.core.arguments import number
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, listing
from ferrule.ir.elementwise import as_float
from ferrule.ir.matmul import matmul
from ferrule.ir.value import Value
from ferrule.ir.views import broadcast
from ferrule.kernels.access import Unknowns
from ferrule.kernels.gradients import MultiaryGradientKernel
from ferrule.kernels.multiary import MultiaryKernel
from ferrule.kernels.operand import Operand, scalar
from ferrule.kernels.properties import Property


class MatrixMultiplication(MultiaryKernel, sealed=True):
    """Y = alpha * A @ B + beta * C, from the sources `[A, B]` or `[A, B, C]`, which have one float type.

    Matrices are the last two axes. The others broadcast, and so does C to the shape of Y. Sums of 16-bit floats are
    float32. With `beta=0`, C is not read. The destination may be C itself.
    """

    alpha: Property[Any] = Property(1.0, number)
    beta: Property[Any] = Property(1.0, number)
    _settable = ()

    def _define(self, sources: Sequence[Operand]) -> Operand:
        if len(sources) not in (2, 3):
            raise ArgumentError(f"expected the sources A and B, or A, B and C, but got {len(sources)}.")
        dtype, a, b = float_type(sources), as_float(sources[0].value), as_float(sources[1].value)
        check_ranks(a, b)
        return self._finish(matmul(a, b), sources[2:], dtype)

    def _finish(self, product: Value, addend: Sequence[Operand], dtype: DataType) -> Operand:
        y = product if self.alpha == 1 else product * scalar(self.alpha, product.dtype)
        for c in addend:
            term = broadcast(as_float(c.value), y.shape)
            y = y if self.beta == 0 else y + term * scalar(self.beta, y.dtype)
        return Operand.rounding(y, dtype)

    def _generalize(self, unknowns: Unknowns, shapes: Sequence[tuple[int, ...]]) -> tuple[Self, Sequence[Shape]]:
        (*left, rows, depth), (*right, _, columns), *addend = shapes
        a, b, *c = unknowns.broadcasting([(*left, rows, 1), (*right, 1, columns), *addend])
        inner = unknowns.length(depth)
        return self._with_factors(unknowns), [(*a[:-1], inner), (*b[:-2], inner, b[-1]), *c]

    def _with_factors(self, unknowns: Unknowns) -> Self:
        return self._with(alpha=unknowns.number(self.alpha), beta=unknowns.number(self.beta))

    def _overwritable(self, count: int) -> int | None:
        return 2


class MatrixMultiplicationGradient(MultiaryGradientKernel, sealed=True):
    """dA = alpha * dY @ B^T, dB = alpha * A^T @ dY or dC = beta * dY, summed over the axes that were broadcast.

    For a quantized product it also gives the gradients of scales, minima and tables.
    """

    _forward_type = MatrixMultiplication


def check_ranks(a: Value, b: Value) -> None:
    if min(a.ndim, b.ndim) < 2:
        raise ShapeError(f"A and B need at least two axes each, but have shapes {a.shape} and {b.shape}.")


def float_type(sources: Sequence[Operand]) -> DataType:
    """The one float type of `sources`."""
    dtypes = [source.dtype for source in sources]
    if len(set(dtypes)) > 1 or not dtypes[0].is_float:
        raise DataTypeError(f"the matrices must have one float type, but have {listing(map(str, dtypes))}.")
    return dtypes[0]
