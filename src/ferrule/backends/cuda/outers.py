"""Wide and shallow matrix products, such as a weight's gradient from a small batch, as a generated kernel.

These have tiles enough to fill a GPU. So lanes run along the columns, and an update in the epilogue reads and
writes whole lines of the weight.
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
from ferrule.lang.math import fma

ROWS, VECTORS = 4, 2  # Of a tile.
AHEAD = 16  # Terms whose loads are in flight together.


@dataclass(frozen=True)
class Outers(Scheduled):
    """The sum of the outer products of each row of `a` with the same row of `b`."""

    takes_epilogue = True

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return TensorType((a.shape[1], b.shape[1]), working_type(a.dtype))

    def work(self, y: Value) -> Dim:
        return y.size * y.operands[0].shape[0]


def trace_outers(frame: Frame) -> tuple[Dim, Dim]:
    """Trace the kernel of the frame's group. Returns its number of tasks, and its work."""
    k, indexer, group, y = frame.kernel, frame.indexer, frame.group, frame.group.scheduled
    assert y is not None
    depth, width = y.operands[0].shape[0], VECTORS * k.lanes
    grid = dims.ceildiv(y.shape[1], width), dims.ceildiv(y.shape[0], ROWS)  # A block's warps share their columns.
    left, top = (block * side for block, side in zip(indexer.task(grid), (width, ROWS), strict=True))
    rows = [top + row for row in range(ROWS)]
    columns = [left + vector * k.lanes + indexer.lane.dim for vector in range(VECTORS)]

    def elements(operand: int, term: Dim, positions: Sequence[Dim]) -> list[lang.Value]:
        """Positions beyond the last repeat it."""
        last = y.operands[operand].shape[1] - 1
        return [frame.operand(operand, (term, dims.minimum(at, last))) for at in positions]

    def multiply(terms: Sequence[Dim]) -> None:
        for of_a, of_b in [(elements(0, term, rows), elements(1, term, columns)) for term in terms]:
            for total, (a, b) in zip(sums, ((a, b) for a in of_a for b in of_b), strict=True):
                total.value = fma(a, b, total.value)

    with frame.guarded():
        sums = [lang.Variable(k.constant(0, y.dtype, vector=True)) for _ in range(ROWS * VECTORS)]
        with indexer.loop(depth // AHEAD) as run:
            multiply([run * AHEAD + step for step in range(AHEAD)])
        with indexer.loop(depth % AHEAD) as step:
            multiply([depth - depth % AHEAD + step])
        spots = [
            Spot(place_of(y.shape, (row, column)), (y.shape[0] - 1 - row, y.shape[1] - 1 - column))
            for row in rows
            for column in columns
        ]
        frame.store(
            group.stores, [x.knowing({group.supplied: total.value}) for x, total in zip(spots, sums, strict=True)]
        )
    return dims.product(grid), Outers().work(y)
