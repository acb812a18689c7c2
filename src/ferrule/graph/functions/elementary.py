"""NumPy's functions, on tensors. Operands broadcast, and any but one of them may be a number or an array."""

import math
from typing import Any

from ferrule.graph.tensor import Tensor, apply, elementwise, tensor, tensors


def exp(x: Tensor) -> Tensor:
    """e^x, for each element."""
    return elementwise("exp", x)


def expm1(x: Tensor) -> Tensor:
    """e^x - 1, accurate near 0, for each element."""
    return elementwise("expm1", x)


def exp2(x: Tensor) -> Tensor:
    """2^x, for each element."""
    return elementwise("exp2", x)


def log(x: Tensor) -> Tensor:
    """ln(x), for each element."""
    return elementwise("log", x)


def log1p(x: Tensor) -> Tensor:
    """ln(1 + x), accurate near 0, for each element."""
    return elementwise("log1p", x)


def log2(x: Tensor) -> Tensor:
    """ln(x) / ln(2), for each element."""
    return elementwise("log2", x)


def sqrt(x: Tensor) -> Tensor:
    """x^(1/2), for each element."""
    return elementwise("sqrt", x)


def erf(x: Tensor) -> Tensor:
    """The error function: 2 / sqrt(pi) times the integral of e^(-t^2) from 0 to x, for each element."""
    return elementwise("erf", x)


def sin(x: Tensor) -> Tensor:
    """The sine of x in radians, for each element."""
    return elementwise("sin", x)


def cos(x: Tensor) -> Tensor:
    """The cosine of x in radians, for each element."""
    return elementwise("cos", x)


def tan(x: Tensor) -> Tensor:
    """sin(x) / cos(x), for each element."""
    return elementwise("tan", x)


def arcsin(x: Tensor) -> Tensor:
    """The angle from -pi/2 to pi/2 whose sine is x, for each element."""
    return elementwise("arcsin", x)


def arccos(x: Tensor) -> Tensor:
    """The angle from 0 to pi whose cosine is x, for each element."""
    return elementwise("arccos", x)


def arctan(x: Tensor) -> Tensor:
    """The angle between -pi/2 and pi/2 whose tangent is x, for each element."""
    return elementwise("arctan", x)


def sinh(x: Tensor) -> Tensor:
    """(e^x - e^-x) / 2, for each element."""
    return elementwise("sinh", x)


def cosh(x: Tensor) -> Tensor:
    """(e^x + e^-x) / 2, for each element."""
    return elementwise("cosh", x)


def tanh(x: Tensor) -> Tensor:
    """sinh(x) / cosh(x), for each element."""
    return elementwise("tanh", x)


def arcsinh(x: Tensor) -> Tensor:
    """ln(x + sqrt(x^2 + 1)), for each element."""
    return elementwise("arcsinh", x)


def arccosh(x: Tensor) -> Tensor:
    """ln(x + sqrt(x^2 - 1)), for each element."""
    return elementwise("arccosh", x)


def arctanh(x: Tensor) -> Tensor:
    """ln((1 + x) / (1 - x)) / 2, for each element."""
    return elementwise("arctanh", x)


def abs(x: Tensor) -> Tensor:
    """The absolute value, for each element."""
    return elementwise("absolute", x)


def floor(x: Tensor) -> Tensor:
    """The nearest whole number that is not above x, for each element."""
    return elementwise("floor", x)


def ceil(x: Tensor) -> Tensor:
    """The nearest whole number that is not below x, for each element."""
    return elementwise("ceil", x)


def round(x: Tensor) -> Tensor:
    """The nearest whole number, and the even one at a tie, for each element."""
    return elementwise("rint", x)


def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1, and 0 for NaN, for each element."""
    return elementwise("sign", x)


def power(x: Any, y: Any) -> Tensor:
    """x^y, for each element. The two broadcast."""
    return elementwise("power", x, y)


def maximum(x: Any, y: Any) -> Tensor:
    """The larger of x and y, or NaN if either is, for each element. The two broadcast."""
    return elementwise("maximum", x, y)


def minimum(x: Any, y: Any) -> Tensor:
    """The smaller of x and y, or NaN if either is, for each element. The two broadcast."""
    return elementwise("minimum", x, y)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where `condition` is true or not zero, and `y` elsewhere. All three broadcast."""
    return elementwise("where", condition, x, y)


def square(x: Tensor) -> Tensor:
    """x * x, for each element."""
    return elementwise("multiply", x, x)


def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """`x` limited to a range, either end of which may be None. NaN stays NaN."""
    return tensor(x).clip(min, max)


def isnan(x: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return elementwise("not_equal", x, x)


def isinf(x: Tensor) -> Tensor:
    """Whether each element is infinite."""
    return (tensor(x) == math.inf) | (x == -math.inf)


def isfinite(x: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return (tensor(x) < math.inf) & (x > -math.inf)


def logical_and(x: Any, y: Any) -> Tensor:
    """Whether both elements are true or not zero."""
    return elementwise("bitwise_and", *_truths(x, y))


def logical_or(x: Any, y: Any) -> Tensor:
    """Whether either element is true or not zero."""
    return elementwise("bitwise_or", *_truths(x, y))


def logical_xor(x: Any, y: Any) -> Tensor:
    """Whether just one of the two elements is true or not zero."""
    return elementwise("bitwise_xor", *_truths(x, y))


def logical_not(x: Tensor) -> Tensor:
    """Whether each element is false or zero."""
    return elementwise("invert", *_truths(x))


def _truths(*operands: Any) -> list[Tensor]:
    return [x.astype("bool") for x in tensors(*operands)]


def matmul(a: Any, b: Any) -> Tensor:
    """`a @ b`, taking (..., m, k) and (..., k, n) to (..., m, n). The leading axes broadcast."""
    return apply("matmul", *tensors(a, b))
