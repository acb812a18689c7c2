"""The schedule of attention's output. It keeps the largest score so far, and shrinks its sums when that grows."""

import math
from collections.abc import Sequence

from ferrule.backends.cpu.attention.blocks import FLOAT, TiledSchedule
from ferrule.backends.cpu.attention.primitives import AttendInTiles
from ferrule.backends.cpu.sheets import Sheet
from ferrule.backends.cpu.targets import Target
from ferrule.codegen.attention import QUERIES, RunningSoftmax, reciprocal
from ferrule.codegen.frame import Frame
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.lang.kernel import Value, Variable
from ferrule.lang.math import decay


class ForwardSchedule(TiledSchedule[AttendInTiles]):
    def __init__(self, frame: Frame, target: Target) -> None:
        super().__init__(frame, target)
        block = self.op.block
        self.grid = (*self.result.operands[QUERIES].shape[:2], dims.ceildiv(self.rows, block))
        *group, number = self.indexer.task(self.grid)
        self.group, self.first = tuple(group), number * block
        self.queries, self.sums = (Sheet(self.indexer, n, block) for n in (self.size, self.width))
        self.peaks, self.totals = (Sheet(self.indexer, 1, block) for _ in range(2))
        self.scores = Sheet(self.indexer, self.depth, self.span)
        self.accumulates = self.settings.causal or not (
            dims.at_most(1, self.length) and dims.at_most(self.length, self.depth)
        )
        """Whether a tile may meet any number of blocks of keys but one."""

    def task(self) -> None:
        indexer, plain = self.indexer, Sheet(self.indexer, self.op.block, max(self.size, self.width))
        self.fetch_rows(QUERIES, plain, self.queries, self.settings.scale)
        if self.accumulates:
            self.clear(self.sums, self.width)
        self.clear(self.totals, 1)
        self.clear(self.peaks, 1, -math.inf)
        with self.key_blocks() as (start, count), self.tiles() as top:
            count = self.seen_by_tile(top, start, count)
            with indexer.when(count - 1):
                self.multiply(self.scores.matrix(), self.keys.matrix(), self.queries.matrix(top), count, self.size)
                self._weigh(count, top, self._exponentiate(start, count, top))
        with self.tiles() as top:
            self._conclude(top)
        if 0 in self.results:
            self.deliver_rows(0, self.sums, plain, self.totals)

    def _exponentiate(self, start: Dim, count: Dim, top: Dim) -> Sequence[Value]:
        """Turn the tile's scores into powers. Returns what shrinks its older sums."""
        indexer, span, rows = self.indexer, self.span, self.lanes(top)
        largest = [Variable(self.k.constant(-math.inf, FLOAT, vector=True)) for _ in rows]
        with indexer.loop(count, certain=True) as key:
            raw = self.scores.load(key, 0, span)
            scores = [self.masked(score, start + key, row) for score, row in zip(raw, rows, strict=True)]
            for peak, score in zip(largest, scores, strict=True):
                old = peak.value
                peak.value = (old < score).select(score, old)  # NaN goes on in its power.
            if scores != raw:
                self.scores.store(key, 0, scores)

        softmaxes = list(map(RunningSoftmax, self.peaks.load(0, top, span), self.totals.load(0, top, span)))
        shifts, shrinks = zip(*(s.meet(x.value) for s, x in zip(softmaxes, largest, strict=True)), strict=True)
        with indexer.loop(count, certain=True) as key:
            powers = [decay(x - shift) for x, shift in zip(self.scores.load(key, 0, span), shifts, strict=True)]
            for softmax, power in zip(softmaxes, powers, strict=True):
                softmax.total.value += power
            self.scores.store(
                key, 0, [self.after_dropout(x, start + key, r) for x, r in zip(powers, rows, strict=True)]
            )
        self.peaks.store(0, top, [softmax.peak.value for softmax in softmaxes])
        self.totals.store(0, top, [softmax.total.value for softmax in softmaxes])
        return shrinks

    def _weigh(self, count: Dim, top: Dim, shrinks: Sequence[Value]) -> None:
        """Shrink the tile's sums, and add the block's values under their weights."""
        if self.accumulates:
            with self.indexer.loop(self.width) as feature:
                sums = self.sums.load(feature, top, self.span)
                self.sums.store(feature, top, [x * shrink for x, shrink in zip(sums, shrinks, strict=True)])
        self.multiply(
            self.sums.matrix(top), self.values.turned(), self.scores.matrix(), self.width, count, adds=self.accumulates
        )

    def _conclude(self, top: Dim) -> None:
        """Replace the tile's totals by their reciprocals, and keep what the gradient needs of the softmax."""
        factors = [reciprocal(x) if self.settings.zeros else 1 / x for x in self.totals.load(0, top, self.span)]
        self.totals.store(0, top, factors)
        if kept := self.results.get(1):
            shifts = list(map(RunningSoftmax.shift, self.peaks.load(0, top, self.span)))
            for line, vectors in enumerate((shifts, factors)):
                for row, vector in zip(self.lanes(top), vectors, strict=True):
                    offset = dims.ravel((*self.group, line, self.first + row), kept.shape)
                    self.indexer.store(self.frame.pointers[kept], offset, vector)
