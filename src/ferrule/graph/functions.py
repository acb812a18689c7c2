"""NumPy's functions, on tensors. Operands broadcast, and any but one of them may be a number or an array."""

import math
from collections.abc import Callable, Sequence
from typing import Any, overload

from ferrule.graph.tensor import Tensor, apply, apply_many, elementwise, tensor, tensors


def _unary(name: str, meaning: str, primitive: str | None = None) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        return elementwise(primitive or name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning}, for each element."
    return function


def _binary(name: str, meaning: str) -> Callable[[Any, Any], Tensor]:
    def function(x: Any, y: Any) -> Tensor:
        return elementwise(name, x, y)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning}, for each element."
    return function


exp = _unary("exp", "e^x")
expm1 = _unary("expm1", "e^x - 1, accurate near 0")
log = _unary("log", "The natural logarithm")
log1p = _unary("log1p", "ln(1 + x), accurate near 0")
sqrt = _unary("sqrt", "The square root")
tanh = _unary("tanh", "The hyperbolic tangent")
erf = _unary("erf", "The error function")
exp2 = _unary("exp2", "2^x")
log2 = _unary("log2", "The logarithm to base 2")
sin = _unary("sin", "The sine")
cos = _unary("cos", "The cosine")
tan = _unary("tan", "The tangent")
arcsin = _unary("arcsin", "The inverse sine")
arccos = _unary("arccos", "The inverse cosine")
arctan = _unary("arctan", "The inverse tangent")
sinh = _unary("sinh", "The hyperbolic sine")
cosh = _unary("cosh", "The hyperbolic cosine")
arcsinh = _unary("arcsinh", "The inverse hyperbolic sine")
arccosh = _unary("arccosh", "The inverse hyperbolic cosine")
arctanh = _unary("arctanh", "The inverse hyperbolic tangent")
abs = _unary("abs", "The absolute value", "absolute")
floor = _unary("floor", "The nearest whole number that is not above x")
ceil = _unary("ceil", "The nearest whole number that is not below x")
round = _unary("round", "The nearest whole number, and the even one at a tie", "rint")
power = _binary("power", "x to the power of y")
sign = _unary("sign", "-1, 0 or 1, and 0 for NaN")
maximum = _binary("maximum", "The larger of x and y, or NaN if either is")
minimum = _binary("minimum", "The smaller of x and y, or NaN if either is")


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where `condition` is true or not zero, and `y` elsewhere."""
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
    """`a @ b`: the product of matrices in the last two axes. The axes before those broadcast."""
    return apply("matmul", *tensors(a, b))


@overload
def gradient(y: Tensor, wrt: Tensor) -> Tensor: ...
@overload
def gradient(y: Tensor, wrt: Sequence[Tensor]) -> list[Tensor]: ...
def gradient(y: Tensor, wrt: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    """The gradient of the sum of `y` with respect to one tensor, or to each in a list.

    It is zero where `y` does not depend on the tensor, and can itself be differentiated.
    """
    if isinstance(wrt, Sequence):
        return list(apply_many("gradient", y, *wrt))
    return apply_many("gradient", y, wrt)[0]
