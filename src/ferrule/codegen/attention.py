"""The schedule of attention for a few queries, on any device, and what it shares with a back end's own.

Both pass over the keys once, in blocks. They keep the largest score so far, and scale what they have summed
down whenever that grows.
"""

import math
from operator import add

from ferrule.codegen.frame import Frame
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.ir.cached_attention import AttendOneByOne
from ferrule.lang.indexing import Guards, Indexer
from ferrule.lang.kernel import Value, Variable
from ferrule.lang.math import across_lanes, dot, exp, log, maximum, spread_totals

QUERIES, KEYS, VALUES, POSITION, MASKS = range(5)
FLOAT = DataType.FLOAT32


def keys_seen(frame: Frame, query: Dim) -> Dim:
    """How many keys the query of that number sees."""
    assert frame.group.scheduled is not None
    indexer, count = frame.indexer, frame.group.scheduled.operands[KEYS].shape[2]
    return indexer.bind_clamped(frame.operand(POSITION, ()) + indexer.value(query + 1, DataType.INT32), count + 1)


def feature_vectors(indexer: Indexer, count: Dim) -> list[tuple[Dim, Guards]]:
    """For each vector that it takes to cover `count` features: which its lanes have, and which of those exist."""
    lane = indexer.lane.dim
    return [(at + lane, (count - 1 - at - lane,)) for at in range(0, dims.bound(count), indexer.kernel.lanes)]


def masked(frame: Frame, scores: Value, index: Shape) -> Value:
    """`scores` under the masks at `index`, which is (batch, group, head, query, key)."""
    assert frame.group.scheduled is not None
    for number, mask in enumerate(frame.group.scheduled.operands[MASKS:], MASKS):
        x = frame.operand(number, [0 if extent == 1 else at for at, extent in zip(index, mask.shape, strict=True)])
        scores = x.select(scores, -math.inf) if mask.dtype is DataType.BOOL else scores + x
    return scores


class RunningSoftmax:
    """The largest score so far in each lane, and the sum of the powers of the scores less that."""

    def __init__(self, peak: Value, total: Value) -> None:
        self.peak, self.total = Variable(peak), Variable(total)

    @staticmethod
    def shift(peak: Value) -> Value:
        """What to subtract from scores whose largest is `peak`."""
        return peak.equals(-math.inf).select(0.0, peak)

    def meet(self, largest: Value) -> tuple[Value, Value]:
        """Take in a block's largest score. Returns what to subtract from its scores, and what shrinks older sums."""
        old = self.peak.value
        self.peak.value = peak = maximum(old, largest)
        shift = self.shift(peak)
        shrink = exp(old - shift)
        self.total.value *= shrink
        return shift, shrink


def reciprocal(total: Value) -> Value:
    """What turns sums into averages. A query that sees no key gives zeros."""
    return total.equals(0).select(0.0, 1 / total)


def trace_one_by_one(frame: Frame) -> tuple[Dim, Dim]:
    """Trace the kernel of the frame's group. Returns its number of tasks, and its work.

    Lanes run along the features, but a block has a key for each lane, so that its scores make one vector.
    """
    k, indexer, y = frame.kernel, frame.indexer, frame.group.scheduled
    assert y is not None and isinstance(y.op, AttendOneByOne)
    lane, parts, count = indexer.lane.dim, y.op.parts, y.operands[KEYS].shape[2]
    *row, part = indexer.task(y.shape[:5])

    def features(operand: int) -> list[tuple[Dim, Guards]]:
        return feature_vectors(indexer, y.operands[operand].shape[3])

    def vectors(operand: int, key: Dim) -> list[Value]:
        return [frame.operand(operand, (*row[:2], key, at), guards) for at, guards in features(operand)]

    with frame.guarded():
        query = [frame.operand(QUERIES, (*row, at), guards) * y.op.scale for at, guards in features(KEYS)]
        if y.operands[KEYS].shape[3] == 1:  # No read depends on the lane, so all lanes have it, and one must count it.
            query = [k.lane(DataType.INT32).equals(0).select(query[0], 0.0)]
        sums = [Variable(k.constant(0, FLOAT, vector=True)) for _ in features(VALUES)]
        softmax = RunningSoftmax(*(k.constant(x, FLOAT, vector=True) for x in (-math.inf, 0)))
        seen = keys_seen(frame, row[3])
        with indexer.loop(dims.ceildiv(dims.ceildiv(seen, k.lanes) - part, parts)) as turn:
            first = (turn * parts + part) * k.lanes  # Blocks are dealt out to the parts in turn.
            # Keys beyond the last that is seen repeat it, and get no weight.
            keys = [indexer.bind(indexer.value(dims.minimum(first + n, seen - 1)), count) for n in range(k.lanes)]
            (scores,) = spread_totals([dot(query, vectors(KEYS, key)) for key in keys])
            scores = masked(frame, scores, (*row, dims.minimum(first + lane, seen - 1)))
            scores = (k.lane(DataType.INT32) < indexer.value(seen - first, DataType.INT32)).select(scores, -math.inf)
            shift, shrink = softmax.meet(across_lanes(maximum, scores))
            powers = exp(scores - shift)
            softmax.total.value += powers
            weights = [shrink, *(powers.permute(k.constant(n, DataType.INT32)) for n in range(k.lanes))]
            for total, *terms in zip(sums, *(vectors(VALUES, key) for key in keys), strict=True):
                total.value = dot(weights, [total.value, *terms])

        whole = across_lanes(add, softmax.total.value)
        for (at, guards), total in zip(features(VALUES), sums, strict=True):
            offset = dims.ravel((*row, part, at), y.shape)
            indexer.store(frame.pointers[y], offset, total.value * reciprocal(whole), guards)
        if parts > 1:
            offset = dims.ravel((*row, part, y.shape[5] - 1), y.shape)
            indexer.store(frame.pointers[y], offset, (softmax.peak.value + log(whole)).first())
    return dims.product(y.shape[:5]), y.op.work(y)
