"""Wide and shallow matrix products, such as a weight's gradient from a small batch, as a generated kernel.

These have tiles enough to fill a GPU. So lanes run along the columns, and an update in the epilogue reads and
writes whole lines of the weight. The number of loads sets the pace, so a thread's rows and its columns are runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from ferrule.backends.cuda.blocks import runs
from ferrule.codegen.frame import Frame, Spot, place_of
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import working_type
from ferrule.ir.elements import Scheduled
from ferrule.ir.value import TensorType, Value
from ferrule.lang import kernel as lang
from ferrule.lang.math import fma

ROWS, COLUMNS = 4, 4  # Of a thread's tile.
AHEAD = 8  # Terms whose loads are in flight together.


@dataclass(frozen=True)
class Outers(Scheduled):
    """The sum of the outer products of each row of `a` with the same row of `b`."""

    takes_epilogue = True

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return TensorType((a.shape[1], b.shape[1]), working_type(a.dtype))

    def work(self, y: Value) -> Dim:
        return y.size * y.operands[0].shape[0]


@dataclass(frozen=True)
class _Stretch:
    """Adjacent `positions` along an axis, and what guards them. Beyond its end they repeat its last ones."""

    positions: list[Dim]
    guard: Dim


def trace_outers(frame: Frame, *, aligned: bool) -> tuple[Dim, Dim]:
    """Trace the kernel of the frame's group, whose buffers may be known to be `aligned`. Returns its number of tasks,
    and its work."""
    k, indexer, group, y = frame.kernel, frame.indexer, frame.group, frame.group.scheduled
    assert y is not None
    depth = y.operands[0].shape[0]
    # A block's warps share their columns.
    grid = dims.ceildiv(y.shape[1], COLUMNS * k.lanes), dims.ceildiv(y.shape[0], ROWS)
    across, down = indexer.task(grid)

    def stretches(extent: Dim, count: int, block: Dim, threads: int, thread: Dim) -> list[_Stretch]:
        """The `count` positions of one of the `threads` that share a `block` of an axis."""
        length = count if aligned and extent % count == 0 else 1
        numbers = ((block * (count // length) + turn) * threads + thread for turn in range(count // length))
        last = extent // length - 1
        inside = ((indexer.bind(indexer.value(dims.minimum(n, last)), last + 1), last - n) for n in numbers)
        return [_Stretch([n * length + step for step in range(length)], guard) for n, guard in inside]

    rows = stretches(y.shape[0], ROWS, down, 1, 0)
    columns = stretches(y.shape[1], COLUMNS, across, k.lanes, indexer.lane.dim)

    def elements(operand: int, term: Dim, along: Sequence[_Stretch]) -> list[lang.Value]:
        read, shape = group.operands[operand], y.operands[operand].shape
        places = ([Spot(place_of(shape, (term, at))) for at in stretch.positions] for stretch in along)
        return [frame.evaluate([read], spot)[0] for run in places for spot in runs.fetch(frame, [read], run)]

    def multiply(terms: Sequence[Dim]) -> None:
        for of_a, of_b in [(elements(0, term, rows), elements(1, term, columns)) for term in terms]:
            for total, (a, b) in zip(sums, product(of_a, of_b), strict=True):
                total.value = fma(a, b, total.value)

    with frame.guarded():
        sums = [lang.Variable(k.constant(0, y.dtype, vector=True)) for _ in range(ROWS * COLUMNS)]
        with indexer.loop(depth // AHEAD) as run:
            multiply([run * AHEAD + step for step in range(AHEAD)])
        with indexer.loop(depth % AHEAD) as step:
            multiply([depth - depth % AHEAD + step])
        totals = ({group.supplied: total.value} for total in sums)
        results = [
            [Spot(place_of(y.shape, (row, at)), (tall.guard, wide.guard), next(totals)) for at in wide.positions]
            for tall in rows
            for row in tall.positions
            for wide in columns
        ]
        runs.compute(frame, group.stores, [], results)
    return dims.product(grid), Outers().work(y)
