"""From the scalars that a rank computes for its own samples to those that one process would get for all of them.

A loss is a formula of a few scalars: sums over the samples, counts and the like. Ranks combine each of these *terms*,
and then all compute the formula. So a mean is weighted by its own denominator, whether that counts samples, tokens or
labels that are not ignored, and a sum stays a sum.

How a term combines depends on its *degree*, the power of the number of samples that it grows with: 1 for a sum over
them, and 0 for what is taken to be a mean.
"""

from collections.abc import Iterable, Mapping

from ferrule.core import dims
from ferrule.core.dims import Dim, Symbol
from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import Cast, Elementwise, cast, where
from ferrule.ir.leaves import Literal, Size
from ferrule.ir.reductions import Reduce, count
from ferrule.ir.value import Value, ancestry, rebuild
from ferrule.ir.views import View
from ferrule.passes.simplify import uniform_number

LINEAR = (each.add, each.subtract, each.negative, each.maximum, each.minimum, each.where)


class Scalars:
    """The `terms` behind some scalar `results`, each with its degree. `axis` is that of the samples, if it is named."""

    def __init__(self, results: Iterable[Value], axis: Symbol | None) -> None:
        self._axis = axis
        self._degrees: dict[Value, int] = {}
        self._formulas: set[Value] = set()
        needed = set(results)
        values = ancestry(needed)
        for value in values:
            degree = self._degree(value)
            opaque = self._is_opaque(value, degree)
            self._degrees[value] = 0 if opaque else degree
            if not opaque and self._is_formula(value):
                self._formulas.add(value)
        for value in reversed(values):
            if value in needed and value in self._formulas:
                needed.update(value.operands)
        self._values = [value for value in values if value in needed]
        terms = ((value, self._degrees[value]) for value in self._values if value not in self._formulas)
        # Of integers, only counts can be combined. The others stay each rank's own.
        self.terms = {x: degree for x, degree in terms if x.dtype.is_float or (x.dtype.is_integer and degree == 1)}

    def contributions(self, samples: Value) -> list[Value]:
        """What a rank with that many `samples` adds to the sum for each term."""
        some = samples > 0  # A mean of no samples is NaN.
        divisor = where(some, samples, 1)
        return [where(some, _scaled(cast(x, samples.dtype), divisor, 1 - power), 0) for x, power in self.terms.items()]

    def combined(self, sums: Iterable[Value], samples: Value) -> Mapping[Value, Value]:
        """The whole batch's value for each result and all between it and its terms, given the sums over the ranks."""
        terms = {
            x: cast(_scaled(total, samples, power - 1), x.dtype)
            for (x, power), total in zip(self.terms.items(), sums, strict=True)
        }
        return dict(zip(self._values, rebuild(self._values, terms), strict=True))

    def _is_formula(self, value: Value) -> bool:
        """Whether `value` is computed from scalars that can be combined: floats, or formulas of those."""
        return isinstance(value.op, Literal | Elementwise | Cast | View) and all(
            x.size == value.size == 1 and (x.dtype.is_float or (x.dtype is DataType.BOOL and x in self._formulas))
            for x in value.operands
        )

    def _degree(self, value: Value) -> int:
        degrees = [self._degrees[operand] for operand in value.operands]
        match value.op:
            case Size(dim):
                return self._power(dim)
            case Reduce(each.add, axes):
                return degrees[0] + self._power(count(value.operands[0], axes))
            case each.multiply:
                return sum(degrees)
            case each.divide:
                return degrees[0] - degrees[1]
        if isinstance(value.op, View | Cast) or value.op in LINEAR:
            pairs = zip(value.operands, degrees, strict=True)
            return max(
                (degree for x, degree in pairs if uniform_number(x) is None and x.dtype is not DataType.BOOL), default=0
            )
        return 0

    def _is_opaque(self, value: Value, degree: int) -> bool:
        """Whether `value` is a quotient whose dividend may be a sum over the samples that cannot be seen as one, such
        as a product of matrices, or a sum along an axis without a name. It is then a mean as it stands."""
        if value.op not in (each.divide, each.multiply) or self._power(value.size):
            return False
        unknown = [x for x in value.operands if self._degrees[x] == 0 and uniform_number(x) is None]
        by_number = value.op is each.divide and uniform_number(value.operands[1]) is not None
        return bool(unknown) and (degree < 0 or (by_number and self._axis is None))

    def _power(self, dim: Dim) -> int:
        return max((sum(self._axis in atom.symbols for atom in atoms) for atoms in dims.terms_of(dim)), default=0)


def _scaled(x: Value, factor: Value, power: int) -> Value:
    for _ in range(abs(power)):
        x = x * factor if power > 0 else x / factor
    return x
