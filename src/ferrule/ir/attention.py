"""Scaled dot-product attention, in tiles of queries so that its memory grows with the length, not its square."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir import random
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import cast, where
from ferrule.ir.joining import concatenate, section
from ferrule.ir.leaves import Iota, Size, literal
from ferrule.ir.matmul import matmul, swap
from ferrule.ir.normalization import Softmax
from ferrule.ir.reductions import reduce, total
from ferrule.ir.scan import scan
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import move_axis, pad, reshape

TILE = 128  # Queries whose scores exist at one time.
LONGEST_WHOLE = 256  # Up to this many, all scores are kept for the gradient, which is faster.
BANDS = 4


@dataclass(frozen=True)
class SoftmaxOrZeros(Softmax):
    """A softmax that gives zeros, not NaN, where every score is -infinity: for a query that sees no key."""

    def decompose(self, x: Value) -> Value:
        if x.shape[self.axis] == 0:
            return x
        peak = reduce(each.maximum, x, [self.axis])
        blind = each.equal(peak, -math.inf)
        powers = each.exp(x - where(blind, 0, peak))
        return powers * where(blind, 0, 1 / total(powers, [self.axis]))


@dataclass(frozen=True)
class Attention(Composite):
    """softmax(scale * q @ k.T + masks) @ v. Its operands are:

    - queries (batch, groups, heads in a group, queries, size), keys (batch, groups, keys, size), and values
      (batch, groups, keys, width);
    - the position of the first query, an int64; with `causal`, a query sees no later key, except the last `unmasked`;
    - a key for the random numbers of `dropout`;
    - masks of the queries' rank, that broadcast to (..., queries, keys): Booleans that allow, or floats to add.

    A key that a Boolean mask hides scores `hidden`. A query whose scores are all -infinity gives `zeros`, or else NaN.
    """

    scale: float
    causal: bool
    unmasked: int
    dropout: float
    hidden: float = -math.inf
    zeros: bool = True

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *others: TensorType) -> TensorType:
        return replace(q, shape=(*q.shape[:4], v.shape[3]))

    def decompose(self, q: Value, k: Value, v: Value, offset: Value, key: Value, *masks: Value) -> Value:
        length = q.shape[3]
        rows = reshape(Iota(length, DataType.INT64)(), (1, 1, 1, length, 1))
        words = self.words(q, k, key)
        from_start = offset.op == literal(0, offset.dtype).op
        offset = offset if from_start else each.minimum(offset, k.shape[2])  # Adding to it must not overflow.
        if self.causal and not (from_start and length == k.shape[2]):
            # What no query sees may hold anything, as the unused part of a cache does. It must not reach a sum.
            seen = reshape(self._visible(k, offset + (length - 1)), (k.shape[2], 1))
            k, v = where(seen, k, 0), where(seen, v, 0)
        attend = self._tile if dims.at_most(length, LONGEST_WHOLE) else self._tile_by_tile
        if not (self.causal and from_start) or self.unmasked or math.isinf(dims.interval_of(length)[1]):
            return attend(q, k, v, offset, rows, (*masks, *words))

        # Earlier queries see fewer keys. Bands of them leave out most of the scores that would be masked.
        height = TILE * math.ceil(dims.bound(length) / (TILE * BANDS))
        starts = range(0, max(int(dims.interval_of(length)[0]), 1), max(height, 1))
        bands = []
        for start, stop in pairwise([*starts, length]):
            visible = dims.minimum(stop, k.shape[2])
            q_band, rows_band, *cut = (
                x if x.shape[3] == 1 else section(x, 3, start, stop - start) for x in (q, rows, *masks, *words)
            )
            cut = [mask if mask.shape[4] == 1 else section(mask, 4, 0, visible) for mask in cut]
            bands.append(
                attend(q_band, section(k, 2, 0, visible), section(v, 2, 0, visible), offset, rows_band, tuple(cut))
            )
        return concatenate(bands, 3)

    def words(self, q: Value, k: Value, key: Value) -> list[Value]:
        """With dropout, the two words that scramble a key's number. Each query and head has its own, so that neither
        tiles nor bands change the numbers."""
        if not self.dropout:
            return []
        low, high = random.halves(random.derive(key, reshape(Iota(q.shape[3], key.dtype)(), (1, 1, 1, q.shape[3], 1))))
        return [low + random.positions((*q.shape[:3], 1, 1)) * cast(Size(k.shape[2])(), low.dtype), high]

    def _tile_by_tile(
        self, q: Value, k: Value, v: Value, offset: Value, rows: Value, masks: tuple[Value, ...]
    ) -> Value:
        """The gradient of this scan computes each tile's scores again, so none are kept."""
        moving = [mask for mask in masks if mask.shape[3] != 1]

        def step(carries: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
            tiled = dict(zip(moving, elements[2:], strict=True))
            return [], [self._tile(elements[0], k, v, offset, elements[1], tuple(tiled.get(x, x) for x in masks))]

        _, (tiles,) = scan(step, [], [_in_tiles(x) for x in (q, rows, *moving)])
        joined = reshape(move_axis(tiles, 0, 3), (*q.shape[:3], tiles.shape[0] * TILE, v.shape[3]))
        return section(joined, 3, 0, q.shape[3])

    def _visible(self, k: Value, position: Value) -> Value:
        """Along a last axis of keys: whether the query at `position` may see each."""
        keys = Iota(k.shape[2], DataType.INT32)()
        earlier = keys <= cast(each.minimum(each.maximum(position, -1), 2**31 - 1), DataType.INT32)
        return earlier | (keys >= k.shape[2] - self.unmasked) if self.unmasked else earlier

    def _tile(self, q: Value, k: Value, v: Value, offset: Value, rows: Value, masks: tuple[Value, ...]) -> Value:
        """Attention for the queries `q`, whose numbers are `rows`. The heads of a group share one product.

        With dropout, its `words` follow the masks.
        """
        masks, words = (masks[:-2], masks[-2:]) if self.dropout else (masks, ())
        stacked = (*q.shape[:2], q.shape[2] * q.shape[3])
        scores = reshape(matmul(reshape(q, (*stacked, q.shape[4])), swap(k)), (*q.shape[:4], k.shape[2])) * self.scale
        for mask in (*masks, *([self._visible(k, offset + rows)] if self.causal else [])):
            scores = where(mask, scores, self.hidden) if mask.dtype is DataType.BOOL else scores + mask
        weights = (SoftmaxOrZeros if self.zeros else Softmax)(4)(scores)
        if self.dropout:
            dropped = random.fraction(random.scramble(random.positions(k.shape[2:3]), words)) < self.dropout
            weights = weights * where(dropped, 0, literal(1 / (1 - self.dropout), weights.dtype))
        return reshape(matmul(reshape(weights, (*stacked, k.shape[2])), v), (*q.shape[:4], v.shape[3]))


def _in_tiles(x: Value) -> Value:
    """`x` with its axis of queries cut into tiles, which become a new first axis. What fills the last hides no key."""
    tiles: Dim = dims.ceildiv(x.shape[3], TILE)
    whole = pad(x, (0,) * 5, (*x.shape[:3], tiles * TILE, x.shape[4]), x.dtype is DataType.BOOL)
    return move_axis(reshape(whole, (*x.shape[:3], tiles, TILE, x.shape[4])), 3, 0)
