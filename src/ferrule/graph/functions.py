"""NumPy's functions, on tensors. Operands broadcast, and any but one of them may be a number or an array."""

from collections.abc import Callable, Sequence
from typing import Any, overload

from ferrule.graph.tensor import Tensor, apply_many, elementwise


def _unary(name: str, meaning: str) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        return elementwise(name, x)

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
sin = _unary("sin", "The sine")
cos = _unary("cos", "The cosine")
sign = _unary("sign", "-1, 0 or 1, and 0 for NaN")
maximum = _binary("maximum", "The larger of x and y, or NaN if either is")
minimum = _binary("minimum", "The smaller of x and y, or NaN if either is")


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where `condition` is true or not zero, and `y` elsewhere."""
    return elementwise("where", condition, x, y)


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
