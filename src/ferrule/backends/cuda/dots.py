"""Small matrix products as a generated kernel, which takes an epilogue and starts sooner than a library's.

A small result has too few tiles to fill a GPU with threads that each walk the whole depth. So here a warp's
lanes divide the depth among them: each sums its share for a whole tile, and they add up their tiles at the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.codegen.frame import Frame, Spot, place_of
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import working_type
from ferrule.ir.elements import Scheduled
from ferrule.ir.value import TensorType, Value
from ferrule.lang import kernel as lang
from ferrule.lang.indexing import Guards
from ferrule.lang.math import fma, spread_totals

COLUMNS = 8  # Of a tile. That many floats are the least that memory moves at a time.
BAND = 2  # The tiles of a block lie this many high, so that its warps share rows of both operands.
WARPS_WANTED = 2048  # Below this many, tiles are half as high.


@dataclass(frozen=True)
class Dots(Scheduled):
    """The dot product of each row of `a` with each row of `b`."""

    takes_epilogue = True

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return TensorType((a.shape[0], b.shape[0]), working_type(a.dtype))

    def work(self, y: Value) -> Dim:
        return y.size * y.operands[0].shape[1]


def trace_dots(frame: Frame) -> tuple[Dim, Dim]:
    """Trace the kernel of the frame's group. Returns its number of tasks, and its work."""
    k, indexer, group, y = frame.kernel, frame.indexer, frame.group, frame.group.scheduled
    assert y is not None
    (rows, columns), depth = y.shape, y.operands[0].shape[1]
    height = 8 if dims.bound(y.size) >= WARPS_WANTED * 8 * COLUMNS else 4
    band = BAND if dims.bound(rows) >= BAND * height else 1
    grid = dims.ceildiv(rows, band * height), dims.ceildiv(columns, COLUMNS), band
    down, across, within = indexer.task(grid)
    top, left = (down * band + within) * height, across * COLUMNS

    def vectors(operand: int, first: Dim, count: int, at: Dim, guards: Guards) -> list[lang.Value]:
        """Rows beyond the last repeat it. The epilogue leaves them out."""
        last = y.operands[operand].shape[0] - 1
        return [frame.operand(operand, (dims.minimum(first + row, last), at), guards) for row in range(count)]

    def multiply(run: Sequence[tuple[Dim, Guards]]) -> None:
        loaded = [(vectors(0, top, height, *place), vectors(1, left, COLUMNS, *place)) for place in run]
        for of_a, of_b in loaded:
            for total, (a, b) in zip(sums, ((a, b) for a in of_a for b in of_b), strict=True):
                total.value = fma(a, b, total.value)

    with frame.guarded():
        sums = [lang.Variable(k.constant(0, y.dtype, vector=True)) for _ in range(height * COLUMNS)]
        indexer.sweep(depth, frame.grid.vectors, multiply)
        spots = []
        for number, total in enumerate(spread_totals([total.value for total in sums])):
            element = number * k.lanes + indexer.lane.dim
            row, column = top + element // COLUMNS, left + element % COLUMNS
            guards = (rows - 1 - row, columns - 1 - column)
            spots.append(Spot(place_of(y.shape, (row, column)), guards, {group.supplied: total}))
        frame.store(group.stores, spots)
    return dims.product(grid), Dots().work(y)
