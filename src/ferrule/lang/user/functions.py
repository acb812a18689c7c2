"""The maths of users' kernels. Each function is the very code that tensors' function of that name becomes."""

from ferrule.core.dtypes import DataType
from ferrule.lang.user.values import Operand, Value, as_value, checked, common_type, from_parts, operate, step


def exp(x: Operand) -> Value:
    """e^x, in each lane."""
    return operate("exp", x)


def expm1(x: Operand) -> Value:
    """e^x - 1, accurate near 0, in each lane."""
    return operate("expm1", x)


def exp2(x: Operand) -> Value:
    """2^x, in each lane."""
    return operate("exp2", x)


def log(x: Operand) -> Value:
    """ln(x), in each lane."""
    return operate("log", x)


def log1p(x: Operand) -> Value:
    """ln(1 + x), accurate near 0, in each lane."""
    return operate("log1p", x)


def log2(x: Operand) -> Value:
    """ln(x) / ln(2), in each lane."""
    return operate("log2", x)


def sqrt(x: Operand) -> Value:
    """x^(1/2), in each lane."""
    return operate("sqrt", x)


def erf(x: Operand) -> Value:
    """The error function: 2 / sqrt(pi) times the integral of e^(-t^2) from 0 to x, in each lane."""
    return operate("erf", x)


def sin(x: Operand) -> Value:
    """The sine of x in radians, in each lane."""
    return operate("sin", x)


def cos(x: Operand) -> Value:
    """The cosine of x in radians, in each lane."""
    return operate("cos", x)


def tan(x: Operand) -> Value:
    """sin(x) / cos(x), in each lane."""
    return operate("tan", x)


def arcsin(x: Operand) -> Value:
    """The angle from -pi/2 to pi/2 whose sine is x, in each lane."""
    return operate("arcsin", x)


def arccos(x: Operand) -> Value:
    """The angle from 0 to pi whose cosine is x, in each lane."""
    return operate("arccos", x)


def arctan(x: Operand) -> Value:
    """The angle between -pi/2 and pi/2 whose tangent is x, in each lane."""
    return operate("arctan", x)


def sinh(x: Operand) -> Value:
    """(e^x - e^-x) / 2, in each lane."""
    return operate("sinh", x)


def cosh(x: Operand) -> Value:
    """(e^x + e^-x) / 2, in each lane."""
    return operate("cosh", x)


def tanh(x: Operand) -> Value:
    """sinh(x) / cosh(x), in each lane."""
    return operate("tanh", x)


def arcsinh(x: Operand) -> Value:
    """ln(x + sqrt(x^2 + 1)), in each lane."""
    return operate("arcsinh", x)


def arccosh(x: Operand) -> Value:
    """ln(x + sqrt(x^2 - 1)), in each lane."""
    return operate("arccosh", x)


def arctanh(x: Operand) -> Value:
    """ln((1 + x) / (1 - x)) / 2, in each lane."""
    return operate("arctanh", x)


def floor(x: Operand) -> Value:
    """The nearest whole number that is not above x, in each lane."""
    return operate("floor", x)


def ceil(x: Operand) -> Value:
    """The nearest whole number that is not below x, in each lane."""
    return operate("ceil", x)


def round(x: Operand) -> Value:
    """The nearest whole number, and the even one at a tie, in each lane."""
    return operate("rint", x)


def sign(x: Operand) -> Value:
    """-1, 0 or 1, and 0 for NaN, in each lane."""
    return operate("sign", x)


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
