"""Attention and its gradients as primitives that never hold more than a block of scores.

Their *rows* are the queries, each with all the heads of its group, which so share one pass over the keys.
"""

import math
from dataclasses import dataclass, replace

from ferrule.backends.cpu.contraction import TASKS, panel_width
from ferrule.backends.cpu.targets import Target
from ferrule.backends.cpu.tiles import even_block
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.core.precision import Precision
from ferrule.ir.attention import Attention
from ferrule.ir.cached_attention import as_stored, attend_one_by_one, cached_operands, first_position, fits_a_task
from ferrule.ir.composite import GradientOf
from ferrule.ir.elementwise import cast
from ferrule.ir.groups import index_symbols
from ferrule.ir.joining import section
from ferrule.ir.layout import Place
from ferrule.ir.leaves import literal
from ferrule.ir.parts import Bundle, parts
from ferrule.ir.products import source_of
from ferrule.ir.reductions import total
from ferrule.ir.value import TensorType, Value, rebuild
from ferrule.ir.views import broadcast, index_in, reshape, squeeze, through_views, transpose

FEW_QUERIES = 4  # Up to this many go through a cache one by one.
DECODING_TASKS = 8  # If their heads are fewer, they share out the keys too.
WIDEST_TILE = 32  # A ragged last tile takes as long as a whole one.
MOST_ROWS = 128  # In a block. With more, a task's sheets would leave the second-level cache.


@dataclass(frozen=True)
class Tiled(Bundle):
    """Computes `attention` for a `block` of rows at a time.

    The operands begin with its queries, keys and values, an int32 position, and its `masks` as (batch, groups, keys,
    rows). With dropout, the two words that key each row's hash follow, as (batch, groups, 1, rows).
    """

    attention: Attention
    masks: int
    block: int

    def work(self, y: Value) -> Dim:
        q, k, v = y.operands[:3]
        return dims.product(q.shape[:4]) * k.shape[2] * (k.shape[3] + v.shape[3])


@dataclass(frozen=True)
class AttendInTiles(Tiled):
    """The results are the output as (batch, queries, groups, heads, width), and for each row what was subtracted from
    its scores and what its powers were multiplied by. A sum of those two logarithms would lose the second."""

    def result_types(self, q: TensorType, k: TensorType, v: TensorType, *others: TensorType) -> list[TensorType]:
        softmax = (*q.shape[:2], 2, dims.ceildiv(q.shape[2] * q.shape[3], self.block) * self.block)
        return [replace(q, shape=shape) for shape in (_by_position(q.shape, v.shape[3]), softmax)]


@dataclass(frozen=True)
class TileGradients(Tiled):
    """The last operands are the output, its gradient, and the second result of `AttendInTiles`.

    The results are the gradient of the queries, in the output's order of axes, and those of the keys and values as
    (shares, batch, keys, groups, features). The blocks of rows are dealt out in turn to the `shares`.
    """

    shares: int

    def result_types(self, q: TensorType, k: TensorType, v: TensorType, *others: TensorType) -> list[TensorType]:
        shared = [(self.shares, x.shape[0], x.shape[2], x.shape[1], x.shape[3]) for x in (k, v)]
        return [replace(q, shape=shape) for shape in (_by_position(q.shape, q.shape[4]), *shared)]

    def work(self, y: Value) -> Dim:
        return super().work(y) * 5 // 2


def _by_position(q: Shape, features: Dim) -> Shape:
    """The heads of a query lie side by side, as the products before and after attention have them."""
    return q[0], q[3], q[1], q[2], features


def _by_head(x: Value) -> Value:
    return transpose(x, (0, 2, 3, 1, 4))


def attention(value: Value, target: Target, precision: Precision) -> Value | None:
    """`value` by a written schedule, if it is attention or a gradient of that which has one."""
    op = value.op
    if isinstance(op, Attention):
        cached = cached_operands(value)
        if cached and dims.at_most(value.shape[3], FEW_QUERIES):
            return attend_one_by_one(op.scale, cached, DECODING_TASKS)
        if cached or _has_schedule(op, value.operands, target, precision):
            return _by_head(parts(_forward(op, value.operands, target))[0])
    if isinstance(op, GradientOf) and isinstance(op.op, Attention) and op.index < 3:
        dy, *operands = value.operands
        if _has_schedule(op.op, tuple(operands), target, precision):
            gradient = parts(_backward(_forward(op.op, tuple(operands), target), dy))[op.index]
            if op.index == 0:
                return _by_head(gradient)
            return transpose(squeeze(total(gradient, [0], window=True), [0]), (0, 2, 1, 3))
    return None


