"""Integers that may be symbolic: the sizes of named axes, and the positions that loops visit.

A `Dim` is an `int` or a `Symbolic`: a polynomial, in canonical form, over symbols, floor quotients,
minima and maxima. A remainder is written `n - d * (n // d)`, so taking an index apart and putting it
together again cancels by plain algebra. Every symbol has a range, which the rules use. There is no
solver: two `Dim`s that compare unequal may still have equal values.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, TypeAlias

from ferrule.core.cached import cached_property
from ferrule.core.errors import DataTypeError, ShapeError
from ferrule.core.limits import MOST_FACTORS

Monomial: TypeAlias = "tuple[Atom, ...]"
Interval: TypeAlias = tuple[float, float]

OPEN = 2**42
"""The upper end of a size that belongs to no bucket, in a plan that serves all sizes."""
LONG_FORMULA = 1000  # Characters.


class Atom(str):
    """A factor that algebra cannot open. Its text identifies it, and gives it its order and hash."""

    interval: Interval
    symbols: frozenset[Symbol]


class Symbol(Atom):
    """A named integer from `low` to `high`. A loop's symbol also knows its `extent`, which may be symbolic."""

    name: str
    extent: Dim | None

    def __new__(cls, name: str, low: float = 0, high: float = math.inf, extent: Dim | None = None) -> Symbol:
        self = super().__new__(cls, f"{name!r}[{low:.0f},{high:.0f},{_identity(extent or 0)}]")
        self.name, self.extent, self.interval, self.symbols = name, extent, (low, high), frozenset([self])
        return self

    @cached_property
    def dim(self) -> Symbolic:
        return Symbolic({(self,): 1})


class Compound(Atom):
    """`floordiv`, `min` or `max` of two `Dim`s."""

    function: str
    operands: tuple[Dim, Dim]

    def __new__(cls, function: str, a: Dim, b: Dim, interval: Interval) -> Compound:
        self = super().__new__(cls, f"{function}({_identity(a)},{_identity(b)})")
        _check_formula(len(self) // 10)  # A factor's text is longer than that.
        self.function, self.operands, self.interval = function, (a, b), interval
        self.symbols = symbols_of(a) | symbols_of(b)
        return self


class Symbolic:
    """A size that depends on named axes. It adds, multiplies and floor-divides like an `int`."""

    __array_ufunc__ = None

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items()))
        self._hash = hash(tuple(self.terms.items()))

    def __eq__(self, other: object) -> bool:
        return self.terms == other.terms if isinstance(other, Symbolic) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbolic):
            return self._with_foreign(operator.add, other)
        if not other:
            return self
        return _polynomial([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbolic):
            return self._with_foreign(operator.mul, other)
        if isinstance(other, int) and other:
            return self if other == 1 else Symbolic({atoms: factor * other for atoms, factor in self.terms.items()})
        _check_formula(_factors(self) * _factors(other))
        return _polynomial(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms.items()
            for right, b in terms_of(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Symbolic) else self._with_foreign(operator.sub, other)

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbolic):
            return self._with_foreign(operator.floordiv, other)
        return floordiv(-self, -other) if isinstance(other, int) and other < 0 else floordiv(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return floordiv(other, self) if isinstance(other, int) else self._with_foreign(lambda a, b: b // a, other)

    def __mod__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbolic):
            return self._with_foreign(operator.mod, other)
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __pow__(self, exponent: int) -> Dim:
        if isinstance(exponent, Integral) and int(exponent) >= 0:
            _check_formula(int(exponent))
            return product([self] * int(exponent))
        return self._needs_value(exponent)

    def _with_foreign(self, operation: Callable[[Any, Any], Dim], other: object) -> Dim:
        return operation(self, int(other)) if isinstance(other, Integral) else self._needs_value(other)

    def _needs_value(self, other: object = 0) -> Dim:
        """Refuse what only a number can do, unless `other` is something, such as a tensor, that may know how."""
        if not isinstance(other, Real | Symbolic):
            return NotImplemented  # type: ignore[no-any-return]
        raise DataTypeError(
            f"the size {self} is not known until the graph runs, so it takes only +, -, *, // and % with integers. "
            "For anything else, make it a tensor with Graph.constant."
        )

    __truediv__ = __rtruediv__ = __rpow__ = __lt__ = __le__ = __gt__ = __ge__ = _needs_value
    __int__ = __float__ = __index__ = _needs_value

    def __repr__(self) -> str:
        parts = []
        for monomial, coefficient in reversed(self.terms.items()):
            factors = [_show(atom) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            parts.append(("- " if coefficient < 0 else "+ ") + "*".join(factors))
        return " ".join(parts).removeprefix("+ ")

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for monomial in self.terms for atom in monomial))

    @cached_property
    def interval(self) -> Interval:
        low, high = 0.0, 0.0
        for monomial, coefficient in self.terms.items():
            term: Interval = (coefficient, coefficient)
            for atom in monomial:
                ends = [x * y if x and y else 0 for x in term for y in atom.interval]
                term = min(ends), max(ends)
            low, high = low + term[0], high + term[1]
        tighter = _interval_as_remainder(self) or (low, high)
        return max(low, tighter[0]), min(high, tighter[1])


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]


