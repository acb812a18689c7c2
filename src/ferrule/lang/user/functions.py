"""The maths of users' kernels. Each function is the very code that tensors' function of that name becomes."""

from collections.abc import Callable

from ferrule.core.dtypes import DataType
from ferrule.lang.user.values import Operand, Value, as_value, checked, common_type, from_parts, operate, step


def _unary(name: str, meaning: str, function: str | None = None) -> Callable[[Operand], Value]:
    def apply(x: Operand) -> Value:
        return operate(function or name, x)

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = f"{meaning}."
    return apply


exp = _unary("exp", "e^x")
exp2 = _unary("exp2", "2^x")
expm1 = _unary("expm1", "e^x - 1, accurate near 0")
log = _unary("log", "The natural logarithm")
log2 = _unary("log2", "The logarithm to base 2")
log1p = _unary("log1p", "ln(1 + x), accurate near 0")
sqrt = _unary("sqrt", "The square root")
erf = _unary("erf", "The error function")
sin = _unary("sin", "The sine")
cos = _unary("cos", "The cosine")
tan = _unary("tan", "The tangent")
arcsin = _unary("arcsin", "The inverse sine")
arccos = _unary("arccos", "The inverse cosine")
arctan = _unary("arctan", "The inverse tangent")
sinh = _unary("sinh", "The hyperbolic sine")
cosh = _unary("cosh", "The hyperbolic cosine")
tanh = _unary("tanh", "The hyperbolic tangent")
arcsinh = _unary("arcsinh", "The inverse hyperbolic sine")
arccosh = _unary("arccosh", "The inverse hyperbolic cosine")
arctanh = _unary("arctanh", "The inverse hyperbolic tangent")
floor = _unary("floor", "The nearest whole number that is not above x")
ceil = _unary("ceil", "The nearest whole number that is not below x")
round = _unary("round", "The nearest whole number, and the even one at a tie", "rint")
sign = _unary("sign", "-1, 0 or 1, and 0 for NaN")


def maximum(x: Operand, y: Operand) -> Value:
    """The larger of `x` and `y`, or NaN if either is."""
    return operate("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Value:
    """The smaller of `x` and `y`, or NaN if either is."""
    return operate("minimum", x, y)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once where the processor has the instruction. The operators never do that by themselves."""
    return operate("fma", a, b, c)


def complex(real: Operand, imag: Operand) -> Value:
    """The complex64 with these parts."""
    return from_parts(real, imag)


def where(condition: Operand, x: Operand, y: Operand) -> Value:
    """`x` in the lanes where `condition` is true or not zero, and `y` in the others."""
    choices = [checked(x), checked(y)]
    dtype = common_type("where", choices, working=False)
    return step("apply", [truth(condition), *(as_value(choice, dtype) for choice in choices)], dtype, "where")


def truth(condition: Operand) -> Value:
    value = as_value(condition)
    return value if value.dtype is DataType.BOOL else value != 0