def _has_schedule(op: Attention, operands: tuple[Value, ...], target: Target, precision: Precision) -> bool:
    """A lower precision rounds the operands of both products, and too few rows would leave lanes idle."""
    q, k, v = operands[:3]
    skips_later_keys = not op.unmasked and op.hidden == -math.inf
    return (
        precision is Precision.FLOAT32
        and fits_a_task(k, v)
        and dims.bound(q.shape[2] * q.shape[3]) >= target.lanes
        and (skips_later_keys or not op.causal)
        and not any(map(dims.is_open, (*q.shape, *k.shape)))
    )


def _forward(op: Attention, operands: tuple[Value, ...], target: Target) -> Value:
    q, k, v, offset, key, *masks = operands
    span = tile_span(target, q)
    position = first_position(offset, q, k) if op.causal else literal(0, DataType.INT32)
    return AttendInTiles(op, len(masks), _block(q, span))(
        *map(_where_it_lies, (q, as_stored(k), as_stored(v))),
        Place()(position),
        *(_by_row(x, q, span) for x in (*masks, *op.words(q, k, key))),
    )


def _backward(forward: Value, dy: Value) -> Value:
    op, q, (y, softmax) = forward.op, forward.operands[0], parts(forward)
    assert isinstance(op, AttendInTiles)
    blocks = math.ceil(dims.bound(q.shape[2] * q.shape[3]) / op.block)
    gradients = TileGradients(op.attention, op.masks, op.block, min(_tasks_in_group(q), blocks))
    return gradients(*forward.operands, _by_head(y), _where_it_lies(dy), softmax)


def tile_span(target: Target, q: Value) -> int:
    """The rows of a register tile."""
    return min(panel_width(target, q.shape[2] * q.shape[3]), WIDEST_TILE)


def _tasks_in_group(q: Value) -> int:
    return math.ceil(TASKS / dims.bound(q.shape[0] * q.shape[1]))


def _block(q: Value, span: int) -> int:
    """The rows of a block: whole tiles of `span`, in blocks of about one size, and few enough for tasks to suffice."""
    tiles = math.ceil(dims.bound(q.shape[2] * q.shape[3]) / span)
    enough = (n for n in range(1, MOST_ROWS // span + 1) if math.ceil(tiles / n) >= _tasks_in_group(q))
    return span * even_block(tiles, max(enough, default=1))


def _where_it_lies(x: Value) -> Value:
    """`x` with adjacent features. A head is usually a run of some longer row, which then needs no copy."""
    index, source, holder = index_symbols(x.shape), source_of(x), x
    feature = index[-1]
    for base, at in through_views(x, index) if feature != 0 else ():
        if at and not any(dims.as_symbol(feature) in dims.symbols_of(place) for place in (*at[:-1], at[-1] - feature)):
            holder = base
        if base is source:
            break
    return rebuild([x], {holder: Place()(holder)})[0]


def _by_row(x: Value, q: Value, span: int) -> Value:
    """`x`, which broadcasts to the scores, as (batch, groups, keys, rows). Along an axis where it repeats, its length
    is 1. Its rows are in panels of `span`, so a tile can read whole vectors."""
    index = index_symbols(x.shape)
    varying = {symbol for at in index_in(source_of(x), x, index) for symbol in dims.symbols_of(at)}
    for axis, at in enumerate(index):
        if at != 0 and dims.as_symbol(at) not in varying and dims.at_most(1, x.shape[axis]):
            x = section(x, axis, 0, 1)
    x = cast(x, DataType.FLOAT32) if x.dtype.is_float else x
    alike = x.shape[2:4] == (1, 1)
    x = transpose(x if alike else broadcast(x, (*x.shape[:2], *q.shape[2:4], x.shape[4])), (0, 1, 4, 3, 2))
    return Place(None if alike else span)(reshape(x, (*x.shape[:3], x.shape[3] * x.shape[4])))
