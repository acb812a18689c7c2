"""Reading a quantized matrix inside a written schedule, on any device."""

from collections.abc import Iterator
from typing import NamedTuple

from ferrule.codegen.frame import Frame
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.ir.quantized import Packing
from ferrule.lang.indexing import Guards
from ferrule.lang.kernel import Value
from ferrule.lang.math import fma

FLOAT = DataType.FLOAT32
HALF_WORD = 16
FRACTION, BIAS = 23, 127  # Of a float32.


class Scaling(NamedTuple):
    """What turns the levels of a group into values, in float32."""

    scale: Value
    zero_point: Value | None
    minimum: Value | None

    def add_to(self, total: Value, dot: Value, plain: Value) -> Value:
        """`total` plus the sum of values times some terms, from that of levels times them, and their `plain` sum."""
        total = fma(dot if self.zero_point is None else fma(-self.zero_point, plain, dot), self.scale, total)
        return total if self.minimum is None else fma(self.minimum, plain, total)


class Decoder:
    """The parts of the matrix are the scheduled primitive's operands after the first."""

    def __init__(self, frame: Frame, packing: Packing) -> None:
        self.frame, self.packing = frame, packing
        self.numbers = packing.parts(range(1, len(frame.group.operands)))

    def word(self, row: Dim, word: Dim, guards: Guards = ()) -> Value:
        return self.frame.operand(self.numbers.codes, (row, word), guards).splat()

    def scaling(self, row: Dim, group: Dim, guards: Guards = ()) -> Scaling:
        def read(number: int) -> Value:
            return self.frame.operand(number, (row, group), guards).cast(FLOAT)

        zero_point, minimum = (None if n is None else read(n) for n in (self.numbers.zero_points, self.numbers.minima))
        return Scaling(read(self.numbers.scales), zero_point, minimum)

    def unsigned_levels(self, word: Value) -> Iterator[Value]:
        """The level of each code in `word` plus the packing's zero."""
        for position in range(0, 2 * HALF_WORD, self.packing.bits):
            code = ((word >> position) & (2**self.packing.bits - 1)).bitcast(DataType.INT32)
            yield code.cast(FLOAT) if self.numbers.table is None else self._look_up(code)

    def levels(self, word: Value) -> Iterator[Value]:
        """The level of each code in `word`, for a device that converts slowly and has registers for many constants."""
        if self.numbers.table is not None:
            yield from self.unsigned_levels(word)
            return
        mask, zero = 2**self.packing.bits - 1, self.packing.zero
        for position in range(0, 2 * HALF_WORD, self.packing.bits):
            # Under an exponent that makes its lowest bit 1, a code is a float without being shifted or converted.
            half, low = word >> HALF_WORD if position >= HALF_WORD else word, position % HALF_WORD
            raised = (half & (mask << low)) | ((BIAS + FRACTION - low) << FRACTION)
            yield raised.bitcast(FLOAT) - float(2 ** (FRACTION - low) + zero)

    def values(self, word: Value, scaling: Scaling) -> Iterator[Value]:
        """What each code in `word` stands for."""
        for level in self.unsigned_levels(word):
            level = level - self.packing.zero if self.packing.zero else level
            level = level if scaling.zero_point is None else level - scaling.zero_point
            yield level * scaling.scale if scaling.minimum is None else fma(level, scaling.scale, scaling.minimum)

    def _look_up(self, codes: Value) -> Value:
        frame, lanes, count = self.frame, self.frame.kernel.lanes, 2**self.packing.bits
        assert self.numbers.table is not None
        if count > 2 * lanes:
            return frame.operand(self.numbers.table, (frame.indexer.bind(codes.cast(frame.kernel.index_type), count),))
        first, *second = (half.permute(codes & (lanes - 1)) for half in self._table())
        return (codes < lanes).select(first, second[0]) if second else first

    def _table(self) -> list[Value]:
        """A short table in one vector or two."""
        lane, count = self.frame.indexer.lane.dim, 2**self.packing.bits
        assert self.numbers.table is not None
        starts = range(0, count, self.frame.kernel.lanes)
        return [self.frame.operand(self.numbers.table, (at + lane,), (count - 1 - at - lane,)) for at in starts]
