"""Rounding activations to 8 bits, in the order in which an integer product with packed codes reads them."""

from dataclasses import dataclass
from functools import reduce
from operator import add

from ferrule.codegen.frame import Frame
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.ir.elements import Scheduled
from ferrule.ir.value import TensorType, Value
from ferrule.lang.math import ROUNDER, across_lanes, fma, maximum

INT, FLOAT = DataType.INT32, DataType.FLOAT32
LARGEST = 127
ROUNDER_BITS = 0x4B400000
NEGLIGIBLE = 1e-36  # Below this, LARGEST divided by a block's peak would overflow.
BLOCKS_IN_TASK = 256


@dataclass(frozen=True)
class RoundBlocks(Scheduled):
    """Rows of floats, in blocks of `size` int8 values with one scale each.

    The result is int32 (tiles, blocks, `height` rows, record), in which rows beyond the last repeat it. A record
    has the values, and then two floats: the scale, and the sum of the scaled values. Each run of 4 * `planes`
    values is dealt out to `planes` words, to meet the codes that one shift and mask take from a word of weights.
    """

    size: int
    planes: int
    height: int

    @property
    def words(self) -> int:
        """The words of a record that hold its values."""
        return self.size // 4

    def infer(self, a: TensorType) -> TensorType:
        rows, depth = a.shape
        return TensorType((dims.ceildiv(rows, self.height), depth // self.size, self.height, self.words + 2), INT)

    def work(self, y: Value) -> Dim:
        return 16 * y.operands[0].size


def trace_rounding(frame: Frame) -> tuple[Dim, Dim]:
    """Trace the kernel of the frame's group. Returns its number of tasks, and its work."""
    k, indexer, y = frame.kernel, frame.indexer, frame.group.scheduled
    assert y is not None and isinstance(y.op, RoundBlocks)
    op, last_row, (tiles, blocks) = y.op, y.operands[0].shape[0] - 1, y.shape[:2]
    run, share = 4 * op.planes, max(BLOCKS_IN_TASK // op.height, 1)
    grid = tiles, dims.ceildiv(blocks, share)
    tile, part = indexer.task(grid)

    def source(place: Dim) -> Dim:
        return place // run * run + place % 4 * op.planes + place % run // 4

    with frame.guarded(), indexer.loop(dims.minimum(share, blocks - part * share)) as step:
        block, lane = part * share + step, indexer.lane.dim
        with indexer.loop(op.height) as member:
            row, starts = dims.minimum(tile * op.height + member, last_row), range(0, op.size, k.lanes)
            if run <= k.lanes:
                order = indexer.value(source(lane), INT)
                xs = [frame.operand(0, (row, block * op.size + at + lane)).permute(order) for at in starts]
            else:
                xs = [frame.operand(0, (row, block * op.size + source(at + lane))) for at in starts]
            # As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
            peak = across_lanes(maximum, reduce(maximum, (abs(x).bitcast(INT) for x in xs))).bitcast(FLOAT)
            factor, scale = (peak < NEGLIGIBLE).select(0.0, LARGEST / peak), peak * (1 / LARGEST)
            rounded = [fma(x, factor, ROUNDER).bitcast(INT) - ROUNDER_BITS for x in xs]
            total = across_lanes(add, reduce(add, rounded)).cast(FLOAT) * scale

            record = indexer.address(frame.pointers[y], dims.ravel((tile, block, member, 0), y.shape))
            for at, values in zip(starts, rounded, strict=True):
                (record.as_type(DataType.INT8) + at).store(values.cast(DataType.INT8))
            for at, number in enumerate((scale, total), op.words):
                (record + at).store(number.first().bitcast(INT))
    return dims.product(grid), op.work(y)
