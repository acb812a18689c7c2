"""Arithmetic on arrays that hold sizes of named axes. A Boolean that depends on one is a size that is 0 or 1."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from ferrule.core import dims
from ferrule.core.dims import Dim, Symbolic
from ferrule.core.dtypes import DataType

FINEST = 1024  # A float with a larger denominator would make a product with a size round.


class Undecided(Exception):
    """The value is not known before the graph runs, or is not one that a `Dim` can express."""


@dataclass(frozen=True)
class Ratio:
    """A float that depends on sizes. Exporters compute the length of a resized axis with these."""

    above: Dim
    below: int


def _ratio(x: Ratio | float) -> Ratio:
    if isinstance(x, Ratio):
        return x
    if x * FINEST % 1 != 0:
        raise Undecided
    return Ratio(*Fraction(float(x)).as_integer_ratio())


def _at_most(a: Dim, b: Dim) -> Dim:
    return dims.minimum(dims.maximum(b - a + 1, 0), 1)


def _equal(a: Dim, b: Dim) -> Dim:
    return _at_most(a, b) * _at_most(b, a)


def _absolute(a: Dim) -> Dim:
    return dims.maximum(a, -a)


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if b == 0 or (isinstance(b, Symbolic) and not dims.at_most(0, b)):
        raise Undecided
    return a // b


def _divide(a: Ratio, b: Ratio) -> Ratio:
    if isinstance(b.above, Symbolic) or b.above <= 0:
        raise Undecided
    return Ratio(a.above * b.below, a.below * b.above)


def _exactly(a: Ratio) -> Ratio:
    """`a`, if floats hold it without rounding. One that they do not hold is good only for `floor` and `ceil`."""
    if FINEST % a.below:
        raise Undecided
    return a


def _on_ratios(function: Callable[..., Ratio]) -> Callable[..., Ratio]:
    return lambda *operands: function(*(_exactly(_ratio(x)) for x in operands))


INTEGERS: Mapping[str, Callable[..., Dim]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "negative": lambda a: -a,
    "absolute": _absolute,
    "sign": lambda a: dims.minimum(dims.maximum(a, -1), 1),
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: a - _floor_divide(a, b) * b,
    "minimum": dims.minimum,
    "maximum": dims.maximum,
    "less": lambda a, b: _at_most(a + 1, b),
    "less_equal": _at_most,
    "equal": _equal,
    "not_equal": lambda a, b: 1 - _equal(a, b),
    "where": lambda condition, a, b: condition * a + (1 - condition) * b,
}
BOOLEANS: Mapping[str, Callable[..., Dim]] = {
    **{name: INTEGERS[name] for name in ("minimum", "maximum", "equal", "not_equal", "where")},
    "add": dims.maximum,
    "bitwise_or": dims.maximum,
    "bitwise_and": dims.minimum,
    "bitwise_xor": INTEGERS["not_equal"],
    "invert": lambda a: 1 - a,
}
FLOATS: Mapping[str, Callable[..., Ratio]] = {
    "add": _on_ratios(lambda a, b: Ratio(a.above * b.below + b.above * a.below, a.below * b.below)),
    "subtract": _on_ratios(lambda a, b: Ratio(a.above * b.below - b.above * a.below, a.below * b.below)),
    "multiply": _on_ratios(lambda a, b: Ratio(a.above * b.above, a.below * b.below)),
    "divide": _on_ratios(_divide),
    "floor": lambda x: Ratio(_ratio(x).above // _ratio(x).below, 1),
    "ceil": lambda x: Ratio(dims.ceildiv(_ratio(x).above, _ratio(x).below), 1),
}


def function(name: str, dtype: DataType) -> Callable[..., Any]:
    """The element-wise primitive `name`, for operands of `dtype`."""
    table = FLOATS if dtype.is_float else BOOLEANS if dtype is DataType.BOOL else INTEGERS
    if name not in table:
        raise Undecided
    return table[name]


def convert(x: Any, dtype: DataType) -> Any:
    """One element as `dtype`, which must be wide enough for any size."""
    if not isinstance(x, Ratio | Symbolic):
        return float(x) if dtype.is_float else int(bool(x) if dtype is DataType.BOOL else x)
    if dtype is DataType.BOOL:
        return 1 - _equal(x.above if isinstance(x, Ratio) else x, 0)
    if dtype.itemsize < 4:
        raise Undecided
    if dtype.is_float:
        return x if isinstance(x, Ratio) else Ratio(x, 1)
    if isinstance(x, Ratio):  # Toward zero.
        return dims.maximum(x.above, 0) // x.below - dims.maximum(-x.above, 0) // x.below
    return x


def settled(x: Any) -> Any:
    """`x` as a plain number, if it no longer depends on a size."""
    return x.above / x.below if isinstance(x, Ratio) and isinstance(x.above, int) else x
