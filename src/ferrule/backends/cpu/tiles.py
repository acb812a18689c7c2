"""The product of two small matrices that a task has in cache, in register tiles."""

import math
from itertools import chain
from typing import NamedTuple

from ferrule.backends.cpu.targets import Target
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.lang.indexing import Indexer
from ferrule.lang.kernel import Pointer, Variable
from ferrule.lang.math import fma

MOST_ROWS = 12  # Of a register tile, however narrow it is.


class Matrix(NamedTuple):
    """Rows lie `down` elements apart, and columns `across`."""

    pointer: Pointer
    down: int
    across: int = 1

    def offset(self, row: Dim, column: Dim) -> Dim:
        return row * self.down + column * self.across


class Stack(NamedTuple):
    """The tiles from `start` up to `stop`, of a column of them in which the first few are `taller` by a row."""

    height: int
    taller: int
    start: Dim
    stop: Dim

    @staticmethod
    def of(target: Target, rows: int, columns: int) -> "Stack":
        """Tiles of nearly equal height, because a short one would wait for its own multiply-adds."""
        count = math.ceil(rows / min(MOST_ROWS, target.tile_rows * target.tile_vectors * target.lanes // columns))
        return Stack(*divmod(rows, count), 0, count)

    def top(self, tile: Dim) -> Dim:
        """The first row of a tile."""
        return tile * self.height + dims.minimum(tile, self.taller)


def multiply(
    indexer: Indexer,
    target: Target,
    sums: Matrix,
    a: Matrix,
    b: Matrix,
    sizes: tuple[Dim | Stack, Dim, int],
    adds: Dim = -1,
) -> None:
    """Store `a @ b` in `sums`, or add it to them if `adds` is not negative.

    The `sizes` are the rows, the depth, and the columns, which are those of one register tile. Rows whose number is
    known only at run time are rounded up to a multiple of the target's `tile_rows`.
    """
    rows, depth, columns = sizes
    lanes = [first + indexer.lane.dim for first in range(0, columns, target.lanes)]

    def tile(top: Dim, height: int) -> None:
        corner = indexer.address(sums.pointer, sums.offset(top, 0))
        places = [[sums.offset(row, at) for at in lanes] for row in range(height)]
        totals = start_tile(indexer, corner, places, adds)
        done: Dim = 0
        for unroll in dict.fromkeys((target.unroll, 1)):
            if (runs := (depth - done) // unroll) != 0:
                with indexer.loop(runs) as run:
                    for term in (done + run * unroll + step for step in range(unroll)):
                        vectors = [indexer.load(b.pointer, b.offset(term, at)) for at in lanes]
                        for row, line in enumerate(totals):
                            scalar = indexer.load(a.pointer, a.offset(top + row, term))
                            for total, vector in zip(line, vectors, strict=True):
                                total.value = fma(scalar, vector, total.value)
                done += runs * unroll
        store_tile(indexer, corner, places, totals)

    if not isinstance(rows, int | Stack):
        with indexer.loop(dims.ceildiv(rows, target.tile_rows)) as number:
            tile(number * target.tile_rows, target.tile_rows)
        return
    height, taller, start, stop = rows if isinstance(rows, Stack) else Stack.of(target, rows, columns)
    for first, end, high in (
        (start, dims.minimum(stop, taller), height + 1),
        (dims.maximum(start, taller), stop, height),
    ):
        if not dims.at_most(end, first):
            with indexer.loop(end - first) as number:
                tile((first + number) * high + taller * (high == height), high)


def start_tile(indexer: Indexer, corner: Pointer, places: list[list[Dim]], adds: Dim) -> list[list[Variable]]:
    """The accumulators of a tile: zeros, or what is at those `places` from its `corner` if `adds` is not negative."""
    zero = indexer.kernel.constant(0, corner.dtype, vector=True)
    totals = [[Variable(zero) for _ in line] for line in places]
    if adds != -1:
        with indexer.when(adds):
            for place, total in zip(chain(*places), chain(*totals), strict=True):
                total.value = indexer.load(corner, place)
    return totals


def store_tile(indexer: Indexer, corner: Pointer, places: list[list[Dim]], totals: list[list[Variable]]) -> None:
    for place, total in zip(chain(*places), chain(*totals), strict=True):
        indexer.store(corner, place, total.value)


def even_block(extent: Dim, most: int, unit: int = 1) -> int:
    """The multiple of `unit` that covers `extent` in as few blocks as `most` does, and overshoots least."""
    units = max(math.ceil(dims.bound(extent) / unit), 1)
    return unit * math.ceil(units / math.ceil(units / max(most // unit, 1)))