def _identity(dim: Dim) -> str:
    """Text that tells `dim` from every other, which its `repr` does not: that leaves out ranges."""
    return "+".join("*".join((str(factor), *atoms)) for atoms, factor in terms_of(dim).items())


def _factors(dim: Dim) -> int:
    return len(terms := terms_of(dim)) + sum(map(len, terms))


def _check_formula(factors: int) -> None:
    """A few operations can double a formula again and again."""
    if factors > MOST_FACTORS:
        raise ShapeError(f"the formula for a size would have more than {MOST_FACTORS:,} factors, which is the limit.")


def _show(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return atom.name if atom.name.removeprefix("$").isidentifier() else repr(atom.name)
    assert isinstance(atom, Compound)
    if atom.function != "floordiv":
        return f"{atom.function}{atom.operands}"
    a, b = (f"({dim})" if " " in repr(dim) or "*" in repr(dim) else dim for dim in atom.operands)
    return f"({a} // {b})"


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    total = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}
    return Symbolic(total) if any(total) else total.get((), 0)


def _interval_as_remainder(dim: Symbolic) -> Interval | None:
    """Bound `rest + k * (n % d)` by its parts: term by term, `n` and `-d * (n // d)` would not cancel."""
    for monomial, coefficient in dim.terms.items():
        match monomial:
            case (Compound(function="floordiv", operands=(n, int(d))),) if coefficient % d == 0:
                times = -coefficient // d
                rest = dim - times * (n - d * Symbolic({monomial: 1}))
                if len(terms_of(rest)) + 2 <= len(dim.terms):
                    low, high = interval_of(rest)
                    return low + min(0, times * (d - 1)), high + max(0, times * (d - 1))
    return None


def terms_of(dim: Dim) -> Mapping[Monomial, int]:
    """The coefficient of each product of atoms."""
    return dim.terms if isinstance(dim, Symbolic) else {(): dim} if dim else {}


def symbols_of(dim: Dim) -> frozenset[Symbol]:
    return dim.symbols if isinstance(dim, Symbolic) else frozenset()


def as_symbol(dim: Dim) -> Symbol | None:
    """The symbol that `dim` is, if it is nothing more."""
    match list(terms_of(dim).items()):
        case [((Symbol() as symbol,), 1)]:
            return symbol
    return None


def interval_of(dim: Dim) -> Interval:
    return dim.interval if isinstance(dim, Symbolic) else (dim, dim)


def bound(dim: Dim) -> int:
    """A number that the size `dim` never exceeds. Its named axes must have finite ranges."""
    return max(0, int(interval_of(dim)[1]))


def is_long(dim: Dim) -> bool:
    """Whether the formula of `dim` is long enough that repeating it in another should be avoided."""
    return len(_identity(dim)) > LONG_FORMULA


def is_open(dim: Dim) -> bool:
    """Whether `dim` depends on a size that may be as large as `OPEN`, so that no memory can be set aside for it."""
    return any(symbol.interval[1] >= OPEN for symbol in symbols_of(dim))


