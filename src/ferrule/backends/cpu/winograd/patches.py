"""How a convolution is cut into patches, and the transforms between a square of numbers and its points.

A filter or a patch of the result is taken for a polynomial, whose points are its values at 0, at pairs of opposite
numbers, and at infinity. The image's transform is the transposed interpolation from the same places.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.codegen.frame import Frame
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.ir.windows import Slides, counts
from ferrule.lang.kernel import Pointer, Value
from ferrule.lang.math import fma

FLOAT = DataType.FLOAT32
TAPS = 3
PAIRS = {2: (1.0,), 4: (0.625, 1.5)}
"""By the side of a patch. The usual 1 and 2 would make the errors of the larger side several times as large."""
MOST_SHARE = 0.8  # Of a direct convolution's cost. Saving less is not worth the larger error.
VISIT_COST = 200  # Multiply-adds for each point that take as long as finding a patch and starting its loops.

Square = list[list[Value]]


@dataclass(frozen=True)
class Patches:
    """The squares of `side` by `side` results of a convolution of `batch` images, taken in blocks of `block`."""

    batch: Dim
    slides: Slides
    side: int
    block: int = 1

    @property
    def reach(self) -> int:
        return self.side + TAPS - 1

    @property
    def points(self) -> int:
        return self.reach**2

    @property
    def shape(self) -> Shape:
        return self.batch, *(dims.ceildiv(count, self.side) for count in counts(self.slides))

    @property
    def count(self) -> Dim:
        return dims.product(self.shape)

    @property
    def blocks(self) -> Dim:
        return dims.ceildiv(self.count, self.block)

    def members(self, block: Dim) -> Dim:
        """The number of patches in a block."""
        return dims.minimum(self.block, self.count - block * self.block)

    def corner(self, frame: Frame, patch: Dim) -> tuple[Dim, Dim, Dim]:
        """The sample, and the row and column of the result, at which a patch starts."""
        sample, row, column = frame.indexer.place(frame.indexer.value(patch), self.shape)
        return sample, row * self.side, column * self.side

    def pays(self, cost: float, channels: int, filters: int) -> bool:
        """Whether `cost` multiply-adds are few enough, beside those of the direct way."""
        pixels = dims.bound(self.batch * dims.product(counts(self.slides)))
        taps = math.prod(len(slide.live_taps) for slide in self.slides)
        return cost < MOST_SHARE * taps * pixels * channels * filters

    def evaluate(self, square: Square) -> list[Value]:
        """The points of a `square` of coefficients."""
        return _both_ways(lambda line: _to_points(self._values(len(line)), line), square)

    def collect(self, points: Sequence[Value], side: int) -> list[Value]:
        """The square of `side` by `side` that the transpose of `evaluate` gives, row by row."""
        square = [list(points[start : start + self.reach]) for start in range(0, self.points, self.reach)]
        return _both_ways(lambda line: _from_points(self._values(side), line), square)

    def spread(
        self, frame: Frame, operand: int, patch: Dim, channels: tuple[Dim, int], to: tuple[Pointer, int], *, image: bool
    ) -> None:
        """Transform a patch of a channels-last operand: the `image`, or else the gradient of the result.

        `channels` gives the first and their number; they are 0 beyond the last. The points go `to` a pointer, so far
        apart. There is a pass for each axis, because registers would not hold a whole patch.
        """
        indexer, lanes, reach = frame.indexer, frame.kernel.lanes, self.reach
        (first, count), (pointer, apart) = channels, to
        assert frame.group.scheduled is not None
        _, height, width, all_channels = frame.group.scheduled.operands[operand].shape
        sample, top, left = self.corner(frame, patch)
        if image:
            top, left = top - self.slides[0].before, left - self.slides[1].before
        matrix = np.linalg.inv(self._values(reach)).T.round(12) if image else self._values(self.side)
        size = matrix.shape[1]
        half = frame.kernel.scratch(FLOAT, size * reach * count)
        with indexer.loop(size) as i, indexer.loop(count // lanes) as vector:
            at, row = vector * lanes + indexer.lane.dim, top + i
            inside = (row, height - 1 - row, all_channels - 1 - first - at)
            line = [
                frame.operand(operand, (sample, row, column, first + at), (*inside, column, width - 1 - column))
                for column in (left + j for j in range(size))
            ]
            for n, x in enumerate(_to_points(matrix, line)):
                indexer.store(half, (i * reach + n) * count + at, x)
        with indexer.loop(reach) as j, indexer.loop(count // lanes) as vector:
            at = vector * lanes + indexer.lane.dim
            line = [indexer.load(half, (i * reach + j) * count + at) for i in range(size)]
            for n, x in enumerate(_to_points(matrix, line)):
                indexer.store(pointer, (n * reach + j) * apart + at, x)

    def _values(self, terms: int) -> np.ndarray:
        """The matrix from the coefficients of a polynomial of so many `terms` to its points."""
        places = [0, *(sign * place for place in PAIRS[self.side] for sign in (1, -1))]
        return np.vstack([np.vander(places, terms, increasing=True), np.eye(terms)[-1]])


def _both_ways(transform: Callable[[Sequence[Value]], list[Value]], square: Square) -> list[Value]:
    columns = [transform(column) for column in zip(*map(transform, square), strict=True)]
    return [x for row in zip(*columns, strict=True) for x in row]


def _combination(factors: np.ndarray, vectors: Sequence[Value]) -> Value:
    terms = [(float(factor), x) for factor, x in zip(factors, vectors, strict=True) if factor]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        total = _added(total, factor, x)
    return total


def _added(total: Value, factor: float, x: Value) -> Value:
    return total + x if factor == 1 else total - x if factor == -1 else fma(factor, x, total)


def _to_points(matrix: np.ndarray, line: Sequence[Value]) -> list[Value]:
    """matrix @ line. The rows of a pair differ only in the sign of their odd terms, so they share their sums."""
    points = [_combination(matrix[0], line)]
    for row in matrix[1:-1:2]:
        even, odd = _combination(row[::2], line[::2]), _combination(row[1::2] / row[1], line[1::2])
        points += [_added(even, sign * float(row[1]), odd) for sign in (1, -1)]
    return [*points, _combination(matrix[-1], line)]


def _from_points(matrix: np.ndarray, points: Sequence[Value]) -> list[Value]:
    """matrix.T @ points. Even terms take the sum of a pair, and odd ones its difference."""
    first, *inner, last = points
    pairs, rows = list(zip(inner[::2], inner[1::2], strict=True)), matrix[[0, *range(1, len(points), 2)]]
    joined = [x + y for x, y in pairs], [x - y for x, y in pairs]
    return [_combination(factors, [first, *joined[term % 2], last]) for term, factors in enumerate(rows.T)]
