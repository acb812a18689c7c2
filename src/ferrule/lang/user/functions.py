"""The maths of users' kernels. Each function is the very code that tensors' function of that name becomes."""

from collections.abc import Callable

from ferrule.core.dtypes import DataType
from ferrule.lang.user.values import Operand, Value, as_value, checked, common_type, from_parts, operate, step


def _unary(name: str, function: str | None = None) -> Callable[[Operand], Value]:
    def apply(x: Operand) -> Value:
        return operate(function or name, x)

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = f"What `fr.{name}` gives for each element of a tensor, for each lane of a value."
    return apply


exp = _unary("exp")
exp2 = _unary("exp2")
expm1 = _unary("expm1")
log = _unary("log")
log2 = _unary("log2")
log1p = _unary("log1p")
sqrt = _unary("sqrt")
erf = _unary("erf")
sin = _unary("sin")
cos = _unary("cos")
tan = _unary("tan")
arcsin = _unary("arcsin")
arccos = _unary("arccos")
arctan = _unary("arctan")
sinh = _unary("sinh")
cosh = _unary("cosh")
tanh = _unary("tanh")
arcsinh = _unary("arcsinh")
arccosh = _unary("arccosh")
arctanh = _unary("arctanh")
floor = _unary("floor")
ceil = _unary("ceil")
round = _unary("round", "rint")
sign = _unary("sign")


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
