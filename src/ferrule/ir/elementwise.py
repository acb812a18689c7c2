"""Primitives that work on each element by itself.

Each row gives a name, NumPy's function, the kernel language's, and the gradient of each operand in terms
of the result's gradient `dy`, the result `y` and the operands. At kinks and ties gradients are PyTorch's.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from ferrule.core.cached import cached_property
from ferrule.core.dims import Shape, Symbolic
from ferrule.core.dtypes import DataType, HostArray, Number, promote, type_of_number, working_type
from ferrule.core.errors import ArgumentError, DataTypeError
from ferrule.ir.elements import Apply, Element, Inline, Reader
from ferrule.ir.leaves import literal, size_of
from ferrule.ir.value import OPERATORS, TensorType, Value
from ferrule.ir.views import broadcast, common_shape
from ferrule.lang import kernel as lang
from ferrule.lang import math as kernel_math
from ferrule.lang import trigonometry
from ferrule.lang.convert import convert

Operand: TypeAlias = Value | Number | Symbolic
Derivative = Callable[..., tuple[Value | None, ...]]
LIBRARY_COST = 100


class Domain(Enum):
    """The types that an operation takes."""

    ANY = "any values"
    NUMBERS = "numbers"
    FLOATS = "floats"
    BITS = "integers or Booleans"
    INTEGERS = "integers"

    def admit(self, dtype: DataType) -> DataType | None:
        """The type in which operands of `dtype` are used, or None if they are refused."""
        if self is Domain.FLOATS:
            return dtype if dtype.is_float else DataType.FLOAT32
        refused = {
            Domain.NUMBERS: dtype is DataType.BOOL,
            Domain.BITS: dtype.is_float,
            Domain.INTEGERS: not dtype.is_integer,
        }
        return None if refused.get(self) else dtype


def _no_gradient(dy: Value, y: Value, *operands: Value) -> tuple[None, ...]:
    return (None,) * len(operands)


class Elementwise(Inline):
    """A function of operands that have one shape. Calling it broadcasts and promotes them first."""

    def __init__(
        self,
        name: str,
        numpy: Callable[..., Any],
        emit: Callable[..., lang.Value],
        derivative: Derivative = _no_gradient,
        *,
        domain: Domain = Domain.NUMBERS,
        compares: bool = False,
        cost: int = 1,
    ) -> None:
        self.name, self.numpy, self.emit, self.derivative = name, numpy, emit, derivative
        self.domain, self.compares, self._cost = domain, compares, cost
        OPERATORS[name] = self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Operand) -> Value:
        if len(operands) != self.arity:
            raise ArgumentError(f"{self.name} takes {self.arity} operands, but got {len(operands)}.")
        return super().__call__(*aligned(*self.promoted(*operands)))

    def approximated(self, emit: Callable[..., lang.Value], cost: int) -> Elementwise:
        """A back end's quicker form. It is not among the `OPERATORS`, so no file or user's kernel can name it."""
        quick = copy(self)
        quick.name, quick.emit, quick._cost = f"quick_{self}", emit, cost
        return quick

    @cached_property
    def arity(self) -> int:
        return sum(x.default is x.empty for x in inspect.signature(self.emit).parameters.values())

    def promoted(self, *operands: Operand) -> list[Value]:
        """`operands` as values of the one type in which this operation uses them."""
        terms = [size_of(x) if isinstance(x, Symbolic) else x for x in operands]
        dtype = self.operand_type([x.dtype if isinstance(x, Value) else x for x in terms])
        return [cast(x, dtype) if isinstance(x, Value) else literal(x, dtype) for x in terms]

    def operand_type(self, operands: Sequence[DataType | Number]) -> DataType:
        """The one type in which this operation uses values of some types, and numbers."""
        types = [x for x in operands if isinstance(x, DataType)]
        common = reduce(promote, types) if types else None
        for x in operands:
            common = common if isinstance(x, DataType) else type_of_number(x, common)
        assert common is not None
        dtype = self.domain.admit(common)
        if dtype is None:
            raise DataTypeError(f"{self.name} takes {self.domain.value}, but got {common}.")
        return dtype

    @property
    def cost(self) -> int:
        return self._cost

    def infer(self, *operands: TensorType) -> TensorType:
        return replace(operands[-1], dtype=DataType.BOOL) if self.compares else operands[-1]

    def reference(self, *operands: HostArray) -> HostArray:
        dtype = np.dtype(bool) if self.compares else operands[-1].dtype
        widened = (x.astype(working_type(DataType(x.dtype)).numpy) for x in operands)
        return np.asarray(self.numpy(*widened)).astype(dtype)

    def gradient(self, dy: Value, y: Value, *operands: Value) -> tuple[Value | None, ...]:
        return self.derivative(dy, y, *operands)

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        result = Apply(y.dtype, self.emit, tuple(read(x, index) for x in y.operands), self.cost)
        # A 16-bit result is rounded even if it stays in a register, so that fusion never changes it.
        return result if working_type(y.dtype) is y.dtype else Cast(y.dtype).of(result)


class Where(Elementwise):
    """Its first operand is a condition, which takes no part in promotion."""

    def promoted(self, *operands: Operand) -> list[Value]:
        return [cast(super().promoted(operands[0])[0], DataType.BOOL), *super().promoted(*operands[1:])]


@dataclass(frozen=True)
class Cast(Inline):
    """The operand converted to `dtype`. Floats round toward zero into integers, saturating; NaN gives 0."""

    dtype: DataType

    @property
    def cost(self) -> int:
        return 1

    def infer(self, x: TensorType) -> TensorType:
        return replace(x, dtype=self.dtype)

    def reference(self, x: HostArray) -> HostArray:
        if not (DataType(x.dtype).is_float and self.dtype.is_integer):
            return x.astype(self.dtype.numpy)
        info, wide = np.iinfo(self.dtype.numpy), np.nan_to_num(x.astype(np.float64))
        inside = np.clip(wide, info.min, np.nextafter(info.max + 1.0, 0)).astype(self.dtype.numpy)
        return np.where(wide >= info.max + 1.0, self.dtype.numpy.type(info.max), inside)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (cast(dy, x.dtype),)

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        return self.of(read(y.operands[0], index))

    def of(self, x: Element) -> Element:
        return Apply(self.dtype, partial(convert, dtype=self.dtype), (x,), self.cost)


def cast(x: Value, dtype: DataType) -> Value:
    return x if x.dtype is dtype else Cast(dtype)(x)


def aligned(*operands: Value) -> list[Value]:
    """`operands`, broadcast to one shape."""
    shape = common_shape(*(x.shape for x in operands))
    return [broadcast(x, shape) for x in operands]


def as_float(x: Value) -> Value:
    """`x` in the type that sums and transcendental functions of it should use: float32, or float64."""
    return cast(x, DataType.FLOAT64 if x.dtype is DataType.FLOAT64 else DataType.FLOAT32)


def norm_from_squares(squares: Value) -> Value:
    """The square root. At 0 it has no gradient, and is given 0 rather than infinity."""
    zero = equal(squares, 0)
    return where(zero, 0, sqrt(where(zero, 1, squares)))


def _native(name: str) -> Callable[..., lang.Value]:
    """The instruction, or the function of the device's maths library, that C calls `name`."""
    return lambda *operands: operands[0].kernel.apply(name, *operands)


