"""Attention of many queries over a cache, in tiles.

Each lane has a query. So the softmax needs nothing from other lanes, and both products take keys and values
one number at a time, from where they lie. A tile has all the heads of a group at a few neighbouring positions.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ferrule.backends.cpu.targets import Target
from ferrule.codegen.attention import KEYS, POSITION, QUERIES, VALUES, RunningSoftmax, keys_seen, masked, reciprocal
from ferrule.codegen.frame import Frame
from ferrule.codegen.written import WrittenSchedule
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.ir import value as ir
from ferrule.ir.attention import Attention
from ferrule.ir.cached_attention import CachedAttention, attend_one_by_one, cached_operands
from ferrule.lang.kernel import Pointer, Value, Variable
from ferrule.lang.math import exp, fma

FLOAT, INT = DataType.FLOAT32, DataType.INT32
FEW_QUERIES, TASKS = 4, 8
TILES_IN_BLOCK = 8  # Register tiles of keys in a block, whose scores stay in the first-level cache.


@dataclass(frozen=True)
class AttendInTiles(CachedAttention):
    """Attention by the schedule of this file."""


def cached_attention(value: ir.Value) -> ir.Value | None:
    """`value` by a written schedule, if it is attention over a cache."""
    if (operands := cached_operands(value)) is None:
        return None
    assert isinstance(value.op, Attention)
    if dims.at_most(value.shape[3], FEW_QUERIES):
        return attend_one_by_one(value.op.scale, operands, TASKS)
    return AttendInTiles(value.op.scale)(*operands)


class TileSchedule(WrittenSchedule[AttendInTiles]):
    def __init__(self, frame: Frame, target: Target) -> None:
        super().__init__(frame)
        y, self.height, self.unroll = self.result, target.tile_rows, target.unroll
        self.size, self.width = (dims.bound(y.operands[operand].shape[3]) for operand in (KEYS, VALUES))
        self.span, self.block = target.tile_vectors * self.k.lanes, TILES_IN_BLOCK * self.height
        self.heads, self.rows = y.shape[2], y.shape[2] * y.shape[3]
        self.grid = (*y.shape[:2], dims.ceildiv(self.rows, self.span))
        *self.group, tile = self.indexer.task(self.grid)
        self.first = tile * self.span
        self.queries, self.scores, self.sums = (
            self.k.scratch(FLOAT, n * self.span) for n in (self.size, self.block, self.width)
        )
        self.lanes = [at + self.indexer.lane.dim for at in range(0, self.span, self.k.lanes)]

    def _row(self, at: Dim) -> tuple[Dim, Dim]:
        """The head and the query at a place in the tile. Places beyond the last repeat it."""
        row = dims.minimum(self.first + at, self.rows - 1)
        return row % self.heads, row // self.heads

    def _load(self, scratch: Pointer, line: Dim) -> list[Value]:
        return [self.indexer.load(scratch, line * self.span + at) for at in self.lanes]

    def _store(self, scratch: Pointer, line: Dim, vectors: Sequence[Value]) -> None:
        for at, vector in zip(self.lanes, vectors, strict=True):
            self.indexer.store(scratch, line * self.span + at, vector)

    def task(self) -> None:
        k, indexer, frame = self.k, self.indexer, self.frame
        with indexer.loop(self.span) as at, indexer.loop(self.size) as feature:
            x = frame.operand(QUERIES, (*self.group, *self._row(at), feature))
            indexer.store(self.queries, feature * self.span + at, x * self.op.scale)
        with indexer.loop(self.width) as feature:
            self._store(self.sums, feature, [k.constant(0, FLOAT)] * len(self.lanes))

        softmaxes, seen = [RunningSoftmax(frame) for _ in self.lanes], keys_seen(frame, self._row(self.span - 1)[1])
        with indexer.loop(dims.ceildiv(seen, self.block)) as block:
            first = block * self.block
            count = indexer.bind(indexer.value(dims.minimum(self.block, seen - first)), self.block + 1)
            peaks = self._score(first, count)
            shifts, shrinks = zip(*map(RunningSoftmax.meet, softmaxes, peaks), strict=True)
            with indexer.loop(count, certain=True) as key:
                powers = [exp(x - shift) for x, shift in zip(self._load(self.scores, key), shifts, strict=True)]
                self._store(self.scores, key, powers)
                for softmax, power in zip(softmaxes, powers, strict=True):
                    softmax.total.value += power
            self._weigh(first, count, shrinks)

        self._store(self.scores, 0, [reciprocal(softmax.total.value) for softmax in softmaxes])
        with indexer.loop(dims.minimum(self.span, self.rows - self.first)) as at, indexer.loop(self.width) as feature:
            x = indexer.load(self.sums, feature * self.span + at) * indexer.load(self.scores, at)
            offset = dims.ravel((*self.group, *self._row(at), feature), self.result.shape)
            indexer.store(frame.pointers[self.result], offset, x)

    def _reader(self, operand: int, first: Dim, count: Dim) -> Callable[[Dim, Dim], Value]:
        """Gives a feature of a key or value of the block. Those of 16 bits are first widened, a vector at a time."""
        frame, indexer, x = self.frame, self.indexer, self.result.operands[operand]
        if x.dtype is FLOAT:
            return lambda key, feature: frame.operand(operand, (*self.group, first + key, feature))
        size = dims.bound(x.shape[3])
        wide = self.k.scratch(FLOAT, self.block * size)
        with indexer.loop(count, certain=True) as key:
            for at in (start + indexer.lane.dim for start in range(0, size, self.k.lanes)):
                vector = frame.operand(operand, (*self.group, first + key, at), (size - 1 - at,))
                indexer.store(wide, key * size + at, vector, (size - 1 - at,))
        return lambda key, feature: indexer.load(wide, key * size + feature)

    def _multiply(
        self, tile: list[list[Variable]], depth: Dim, scalar: Callable[[int, Dim], Value], scratch: Pointer
    ) -> None:
        """Add to each line of `tile` its scalars times the lines of `scratch`, over `depth` terms."""
        unroll = self.unroll if isinstance(depth, int) and depth % self.unroll == 0 else 1
        with self.indexer.loop(depth // unroll, certain=True) as run:
            for term in (run * unroll + step for step in range(unroll)):
                vectors = self._load(scratch, term)
                for number, line in enumerate(tile):
                    factor = scalar(number, term)
                    for total, vector in zip(line, vectors, strict=True):
                        total.value = fma(factor, vector, total.value)

    def _score(self, first: Dim, count: Dim) -> list[Value]:
        """Store the scores of `count` keys, and return the largest of each query."""
        k, indexer, frame = self.k, self.indexer, self.frame
        read, peaks = (
            self._reader(KEYS, first, count),
            [Variable(k.constant(-math.inf, FLOAT).splat()) for _ in self.lanes],
        )
        last = [frame.operand(POSITION, ()) + indexer.value(self._row(at)[1], INT) for at in self.lanes]
        with indexer.loop(dims.ceildiv(count, self.height), certain=True) as number:
            keys = [dims.minimum(number * self.height + line, count - 1) for line in range(self.height)]
            tile = [[Variable(k.constant(0, FLOAT, vector=True)) for _ in self.lanes] for _ in keys]
            self._multiply(tile, self.size, lambda line, feature: read(keys[line], feature), self.queries)
            for line, totals in enumerate(tile):
                self._store(self.scores, number * self.height + line, [total.value for total in totals])
        with indexer.loop(count, certain=True) as key:
            scores = []
            for at, score, limit, peak in zip(self.lanes, self._load(self.scores, key), last, peaks, strict=True):
                score = masked(frame, score, (*self.group, *self._row(at), first + key))
                scores.append((indexer.value(first + key, INT) <= limit).select(score, -math.inf))
                peak.value = (peak.value < scores[-1]).select(scores[-1], peak.value)  # NaN goes on in its power.
            self._store(self.scores, key, scores)
        return [peak.value for peak in peaks]

    def _weigh(self, first: Dim, count: Dim, shrinks: Sequence[Value]) -> None:
        """Shrink the sums, and add the block's values under their weights."""
        read, whole = self._reader(VALUES, first, count), self.width // self.height

        def weigh(top: Dim, height: int) -> None:
            lines = (zip(self._load(self.sums, top + line), shrinks, strict=True) for line in range(height))
            tile = [[Variable(total * shrink) for total, shrink in line] for line in lines]
            self._multiply(tile, count, lambda line, key: read(key, top + line), self.scores)
            for line, totals in enumerate(tile):
                self._store(self.sums, top + line, [total.value for total in totals])

        if whole:
            with self.indexer.loop(whole) as number:
                weigh(number * self.height, self.height)
        if self.width % self.height:
            weigh(whole * self.height, self.width % self.height)
