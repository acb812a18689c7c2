"""Python's operators, written once for tensors, IR values and kernel values."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from ferrule.core.errors import DataTypeError

T = TypeVar("T", bound="Operators")

_REFLECTIONS: dict[np.ufunc, str] = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__",
    np.bitwise_or: "__ror__",
    np.bitwise_xor: "__rxor__",
    np.left_shift: "__rlshift__",
    np.right_shift: "__rrshift__",
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
    np.equal: "__eq__",
    np.not_equal: "__ne__",
}
"""For the function behind each operator of an array, the method of its right operand that does the same."""


def operator_of_array(self: "Operators", ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    """An `__array_ufunc__` for what users compute with: `array + x` works, and `np.exp(x)` says why it does not."""
    if method != "__call__" or options or ufunc not in _REFLECTIONS or operands[0] is self:
        raise DataTypeError(
            f"NumPy's {ufunc.__name__} needs values, but a {type(self).__name__} has none until it runs. Use "
            "operators, and the functions in fr, or within a kernel those in fr.lang."
        )
    other = operands[0]  # NumPy turns its scalars into arrays on the way here.
    return getattr(self, _REFLECTIONS[ufunc])(other[()] if isinstance(other, np.ndarray) else other)


def _forward(name: str) -> Callable[[T, Any], T]:
    def method(self: T, other: Any) -> T:
        return self._operate(name, self, other)

    return method


def _reflected(name: str) -> Callable[[T, Any], T]:
    def method(self: T, other: Any) -> T:
        return self._operate(name, other, self)

    return method


class Operators:
    """Sends each operator to `_operate` under NumPy's name for it. `==` keeps its meaning of identity."""

    __slots__ = ()
    __array_ufunc__: Any = None  # Makes `array + value` call `value.__radd__` once, not once per element.

    def _operate(self, name: str, *operands: Any) -> Self:
        raise NotImplementedError

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _forward("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _forward("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _forward("power"), _reflected("power")
    __and__, __rand__ = _forward("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _forward("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _forward("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _forward("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _forward("right_shift"), _reflected("right_shift")
    __lt__, __gt__ = _forward("less"), _reflected("less")
    __le__, __ge__ = _forward("less_equal"), _reflected("less_equal")

    def __pos__(self) -> Self:
        return self

    def __neg__(self) -> Self:
        return self._operate("negative", self)

    def __abs__(self) -> Self:
        return self._operate("absolute", self)

    def __invert__(self) -> Self:
        return self._operate("invert", self)
