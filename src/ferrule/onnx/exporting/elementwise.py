"""Element-wise functions and casts. Where ONNX leaves a result undefined, the file computes Ferrule's."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ferrule.core.dtypes import DataType, limits, working_type
from ferrule.ir import elementwise as each
from ferrule.ir.activations import Gelu
from ferrule.ir.elementwise import Cast, Elementwise, cast, where
from ferrule.ir.leaves import literal
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import Broadcast, Reshape, broadcast, common_shape
from ferrule.onnx.exporting.doubles import IN_FLOAT64
from ferrule.onnx.exporting.halves import in_float16
from ferrule.onnx.exporting.operators import operator, runnable
from ferrule.onnx.exporting.translation import rule
from ferrule.passes.simplify import uniform_number

# fmt: off
SAME = {
    each.subtract: "Sub", each.divide: "Div", each.negative: "Neg", each.absolute: "Abs", each.maximum: "Max",
    each.minimum: "Min", each.sqrt: "Sqrt", each.exp: "Exp", each.log: "Log", each.tanh: "Tanh", each.erf: "Erf",
    each.sigmoid: "Sigmoid", each.sin: "Sin", each.cos: "Cos", each.tan: "Tan", each.arcsin: "Asin",
    each.arccos: "Acos", each.arctan: "Atan", each.sinh: "Sinh", each.cosh: "Cosh", each.arcsinh: "Asinh",
    each.arccosh: "Acosh", each.arctanh: "Atanh",
}
LOGICAL_OR_NOT = {
    each.add: ("Or", "Add"), each.multiply: ("And", "Mul"), each.bitwise_and: ("And", "BitwiseAnd"),
    each.bitwise_or: ("Or", "BitwiseOr"), each.bitwise_xor: ("Xor", "BitwiseXor"), each.invert: ("Not", "BitwiseNot"),
}
# fmt: on
COMPARISONS = {each.equal: "Equal", each.less: "Less", each.less_equal: "LessOrEqual"}
ROUNDINGS = {each.floor: "Floor", each.ceil: "Ceil", each.rint: "Round"}


def unbroadcast(x: Value) -> Value:
    """`x` without the repeats and the leading axes that ONNX's own broadcasting adds."""
    while isinstance(x.op, Broadcast) or (
        isinstance(x.op, Reshape) and x.shape == (1,) * (x.ndim - x.operands[0].ndim) + x.operands[0].shape
    ):
        (x,) = x.operands
    return x


def _broadcasting(name: str, dtype: DataType, *operands: Value, **attributes: Any) -> Value:
    return operator(name, TensorType(common_shape(*(x.shape for x in operands)), dtype), *operands, **attributes)


def applied(name: str, *operands: Value, result: DataType | None = None, **attributes: Any) -> Value:
    """The element-wise operator `name`. Its result has the shape of the operands, and by default their type."""
    wide = [runnable(name, unbroadcast(x)) for x in operands]
    y = _broadcasting(name, result or wide[0].dtype, *wide, **attributes)
    return broadcast(cast(y, result or operands[0].dtype), operands[0].shape)


@rule(*SAME)
def _same(op: Elementwise, y: Value, *operands: Value) -> Value:
    if y.dtype is DataType.FLOAT64 and op in IN_FLOAT64:
        return IN_FLOAT64[op](*operands)
    return applied(SAME[op], *operands)


@rule(*LOGICAL_OR_NOT)
def _logical_or_not(op: Elementwise, y: Value, *operands: Value) -> Value:
    logical, other = LOGICAL_OR_NOT[op]
    if y.dtype is DataType.BOOL:
        return broadcast(_broadcasting(logical, y.dtype, *map(unbroadcast, operands)), y.shape)
    return applied(other, *operands)


@rule(*COMPARISONS)
def _comparison(op: Elementwise, y: Value, a: Value, b: Value) -> Value:
    return applied(COMPARISONS[op], a, b, result=DataType.BOOL)


@rule(*ROUNDINGS)
def _rounding(op: Elementwise, y: Value, x: Value) -> Value:
    return applied(ROUNDINGS[op], x) if x.dtype.is_float else x


@rule(each.where)
def _where(op: Elementwise, y: Value, condition: Value, a: Value, b: Value) -> Value:
    branches = [runnable("Where", unbroadcast(x)) for x in (a, b)]
    chosen = _broadcasting("Where", branches[0].dtype, unbroadcast(condition), *branches)
    return broadcast(cast(chosen, y.dtype), y.shape)


def _formula(op: Elementwise) -> Callable[[Callable[..., Value]], None]:
    """Register a function of the operands. It computes 16-bit floats in float32, so that they round once."""

    def register(formula: Callable[..., Value]) -> None:
        @rule(op)
        def _widened(op: Elementwise, y: Value, *operands: Value) -> Value:
            wide = (broadcast(cast(unbroadcast(x), working_type(x.dtype)), x.shape) for x in operands)
            return cast(formula(*wide), y.dtype)

    return register


_formula(each.not_equal)(lambda a, b: ~each.equal(a, b))
_formula(each.fma)(lambda a, b, c: a * b + c)
_formula(each.exp2)(lambda x: 2**x)
_formula(each.log2)(lambda x: each.log(x) / math.log(2))
_formula(each.expm1)(lambda x: each.tanh(x * 0.5) * (each.exp(x) + 1))  # Unlike e^x - 1, this does not cancel.


@_formula(each.log1p)
def _log1p(x: Value) -> Value:
    """ln(1 + x), corrected for what the sum has rounded away."""
    whole = x + 1
    kept = whole - 1
    return each.log(whole) + where(each.equal(kept, x), 0, (x - kept) / whole)


