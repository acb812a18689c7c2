"""The schedule of attention's gradients, which computes each block of weights again.

A task owns its share of the gradients of a group's keys and values, so the order of their sums is fixed.
"""

from ferrule.backends.cpu.attention.blocks import FLOAT, TiledSchedule
from ferrule.backends.cpu.attention.primitives import TileGradients
from ferrule.backends.cpu.sheets import Sheet
from ferrule.backends.cpu.targets import Target
from ferrule.backends.cpu.tiles import multiply
from ferrule.codegen.attention import KEYS, QUERIES, VALUES, feature_vectors
from ferrule.codegen.frame import Frame
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.lang.indexing import Guards
from ferrule.lang.kernel import Variable
from ferrule.lang.math import decay, fma

OUTPUT, INCOMING, SOFTMAX = -3, -2, -1


class BackwardSchedule(TiledSchedule[TileGradients]):
    """With weights p and the output's gradient dy, that of the scores is p * (dy @ v.T - sum(dy * y))."""

    def __init__(self, frame: Frame, target: Target) -> None:
        super().__init__(frame, target)
        block, features = self.op.block, max(self.size, self.width)
        self.grid = (*self.result.operands[QUERIES].shape[:2], self.op.shares)
        *group, self.share = self.indexer.task(self.grid)
        self.group = tuple(group)
        self.queries, self.incoming = (Sheet(self.indexer, block, n) for n in (self.size, self.width))
        self.turned_queries, self.turned_incoming, self.sums = (
            Sheet(self.indexer, n, block) for n in (self.size, self.width, features)
        )
        self.means = Sheet(self.indexer, 1, block)
        self.weights, self.slopes = (Sheet(self.indexer, self.depth, block) for _ in range(2))
        self.shared = Sheet(self.indexer, self.depth, features)

    def task(self) -> None:
        indexer, shares = self.indexer, self.op.shares
        wanted = [number for number in (KEYS, VALUES) if number in self.results]
        with indexer.loop(self.length) as key:
            for number in wanted:
                for _, offset, guards in self._shared_row(number, key):
                    indexer.store(self.frame.pointers[self.results[number]], offset, self.k.constant(0, FLOAT), guards)
        with indexer.loop(dims.ceildiv(dims.ceildiv(self.rows, self.op.block) - self.share, shares)) as turn:
            self.first = (turn * shares + self.share) * self.op.block
            self._begin_block()
            with self.key_blocks() as (start, count):
                with self.tiles() as top:
                    seen = self.seen_by_tile(top, start, count)
                    with indexer.when(seen - 1):
                        self._tile(start, seen, top)
                    self._blank(seen, count, top)
                for number in wanted:
                    self._add_to_shared(number, start, count)
            if QUERIES in self.results:
                self.deliver_rows(QUERIES, self.sums, self.queries)

    def _begin_block(self) -> None:
        span = self.span
        self.fetch_rows(QUERIES, self.queries, self.turned_queries, self.settings.scale)
        self.fetch_rows(OUTPUT, self.incoming, self.sums)
        self.fetch_rows(INCOMING, self.incoming, self.turned_incoming)
        with self.tiles() as top:
            means = [Variable(self.k.constant(0, FLOAT, vector=True)) for _ in self.lanes(top)]
            with self.indexer.loop(self.width) as feature:
                pairs = (sheet.load(feature, top, span) for sheet in (self.sums, self.turned_incoming))
                for mean, y, dy in zip(means, *pairs, strict=True):
                    mean.value = fma(y, dy, mean.value)
            self.means.store(0, top, [mean.value for mean in means])
        self.clear(self.sums, self.size)

    def _tile(self, start: Dim, count: Dim, top: Dim) -> None:
        """The tile's weights, the gradient of its scores, and what that adds to the gradient of its queries."""
        rows = self.lanes(top)
        self.multiply(self.weights.matrix(top), self.keys.matrix(), self.turned_queries.matrix(top), count, self.size)
        self.multiply(
            self.slopes.matrix(top), self.values.matrix(), self.turned_incoming.matrix(top), count, self.width
        )
        with self.indexer.loop(count, certain=True) as key:
            for row in rows:
                shift, factor = (self.frame.operand(SOFTMAX, (*self.group, n, self.first + row)) for n in range(2))
                weight = decay(self.masked(self.weights.element(key, row), start + key, row) - shift) * factor
                slope = self.after_dropout(self.slopes.element(key, row), start + key, row) - self.means.element(0, row)
                left = row - self.indexer.lane.dim
                self.weights.store(key, left, [self.after_dropout(weight, start + key, row)])
                self.slopes.store(key, left, [self.unless_hidden(weight * slope, start + key, row)])
        if QUERIES in self.results:
            self.multiply(
                self.sums.matrix(top), self.keys.turned(), self.slopes.matrix(top), self.size, count, adds=True
            )

    def _blank(self, seen: Dim, count: Dim, top: Dim) -> None:
        """The keys that a tile does not see have no weight in it."""
        zeros = [self.k.constant(0, FLOAT, vector=True) for _ in self.lanes(top)]
        if seen != count:
            with self.indexer.loop(count - seen) as key:
                for sheet in (self.weights, self.slopes):
                    sheet.store(seen + key, top, zeros)

    def _add_to_shared(self, number: int, start: Dim, count: Dim) -> None:
        """Add the block's terms to the gradient of the keys or the values. These sum over rows, so here the lanes
        run along the features."""
        indexer, pointer = self.indexer, self.frame.pointers[self.results[number]]
        factors, rows = (self.slopes, self.queries) if number == KEYS else (self.weights, self.incoming)
        span = self.target.tile_vectors * self.k.lanes
        whole, rest = divmod(self.size if number == KEYS else self.width, span)
        for first, panels, width in ((0, whole, span), (whole, int(rest > 0), rest)):
            if panels:
                with indexer.loop(panels) as panel:
                    left, sizes = (first + panel) * span, (count, self.row_count, width)
                    multiply(indexer, self.target, self.shared.matrix(left), factors.matrix(), rows.matrix(left), sizes)
        with indexer.loop(count, certain=True) as key:
            for at, offset, guards in self._shared_row(number, start + key):
                total = indexer.load(pointer, offset, guards) + self.shared.element(key, at)
                indexer.store(pointer, offset, total, guards)

    def _shared_row(self, number: int, key: Dim) -> list[tuple[Dim, Dim, Guards]]:
        """For each vector of a key's gradient or its value's: its features, where they lie, and which exist."""
        shape, (batch, group) = self.results[number].shape, self.group
        return [
            (at, dims.ravel((self.share, batch, key, group, at), shape), guards)
            for at, guards in feature_vectors(self.indexer, shape[-1])
        ]