def _rounding(name: str) -> Callable[[lang.Value], lang.Value]:
    return lambda x: x.kernel.apply(name, x) if x.dtype.is_float else x


def _add(a: lang.Value, b: lang.Value) -> lang.Value:
    return a | b if a.dtype is DataType.BOOL else a + b


def _multiply(a: lang.Value, b: lang.Value) -> lang.Value:
    return a & b if a.dtype is DataType.BOOL else a * b


def _extreme_gradient(dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    shared = where(equal(a, b), dy * 0.5, dy)
    lost = not_equal(a, b) & equal(y, y)
    return where(lost & equal(y, b), 0, shared), where(lost & equal(y, a), 0, shared)


def _power_gradient(dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return where(equal(b, 0), 0, dy * b * a ** (b - 1)), where(equal(a, 0) & (b >= 0), 0, dy * y * log(a))


def _numpy_power(a: HostArray, b: HostArray) -> HostArray:
    if a.dtype.kind == "f":
        return np.asarray(np.power(a, b))
    return np.where(b < 0, np.where(abs(a) == 1, np.power(a, b % 2), 0), np.power(a, np.maximum(b, 0)))


# fmt: off
_any = partial(Elementwise, domain=Domain.ANY)
_bits = partial(Elementwise, domain=Domain.BITS)
_compare = partial(Elementwise, domain=Domain.ANY, compares=True)
_float = partial(Elementwise, domain=Domain.FLOATS)

add = _any("add", np.add, _add, lambda dy, y, a, b: (dy, dy))
subtract = Elementwise("subtract", np.subtract, operator.sub, lambda dy, y, a, b: (dy, -dy))
multiply = _any("multiply", np.multiply, _multiply, lambda dy, y, a, b: (dy * b, dy * a))
divide = _float("divide", np.divide, operator.truediv, lambda dy, y, a, b: (dy / b, -dy * y / b), cost=4)
fma = Elementwise("fma", lambda a, b, c: a * b + c, kernel_math.fma, lambda dy, y, a, b, c: (dy * b, dy * a, dy))
negative = Elementwise("negative", np.negative, operator.neg, lambda dy, y, x: (-dy,))
absolute = Elementwise("absolute", np.absolute, kernel_math.absolute, lambda dy, y, x: (dy * sign(x),))
sign: Elementwise = Elementwise("sign", lambda x: np.sign(np.nan_to_num(x)), kernel_math.sign, cost=3)
maximum = _any("maximum", np.maximum, kernel_math.maximum, _extreme_gradient, cost=2)
minimum = _any("minimum", np.minimum, kernel_math.minimum, _extreme_gradient, cost=2)
power = Elementwise("power", _numpy_power, kernel_math.power, _power_gradient, cost=LIBRARY_COST)
floor_divide = Elementwise("floor_divide", np.floor_divide, kernel_math.floor_divide, cost=LIBRARY_COST)
remainder = Elementwise("remainder", np.remainder, kernel_math.remainder,
                        lambda dy, y, a, b: (dy, -dy * (a // b)), cost=LIBRARY_COST)
where: Where = Where("where", np.where, lang.Value.select,
              lambda dy, y, mask, a, b: (None, where(mask, dy, 0), where(mask, 0, dy)), domain=Domain.ANY)
# Its gradient asks the result, not the operand, which then need not be kept.
relu = Elementwise("relu", lambda x: np.where(x < 0, 0, x), lambda x: (x < 0).select(0, x),
                   lambda dy, y, x: (where(y <= 0, 0, dy),))

equal = _compare("equal", np.equal, lang.Value.equals)
not_equal = _compare("not_equal", np.not_equal, lang.Value.differs)
less = _compare("less", np.less, operator.lt)
less_equal = _compare("less_equal", np.less_equal, operator.le)

bitwise_and = _bits("bitwise_and", np.bitwise_and, operator.and_)
bitwise_or = _bits("bitwise_or", np.bitwise_or, operator.or_)
bitwise_xor = _bits("bitwise_xor", np.bitwise_xor, operator.xor)
invert = _bits("invert", np.invert, operator.invert)
left_shift = Elementwise("left_shift", np.left_shift, kernel_math.left_shift, domain=Domain.INTEGERS)
right_shift = Elementwise("right_shift", np.right_shift, kernel_math.right_shift, domain=Domain.INTEGERS)

sqrt = _float("sqrt", np.sqrt, _native("sqrt"), lambda dy, y, x: (dy / (y + y),), cost=5)
exp = _float("exp", np.exp, kernel_math.exp, lambda dy, y, x: (dy * y,), cost=20)
expm1 = _float("expm1", np.expm1, kernel_math.expm1, lambda dy, y, x: (dy * (y + 1),), cost=30)
log = _float("log", np.log, kernel_math.log, lambda dy, y, x: (dy / x,), cost=30)
log1p = _float("log1p", np.log1p, kernel_math.log1p, lambda dy, y, x: (dy / (x + 1),), cost=40)
tanh = _float("tanh", np.tanh, kernel_math.tanh, lambda dy, y, x: (dy * (1 - y * y),), cost=25)
erf = _float("erf", np.vectorize(math.erf, otypes=[float]), kernel_math.erf,
             lambda dy, y, x: (dy * (2 / math.sqrt(math.pi)) * exp(-(x * x)),), cost=45)
sigmoid = _float("sigmoid", lambda x: 1 / (1 + np.exp(-x)), kernel_math.sigmoid,
                 lambda dy, y, x: (dy * (y * (1 - y)),), cost=20)
exp2 = _float("exp2", np.exp2, kernel_math.exp2, lambda dy, y, x: (dy * y * math.log(2),), cost=20)
log2 = _float("log2", np.log2, kernel_math.log2, lambda dy, y, x: (dy / (x * math.log(2)),), cost=30)

floor = Elementwise("floor", np.floor, _rounding("floor"))
ceil = Elementwise("ceil", np.ceil, _rounding("ceil"))
rint = Elementwise("rint", np.round, _rounding("rint"))

sin = _float("sin", np.sin, trigonometry.sin, lambda dy, y, x: (dy * cos(x),), cost=60)
cos: Elementwise = _float("cos", np.cos, trigonometry.cos, lambda dy, y, x: (-dy * sin(x),), cost=60)
tan = _float("tan", np.tan, trigonometry.tan, lambda dy, y, x: (dy * (1 + y * y),), cost=80)
arcsin = _float("arcsin", np.arcsin, trigonometry.asin, lambda dy, y, x: (dy / sqrt((1 - x) * (1 + x)),), cost=35)
arccos = _float("arccos", np.arccos, trigonometry.acos, lambda dy, y, x: (-dy / sqrt((1 - x) * (1 + x)),), cost=35)
arctan = _float("arctan", np.arctan, trigonometry.atan, lambda dy, y, x: (dy / (1 + x * x),), cost=25)
sinh = _float("sinh", np.sinh, trigonometry.sinh, lambda dy, y, x: (dy * cosh(x),), cost=60)
cosh: Elementwise = _float("cosh", np.cosh, trigonometry.cosh, lambda dy, y, x: (dy * sinh(x),), cost=50)
arcsinh = _float("arcsinh", np.arcsinh, trigonometry.asinh, lambda dy, y, x: (dy / sqrt(x * x + 1),), cost=60)
arccosh = _float("arccosh", np.arccosh, trigonometry.acosh, lambda dy, y, x: (dy / sqrt((x - 1) * (x + 1)),), cost=60)
arctanh = _float("arctanh", np.arctanh, trigonometry.atanh, lambda dy, y, x: (dy / ((1 - x) * (1 + x)),), cost=50)
# fmt: on
