"""Functions of each element, and conversions."""

from collections.abc import Callable
from functools import reduce

from ferrule.core.dtypes import DataType, limits, working_type
from ferrule.graph.functions import elementary
from ferrule.graph.tensor import Tensor, elementwise
from ferrule.onnx.element_types import NARROW, data_type
from ferrule.onnx.operators.registry import Call, as_type, one_of, operator

# fmt: off
UNARY = {
    "Abs": "absolute", "Neg": "negative", "Ceil": "ceil", "Floor": "floor", "Round": "rint", "Sqrt": "sqrt",
    "Exp": "exp", "Expm1": "expm1", "Log": "log", "Log1p": "log1p", "Erf": "erf",
    "Not": "invert", "BitwiseNot": "invert",
    "Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "arcsin", "Acos": "arccos", "Atan": "arctan",
    "Sinh": "sinh", "Cosh": "cosh", "Tanh": "tanh", "Asinh": "arcsinh", "Acosh": "arccosh", "Atanh": "arctanh",
}
BINARY = {
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "Equal": "equal", "Less": "less", "LessOrEqual": "less_equal",
    "And": "bitwise_and", "Or": "bitwise_or", "Xor": "bitwise_xor",
    "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor",
}
# fmt: on


def _unary(primitive: str) -> Callable[[Call, Tensor], Tensor]:
    def function(call: Call, x: Tensor) -> Tensor:
        return as_type(elementwise(primitive, x), x.dtype)

    return function


def _binary(primitive: str) -> Callable[[Call, Tensor, Tensor], Tensor]:
    return lambda call, a, b: elementwise(primitive, a, b)


for _name, _primitive in UNARY.items():
    operator(_name)(_unary(_primitive))
for _name, _primitive in BINARY.items():
    operator(_name)(_binary(_primitive))

operator("Greater")(lambda call, a, b: b < a)
operator("GreaterOrEqual")(lambda call, a, b: b <= a)
operator("Reciprocal")(lambda call, x: 1 / x)
operator("IsNaN")(lambda call, x: elementary.isnan(x))
operator("Where")(lambda call, condition, x, y: elementary.where(condition, x, y))
operator("Max")(lambda call, first, *others: reduce(elementary.maximum, others, first))
operator("Min")(lambda call, first, *others: reduce(elementary.minimum, others, first))
operator("Sum")(lambda call, first, *others: sum(others, first))
operator("Mean")(lambda call, first, *others: sum(others, first) / (1 + len(others)))


@operator("Sign")
def _sign(call: Call, x: Tensor) -> Tensor:
    return elementary.where(elementary.isnan(x), x, elementary.sign(x)) if x.dtype.is_float else elementary.sign(x)


@operator("Div")
def _divide(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """Integers round toward zero."""
    if a.dtype.is_float or not a.dtype.is_signed:
        return a / b if a.dtype.is_float else a // b
    return a // b + (((a < 0) != (b < 0)) & (a % b != 0)).astype(a.dtype)


@operator("Mod")
def _modulo(call: Call, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    """The result has the sign of `b`; or with `fmod`, that of `a`."""
    if not fmod or not (a.dtype.is_float or a.dtype.is_signed):
        return a % b
    if not a.dtype.is_float:
        return a - _divide(call, a, b) * b
    rest = abs(a) % abs(b)
    return elementary.where(a == 0, a * (rest + 1), elementary.where(a < 0, -rest, rest))


@operator("Pow")
def _power(call: Call, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_float:
        return as_type(x ** (y if y.dtype.is_float else y.astype(working_type(x.dtype))), x.dtype)
    common = DataType.FLOAT64 if y.dtype.is_float else x.dtype
    return as_type(as_type(x, common) ** as_type(y, common), x.dtype)


@operator("BitShift")
def _shift(call: Call, x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return elementwise(one_of("direction", direction, {"LEFT": "left_shift", "RIGHT": "right_shift"}), x, y)


@operator("IsInf")
def _is_infinite(call: Call, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return elementary.isinf(x) & elementary.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Clip")
def _clip_by_attributes(call: Call, x: Tensor, *, min: float = -3.4028234e38, max: float = 3.4028234e38) -> Tensor:
    return x.clip(min, max)


@operator("Clip", since=11)
def _clip(call: Call, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x.clip(*(None if end is None else end.reshape(()) if end.ndim else end for end in (low, high)))


@operator("Cast")
def _cast(call: Call, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    if call.importer.code(x) == to:
        return x
    if to not in NARROW:
        return x.astype(data_type(to))
    low, high = limits(NARROW[to])
    wrapped = ((x.astype(DataType.INT32) - low) & (high - low)) + low
    return call.importer.typed(wrapped.astype(data_type(to)), to)


@operator("CastLike")
def _cast_like(call: Call, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    y = _cast(call, x, to=call.importer.code(like))
    folder = call.importer.folder
    return folder.fold(y) if x in folder.constants and call.importer.code(y) not in NARROW else y
