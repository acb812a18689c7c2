"""What the schedules of attention and of its gradients share: their blocks, masks and dropout.

Each lane has a row. So the softmax needs nothing from other lanes, and keys and values enter their products one
number at a time. A task takes a block of rows through the keys that they see, a block at a time. It copies each block
into sheets, because the rows of a head may lie a multiple of the cache's size apart.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from ferrule.backends.cpu.attention.primitives import Tiled, tile_span
from ferrule.backends.cpu.sheets import Sheet
from ferrule.backends.cpu.targets import Target
from ferrule.backends.cpu.tiles import Matrix, even_block, multiply
from ferrule.codegen.attention import KEYS, MASKS, POSITION, VALUES, feature_vectors, keys_seen
from ferrule.codegen.frame import Frame
from ferrule.codegen.written import WrittenSchedule
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.ir import random
from ferrule.ir.parts import Part
from ferrule.lang.kernel import Value

FLOAT, INT = DataType.FLOAT32, DataType.INT32
Op = TypeVar("Op", bound=Tiled)


class TiledSchedule(WrittenSchedule[Op]):
    """A subclass sets the task's `group`, and the `first` row of the block that it is working on."""

    group: Shape
    first: Dim

    def __init__(self, frame: Frame, target: Target) -> None:
        super().__init__(frame)
        q, k, v = self.result.operands[:3]
        self.settings, self.target = self.op.attention, target
        self.heads, self.rows, self.length = q.shape[2], q.shape[2] * q.shape[3], k.shape[2]
        self.size, self.width = dims.bound(k.shape[3]), dims.bound(v.shape[3])
        self.span = tile_span(target, q)
        # Keys and values take a sixth of the second-level cache.
        most = min(target.cache_bytes // (24 * (self.size + self.width)), target.depth_block + target.tile_rows * 2)
        self.depth = even_block(self.length, most, target.tile_rows)
        self.keys, self.values = (Sheet(self.indexer, self.depth, n) for n in (self.size, self.width))
        self.results = {
            x.op.index: x for x in frame.pointers if isinstance(x.op, Part) and x.operands[0] is self.result
        }

    @property
    def row_count(self) -> Dim:
        return dims.minimum(self.op.block, self.rows - self.first)

    @contextmanager
    def tiles(self) -> Iterator[Dim]:
        """Visit the block's tiles, by the first row of each within the block."""
        count = self.named(dims.ceildiv(self.row_count, self.span), self.op.block + 1)
        with self.indexer.loop(count, certain=True) as tile:
            yield tile * self.span

    @contextmanager
    def key_blocks(self) -> Iterator[tuple[Dim, Dim]]:
        """Visit the blocks of keys that the block of rows sees, by their first key and their count, and copy them."""
        indexer, seen, height = self.indexer, self._seen(self.op.block), self.target.tile_rows
        with indexer.loop(dims.ceildiv(seen, self.depth)) as block:
            start = block * self.depth
            count = self.named(dims.minimum(self.depth, seen - start), self.depth + 1)
            with indexer.loop(dims.ceildiv(count, height) * height, certain=True) as key:
                index = (*self.group, start + dims.minimum(key, count - 1))  # The last key fills the last tile.
                for operand, sheet in ((KEYS, self.keys), (VALUES, self.values)):
                    sheet.store(key, 0, self._features(operand, index))
            yield start, count

    def seen_by_tile(self, top: Dim, start: Dim, count: Dim) -> Dim:
        """How many of a block's keys the tile at `top` sees."""
        if not self.settings.causal:
            return count
        return self.indexer.bind_clamped(self.indexer.value(self._seen(top + self.span) - start), count + 1)

    def _seen(self, rows: Dim) -> Dim:
        """How many keys the block's first `rows` see."""
        return keys_seen(self.frame, self._place(rows - 1)[1]) if self.settings.causal else self.length

    def _place(self, row: Dim) -> tuple[Dim, Dim]:
        """The head and the query of a row of the block. Rows beyond the last repeat it."""
        row = dims.minimum(self.first + row, self.rows - 1)
        return row % self.heads, row // self.heads

    def _features(self, operand: int, index: Shape) -> list[Value]:
        columns = feature_vectors(self.indexer, self.result.operands[operand].shape[-1])
        return [self.frame.operand(operand, (*index, at), guards) for at, guards in columns]

    def fetch_rows(self, operand: int, plain: Sheet, turned: Sheet, scale: float = 1) -> None:
        """Copy the block's rows of an operand, both as they are and with a row in each lane."""
        count = dims.ceildiv(self.row_count, self.span) * self.span
        with self.indexer.loop(count, certain=True) as row:
            vectors = self._features(operand, (*self.group, *self._place(row)))
            plain.store(row, 0, vectors if scale == 1 else [x * scale for x in vectors])
        plain.turn_into(turned, count, self.result.operands[operand].shape[-1])

    def deliver_rows(self, number: int, turned: Sheet, plain: Sheet, factors: Sheet | None = None) -> None:
        """Write the block's rows of result `number`, by way of `plain`: times their `factors`, or else the scale."""
        indexer, y = self.indexer, self.results[number]
        turned.turn_into(plain, y.shape[-1], self.row_count)
        with indexer.loop(self.row_count, certain=True) as row:
            (head, query), factor = self._place(row), factors.element(0, row) if factors else self.settings.scale
            for at, guards in feature_vectors(indexer, y.shape[-1]):
                offset = dims.ravel((self.group[0], query, self.group[1], head, at), y.shape)
                indexer.store(self.frame.pointers[y], offset, plain.element(row, at) * factor, guards)

    def lanes(self, top: Dim) -> list[Dim]:
        """The rows of the tile at `top`, a vector at a time."""
        return [top + at + self.indexer.lane.dim for at in range(0, self.span, self.k.lanes)]

    def _by_row(self, operand: int, key: Dim, row: Dim) -> Value:
        places = zip((*self.group, key, self.first + row), self.result.operands[operand].shape, strict=True)
        return self.frame.operand(operand, [0 if extent == 1 else at for at, extent in places])

    def masked(self, score: Value, key: Dim, row: Dim) -> Value:
        for operand in range(MASKS, MASKS + self.op.masks):
            mask = self._by_row(operand, key, row)
            score = mask.select(score, self.settings.hidden) if mask.dtype is DataType.BOOL else score + mask
        if not self.settings.causal:
            return score
        last = self.frame.operand(POSITION, ()) + self.indexer.value((self.first + row) // self.heads, INT)
        return (last < self.indexer.value(key, INT)).select(-math.inf, score)

    def unless_hidden(self, gradient: Value, key: Dim, row: Dim) -> Value:
        """The `gradient` of a masked score, as that of the score itself."""
        for operand in range(MASKS, MASKS + self.op.masks):
            if self.result.operands[operand].dtype is DataType.BOOL:
                gradient = self._by_row(operand, key, row).select(gradient, 0.0)
        return gradient

    def after_dropout(self, x: Value, key: Dim, row: Dim) -> Value:
        if not (rate := self.settings.dropout):
            return x
        words = [self._by_row(MASKS + self.op.masks + half, 0, row) for half in range(2)]
        word = random.scramble(self.indexer.value(key, DataType.UINT32), words)
        return x * (random.fraction(word) < rate).select(0.0, self.k.constant(1 / (1 - rate), FLOAT))

    def multiply(self, sums: Matrix, a: Matrix, b: Matrix, rows: Dim, depth: Dim, *, adds: bool = False) -> None:
        """A product whose columns are the rows of one tile."""
        multiply(self.indexer, self.target, sums, a, b, (rows, depth, self.span), 0 if adds else -1)

    def clear(self, sheet: Sheet, rows: int, value: float = 0) -> None:
        """Fill `rows` of a sheet that has the block's rows in its lanes."""
        with self.indexer.loop(rows) as row:
            sheet.store(row, 0, [self.k.constant(value, FLOAT, vector=True)] * (self.op.block // self.k.lanes))
