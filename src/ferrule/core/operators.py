"""Python's operators, written once for tensors, IR values and kernel values."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

T = TypeVar("T", bound="Operators")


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
    __array_ufunc__ = None  # Makes `array + value` call `value.__radd__` once, not once per element.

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
