"""From the scalars that a rank computes for its own samples to those that one process would get for all of them.

A loss is a formula of a few small values: sums over the samples, counts and the like. Ranks combine each of these
*terms*, and then all compute the formula. So a mean is weighted by its own denominator, whether that counts samples,
tokens or labels that are not ignored, and a sum stays a sum.

How a term combines depends on its *degree*, the power of the number of samples that it grows with: 1 for a sum over
them, and 0 for what is taken to be a mean.
"""

from collections.abc import Iterable, Mapping

from ferrule.core.dtypes import DataType
from ferrule.graph.training.samples import Samples
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import Cast, Elementwise, cast, where
from ferrule.ir.joining import Concatenate
from ferrule.ir.leaves import Literal, Size
from ferrule.ir.matmul import MatMul
from ferrule.ir.reductions import Reduce, count
from ferrule.ir.value import Value, ancestry, rebuild
from ferrule.ir.views import View
from ferrule.passes.simplify import uniform_number

LINEAR = (each.add, each.subtract, each.negative, each.maximum, each.minimum, each.where)
MOST_IN_TERM = 2**16  # Elements. A total for each class or feature fits, and a step hardly notices their exchange.


class Scalars:
    """The `terms` behind some scalar `results`, each with its degree."""

    def __init__(self, results: Iterable[Value], samples: Samples) -> None:
        self._samples = samples
        self._degrees: dict[Value, int] = {}
        self._formulas: set[Value] = set()
        self._totals: set[Value] = set()
        """The small values that are sums along the named axis of samples, or follow from some."""
        self.undivided: dict[Value, Value] = {}
        """For each value that follows from one of `samples.sums` which no count divides: that sum."""
        needed = set(results)
        values = ancestry(needed)
        for value in values:
            self._classify(value)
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

    def _classify(self, value: Value) -> None:
        degree, is_sum = self._degree(value), value in self._samples.sums
        opaque = self._is_opaque(value, degree)
        self._degrees[value] = 0 if opaque else degree
        if _is_small(value) and (self._summed(value) or not self._totals.isdisjoint(value.operands)):
            self._totals.add(value)
        if not (opaque or is_sum) and self._is_formula(value):
            self._formulas.add(value)
        sums = [value] if is_sum else [self.undivided[x] for x in value.operands if x in self.undivided]
        is_ratio = opaque or (value.op is each.divide and degree == 0)
        if sums and not is_ratio and value.dtype is not DataType.BOOL:
            self.undivided[value] = sums[0]

    def _is_formula(self, value: Value) -> bool:
        """Whether `value` is computed from scalars or totals that can be combined: floats, or formulas of those."""
        return (
            isinstance(value.op, Literal | Elementwise | Cast | View | Concatenate | Reduce)
            and (value in self._totals or all(x.size == value.size == 1 for x in value.operands))
            and all(map(_is_small, value.operands))
            and all(x.dtype.is_float or (x.dtype is DataType.BOOL and x in self._formulas) for x in value.operands)
        )

    def _summed(self, value: Value) -> int:
        """The degree of the number of terms that `value` adds up."""
        match value.op:
            case Reduce(each.add, axes):
                return self._samples.power(count(value.operands[0], axes))
            case MatMul() if not self._samples.power(value.size):
                return self._samples.power(value.operands[0].shape[-1])
        return 0

    def _degree(self, value: Value) -> int:
        degrees = [self._degrees[operand] for operand in value.operands]
        if value in self._samples.sums:
            return 1
        match value.op:
            case Size(dim):
                return self._samples.power(dim)
            case Reduce(each.add) | MatMul() | each.multiply:
                return sum(degrees) + self._summed(value)
            case each.divide:
                return degrees[0] - degrees[1]
        if isinstance(value.op, View | Cast | Concatenate) or value.op in LINEAR:
            pairs = zip(value.operands, degrees, strict=True)
            return max(
                (degree for x, degree in pairs if uniform_number(x) is None and x.dtype is not DataType.BOOL), default=0
            )
        return 0

    def _is_opaque(self, value: Value, degree: int) -> bool:
        """Whether `value` is a quotient of which only one side can be seen to grow with the samples. The dividend may
        come from a loop, say, and along an axis without a name their count is just a number. It is then a mean as it
        stands."""
        if value.op not in (each.divide, each.multiply) or self._samples.power(value.size):
            return False
        divisor = uniform_number(value.operands[1]) if value.op is each.divide else None
        if degree == 1 and (total := self.undivided.get(value.operands[0])) is not None:
            return divisor in self._samples.sums[total]
        unknown = any(
            self._degrees[x] == 0 and uniform_number(x) is None and x not in self._totals for x in value.operands
        )
        return unknown and (degree < 0 or (divisor is not None and self._samples.axis is None))


def _is_small(value: Value) -> bool:
    return isinstance(value.size, int) and value.size <= MOST_IN_TERM


def _scaled(x: Value, factor: Value, power: int) -> Value:
    for _ in range(abs(power)):
        x = x * factor if power > 0 else x / factor
    return x
