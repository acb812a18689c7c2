"""Matrices in a task's scratch, for schedules that multiply several times in a row."""

import math
from collections.abc import Sequence

from ferrule.backends.cpu.tiles import Matrix
from ferrule.codegen.nest import LINE
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.lang.indexing import Indexer
from ferrule.lang.kernel import Value
from ferrule.lang.math import transposed


class Sheet:
    """A float32 matrix. Its rows are an odd number of cache lines apart, so a column spreads over the cache's sets."""

    def __init__(self, indexer: Indexer, rows: int, columns: int) -> None:
        self._indexer, self._lanes = indexer, indexer.kernel.lanes
        self._pitch = LINE * (math.ceil(columns / LINE) | 1)
        self._pointer = indexer.kernel.scratch(
            DataType.FLOAT32, math.ceil(rows / self._lanes) * self._lanes * self._pitch
        )

    def matrix(self, left: Dim = 0) -> Matrix:
        """The columns from `left` on."""
        return Matrix(self._indexer.address(self._pointer, left), self._pitch)

    def turned(self) -> Matrix:
        return Matrix(self._pointer, 1, self._pitch)

    def element(self, row: Dim, column: Dim) -> Value:
        return self._indexer.load(self._pointer, row * self._pitch + column)

    def load(self, row: Dim, left: Dim, width: int) -> list[Value]:
        """The vectors that cover `width` columns from `left` on."""
        return [self.element(row, left + at + self._indexer.lane.dim) for at in range(0, width, self._lanes)]

    def store(self, row: Dim, left: Dim, vectors: Sequence[Value]) -> None:
        for number, vector in enumerate(vectors):
            column = left + number * self._lanes + self._indexer.lane.dim
            self._indexer.store(self._pointer, row * self._pitch + column, vector)

    def turn_into(self, other: "Sheet", rows: Dim, columns: Dim) -> None:
        """Write the transposition of a corner, which is rounded up to whole vectors both ways."""
        indexer, lanes = self._indexer, self._lanes
        with indexer.loop(dims.ceildiv(rows, lanes)) as down, indexer.loop(dims.ceildiv(columns, lanes)) as across:
            square = [self.load(down * lanes + row, across * lanes, lanes)[0] for row in range(lanes)]
            for row, vector in enumerate(transposed(square)):
                other.store(across * lanes + row, down * lanes, [vector])
