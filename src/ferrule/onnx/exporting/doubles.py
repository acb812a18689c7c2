"""The functions that ONNX Runtime has only in float32, as formulas with the accuracy of float64."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import Elementwise, cast, where
from ferrule.ir.leaves import constant
from ferrule.ir.reductions import total
from ferrule.ir.value import Value
from ferrule.ir.views import reshape

HUGE = 1e150  # Its square is finite.
ERF_REACH, ERF_POINTS = 6.0, 32  # Beyond the first, erf rounds to 1. Up to it, the second give every digit.


def _clipped(x: Value, limit: float) -> Value:
    return where(x > limit, limit, where(x < -limit, -limit, x))


def _arctan(x: Value) -> Value:
    """That of float32, plus the tangent of its error."""
    x = _clipped(x, HUGE)
    near = cast(each.arctan(cast(x, DataType.FLOAT32)), x.dtype)
    sin, cos = each.sin(near), each.cos(near)
    return near + (x * cos - sin) / (cos + x * sin)


def _arcsinh(x: Value) -> Value:
    size = abs(x)
    usual = each.log1p(size + x * x / (1 + each.sqrt(1 + x * x)))
    return each.sign(x) * where(size > HUGE, each.log(size) + math.log(2), usual)


def _erf(x: Value) -> Value:
    """Its integral, by Gauss-Legendre quadrature."""
    points, weights = np.polynomial.legendre.leggauss(ERF_POINTS)
    x = _clipped(x, ERF_REACH)
    t = reshape(x, (*x.shape, 1)) * constant((points + 1) / 2)
    return x * reshape(total(each.exp(-(t * t)) * constant(weights / math.sqrt(math.pi)), [x.ndim]), x.shape)


IN_FLOAT64: Mapping[Elementwise, Callable[[Value], Value]] = {
    each.erf: _erf,
    each.tan: lambda x: each.sin(x) / each.cos(x),
    each.arctan: _arctan,
    each.arcsin: lambda x: _arctan(x / each.sqrt((1 - x) * (1 + x))),
    each.arccos: lambda x: 2 * _arctan(each.sqrt((1 - x) / (1 + x))),
    each.sinh: lambda x: (each.expm1(x) - each.expm1(-x)) / 2,
    each.cosh: lambda x: (each.exp(x) + each.exp(-x)) / 2,
    each.arcsinh: _arcsinh,
    each.arccosh: lambda x: 2 * _arcsinh(each.sqrt((x - 1) / 2)),
    each.arctanh: lambda x: (each.log1p(x) - each.log1p(-x)) / 2,
}