@rule(each.relu)
def _relu(op: Elementwise, y: Value, x: Value) -> Value:
    return applied("Relu", x) if x.dtype.is_float else each.maximum(x, 0)


@rule(Gelu)
def _gelu(op: Gelu, y: Value, x: Value) -> Value | None:
    if x.dtype is not DataType.FLOAT32:
        return None
    return operator("Gelu", y.type, x, approximate="tanh" if op.tanh else None)


@rule(each.sign)
def _sign(op: Elementwise, y: Value, x: Value) -> Value:
    return where(each.equal(x, x), applied("Sign", x), 0) if x.dtype.is_float else applied("Sign", x)


@rule(each.power)
def _power(op: Elementwise, y: Value, a: Value, b: Value) -> Value:
    if a.dtype.is_float:
        return applied("Pow", a, b)
    if isinstance(known := uniform_number(b), int) and known >= 0:
        return _by_squaring(a, [bool(known >> bit & 1) for bit in range(known.bit_length())])
    # Runtimes raise integers to a power as doubles, which neither wrap nor hold every int64.
    width = 8 * b.dtype.itemsize
    powers = _by_squaring(a, [each.not_equal(b & (1 << bit), 0) for bit in range(width - b.dtype.is_signed)])
    return where((b < 0) & each.not_equal(abs(a), 1), 0, powers)


def _by_squaring(base: Value, bits: list[Any]) -> Value:
    result = broadcast(literal(1, base.dtype), base.shape)
    for bit in bits:
        result = where(bit, result * base, result) if isinstance(bit, Value) else result * base if bit else result
        base = base * base
    return result


def _divided(a: Value, b: Value, whole: Callable[[Value, Value], Value], by_minus_one: Value | int) -> Value:
    """`whole(a, b)` of integers. Dividing by 0, or the lowest one by -1, would stop a runtime."""
    if uniform_number(b) not in (None, 0, -1):
        return whole(a, b)
    zero = each.equal(b, 0)
    if not b.dtype.is_signed:
        return where(zero, 0, whole(a, where(zero, 1, b)))
    negating = each.equal(b, -1)
    return where(zero, 0, where(negating, by_minus_one, whole(a, where(zero | negating, 1, b))))


def _float_remainder(a: Value, b: Value) -> tuple[Value, Value]:
    """C's remainder, which has the sign of `a`; and whether Python's differs from it."""
    rest = applied("Mod", a, b, fmod=1)
    return rest, ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


@_formula(each.remainder)
def _remainder(a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        return _divided(a, b, partial(applied, "Mod"), 0)
    rest, differs = _float_remainder(a, b)
    return where(differs, rest + b, rest)


@_formula(each.floor_divide)
def _floor_divide(a: Value, b: Value) -> Value:
    def whole(a: Value, b: Value) -> Value:
        truncated = applied("Div", a, b)
        above = each.not_equal(truncated * b, a) & ((a < 0) ^ (b < 0))
        return truncated - cast(above, a.dtype) if a.dtype.is_signed else truncated

    if not a.dtype.is_float:
        return _divided(a, b, whole, -a)
    rest, differs = _float_remainder(a, b)
    return where(each.equal(b, 0), a / b, each.rint((a - rest) / b) - cast(differs, a.dtype))


def _shifted(a: Value, count: Value, direction: str) -> Value:
    """The bits of `a` moved, with zeros coming in. ONNX shifts only unsigned integers, by less than their width."""
    width, unsigned = 8 * a.dtype.itemsize, DataType(f"u{a.dtype.removeprefix('u')}")
    bits, steps = (runnable("Max", cast(unbroadcast(x), unsigned)) for x in (a, count))
    if bits.dtype.is_signed:
        bits, steps = cast(bits, DataType.UINT32), cast(steps, DataType.UINT32)
    moved = broadcast(cast(_broadcasting("BitShift", bits.dtype, bits, steps, direction=direction), a.dtype), a.shape)
    return moved if 0 <= (uniform_number(count) or -1) < width else where((count < 0) | (count >= width), 0, moved)


_formula(each.left_shift)(partial(_shifted, direction="LEFT"))


@_formula(each.right_shift)
def _right_shift(a: Value, count: Value) -> Value:
    if not a.dtype.is_signed:
        return _shifted(a, count, "RIGHT")
    signs = -cast(a < 0, a.dtype)
    return _shifted(a ^ signs, count, "RIGHT") ^ signs


@rule(Cast)
def _cast(op: Cast, y: Value, x: Value) -> Value:
    if (number := uniform_number(x)) is not None:
        with np.errstate(all="ignore"):
            return broadcast(literal(op.reference(np.array(number, x.dtype.numpy)).item(), y.dtype), y.shape)
    if x.dtype.is_float and y.dtype.is_integer:
        return _saturated(cast(x, working_type(x.dtype)), y.dtype)
    return (y.dtype is DataType.FLOAT16 and in_float16(x)) or converted(x, y.dtype)


def converted(x: Value, dtype: DataType) -> Value:
    """ONNX's own cast, for values that `dtype` can hold."""
    return operator("Cast", replace(x.type, dtype=dtype), x, to=dtype)


def _saturated(x: Value, dtype: DataType) -> Value:
    low, high = limits(dtype)
    inside = converted(where(each.equal(x, x), each.maximum(x, float(low)), 0), dtype)
    return where(x >= float(high + 1), literal(high, dtype), inside)