@lru_cache(maxsize=8192)
def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` can be shown. False means only that it cannot."""
    slack = b - a
    if interval_of(slack)[0] >= 0:
        return True
    # A loop's symbol that only ever lowers the slack does its worst at the end of its extent.
    for symbol in sorted(symbols_of(slack)):
        rate = coefficient(slack, symbol)
        if isinstance(symbol.extent, Symbolic) and rate is not None and interval_of(rate)[1] <= 0:
            return at_most(0, substitute(slack, {symbol: symbol.extent - 1}))
    return False


def coefficient(dim: Dim, symbol: Symbol) -> Dim | None:
    """How much `dim` grows when `symbol` grows by one, or None if that is not the same everywhere."""
    rate = []
    for monomial, factor in terms_of(dim).items():
        holders = [atom for atom in monomial if symbol in atom.symbols]
        if holders == [symbol]:
            rate.append((tuple(atom for atom in monomial if atom != symbol), factor))
        elif holders:
            return None
    return _polynomial(rate)


def _compound(function: str, a: Dim, b: Dim, interval: Interval) -> Dim:
    if interval[0] == interval[1]:
        return int(interval[0])
    return Symbolic({(Compound(function, a, b, interval),): 1})


def _extreme(pick: Callable[[Any, Any], Any], a: Dim, b: Dim) -> Dim:
    """`pick`, which is `min` or `max`, of two `Dim`s."""
    for low, high in ((a, b), (b, a)):
        if at_most(low, high):
            return low if pick is min else high
    common = math.gcd(*terms_of(a).values(), *terms_of(b).values())
    if common > 1:  # Kept outside, where it shows that the result is a whole number of vectors or tiles.
        return _extreme(pick, a // common, b // common) * common
    a, b = sorted((a, b), key=_identity)
    (a_low, a_high), (b_low, b_high) = interval_of(a), interval_of(b)
    return _compound(pick.__name__, a, b, (pick(a_low, b_low), pick(a_high, b_high)))


def minimum(a: Dim, b: Dim) -> Dim:
    return _extreme(min, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return _extreme(max, a, b)


@lru_cache(maxsize=8192)
def floordiv(n: Dim, d: Dim) -> Dim:
    """`n // d` for a size `d`. A divisor below 1 counts as 1: it comes from a tensor with no elements."""
    if isinstance(d, Symbolic):
        whole, rest = _long_division(n, d)
        if rest == 0 or (at_most(0, rest) and at_most(rest, d - 1)):
            return whole
        return _quotient(n, d)
    if isinstance(n, int) or d <= 1:
        return n // max(d, 1) if isinstance(n, int) else n
    whole, rest = _split(n, d)
    if isinstance(rest, int):
        return whole
    match [term for term in rest.terms.items() if term[0]]:
        case [((Compound(function="floordiv", operands=(inner, int(first))),), 1)]:
            return whole + floordiv(inner + rest.terms.get((), 0) * first, first * d)
    for common in sorted({math.gcd(d, factor) for factor in rest.terms.values()} - {1}, reverse=True):
        coarse, fine = _split(rest, common)
        if at_most(0, fine) and at_most(fine, common - 1):
            return whole + floordiv(coarse, d // common)
    return whole + _quotient(rest, d)


def _split(n: Symbolic, d: int) -> tuple[Dim, Dim]:
    """`whole` and `rest` with `n == d * whole + rest`, where `rest` has no term that `d` divides."""
    whole = _polynomial((atoms, c // d) for atoms, c in n.terms.items() if c % d == 0 or not atoms)
    return whole, n - whole * d


def _long_division(n: Dim, d: Symbolic) -> tuple[Dim, Dim]:
    """`whole` and `rest` with `n == d * whole + rest`, where `d`'s leading term divides no term of `rest`."""
    leading = max(d.terms, key=lambda atoms: (len(atoms), atoms))
    whole: Dim = 0
    while True:
        step = _polynomial(
            (tuple((Counter(atoms) - Counter(leading)).elements()), factor // d.terms[leading])
            for atoms, factor in terms_of(n).items()
            if Counter(leading) <= Counter(atoms) and factor % d.terms[leading] == 0
        )
        if step == 0:
            return whole, n
        whole, n = whole + step, n - step * d


def _quotient(n: Dim, d: Dim) -> Dim:
    divisors = [max(end, 1) for end in interval_of(d)]
    ends = [x if math.isinf(x) else x // y for x in interval_of(n) for y in divisors]
    return _compound("floordiv", n, d, (min(ends), max(ends)))


def ceildiv(n: Dim, d: Dim) -> Dim:
    return floordiv(n + d - 1, d)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


FUNCTIONS: Mapping[str, Callable[[Dim, Dim], Dim]] = {"floordiv": floordiv, "min": minimum, "max": maximum}
OF_NUMBERS: Mapping[str, Callable[[int, int], int]] = {"floordiv": lambda n, d: n // max(d, 1), "min": min, "max": max}
"""The same without the caches, which every new size would add to."""


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """`dim` with symbols replaced, simplified afresh."""
    if isinstance(dim, int) or dim.symbols.isdisjoint(values):
        return dim

    def replace(atom: Atom) -> Dim:
        if isinstance(atom, Compound) and not atom.symbols.isdisjoint(values):
            return FUNCTIONS[atom.function](*(substitute(operand, values) for operand in atom.operands))
        return values[atom] if atom in values else Symbolic({(atom,): 1})  # type: ignore[index]

    products = (product(map(replace, atoms)) * factor for atoms, factor in dim.terms.items())
    return _polynomial(term for part in products for term in terms_of(part).items())


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The value of `dim`, given the value of each of its symbols by name."""
    if isinstance(dim, int):
        return dim

    def value(atom: Atom) -> Any:
        if isinstance(atom, Compound):
            a, b = atom.operands
            return OF_NUMBERS[atom.function](evaluate(a, sizes), evaluate(b, sizes))
        assert isinstance(atom, Symbol)
        return sizes[atom.name]

    return sum(math.prod(map(value, atoms), start=factor) for atoms, factor in dim.terms.items())


@lru_cache(maxsize=8192)
def counter(name: str, extent: Dim) -> Dim:
    """A position from 0 up to `extent`, as a loop visits them."""
    return 0 if extent in (0, 1) else Symbol(name, 0, interval_of(extent)[1] - 1, extent).dim


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major position of `index` in `shape`."""
    return _ravel(tuple(index), tuple(shape))


@lru_cache(maxsize=8192)
def _ravel(index: Shape, shape: Shape) -> Dim:
    position: Dim = 0
    for coordinate, extent in zip(index, shape, strict=True):
        position = position * extent + coordinate
    return position


def dot(index: Sequence[Dim], strides: Sequence[Dim]) -> Dim:
    """The offset of `index` in an array with `strides`."""
    return sum(at * stride for at, stride in zip(index, strides, strict=True))


def unravel(position: Dim, shape: Sequence[Dim], divide: Callable[[Dim, Dim], Dim] = floordiv) -> Shape:
    """The index in `shape` of a row-major `position`, which must lie inside it."""
    if len(shape) > 1 and isinstance(shape[0], int) and shape[0] == 1:  # No division is needed to find a 0.
        return 0, *unravel(position, shape[1:], divide)
    index = []
    for extent in reversed(shape[1:]):
        above = divide(position, extent)
        index.append(position - above * extent)
        position = above
    return (0 if isinstance(shape[0], int) and shape[0] == 1 else position, *reversed(index)) if shape else ()


def to_json(dim: Dim) -> Any:
    """`dim` as an integer or as `{"sum": [[coefficient, factor, ...], ...]}`."""

    def factor(atom: Atom) -> Any:
        if isinstance(atom, Compound):
            return [atom.function, *map(to_json, atom.operands)]
        assert isinstance(atom, Symbol)
        return atom.name

    if isinstance(dim, int):
        return dim
    return {"sum": [[times, *map(factor, atoms)] for atoms, times in dim.terms.items()]}


def from_json(data: Any) -> Dim:
    """The inverse of `to_json`. Symbols come back as named axes, which may have any size."""
    match data:
        case int():
            return data
        case str():
            return Symbol(data).dim
        case [str(function), a, b]:
            return FUNCTIONS[function](from_json(a), from_json(b))
        case {"sum": list(terms)}:
            return sum(product(map(from_json, term)) for term in terms)
    raise ValueError(f"{data!r} is not a size")
