"""Attention in 16 bits as calls of cuDNN's fused kernels, which never write the scores to memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.backends.cuda.libraries.primitives import ALIGNED, MEBIBYTE, LibraryCall
from ferrule.backends.cuda.rules.epilogues import with_bias
from ferrule.backends.cuda.rules.pieces import cover, position_in_source
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.core.precision import Precision
from ferrule.ir import elementwise as each
from ferrule.ir.attention import Attention
from ferrule.ir.composite import GradientOf
from ferrule.ir.elementwise import cast, where
from ferrule.ir.groups import index_symbols
from ferrule.ir.joining import section
from ferrule.ir.layout import Place
from ferrule.ir.leaves import Iota, literal
from ferrule.ir.parts import Bundle, parts
from ferrule.ir.products import source_of, unconverted, widened
from ferrule.ir.value import TensorType, Value, rebuild
from ferrule.ir.views import move_axis, reshape
from ferrule.passes.precision import NARROW_TYPES, widened_from

SHORTEST = 33  # With fewer queries or keys the scores are small, and not worth the second that a plan takes to build.
WIDEST = 128  # Features of a head that every architecture takes.
TILE = 128  # The kernels' own buffers have lengths that are multiples of this.
QUERIES, KEYS, VALUES = range(3)


@dataclass(frozen=True)
class FusedAttention(LibraryCall, Bundle):
    """Attention and the logarithm of each query's sum of powers, from queries, keys and values. All that have
    features are (batch, length, heads, size). The three operands may lie in a wider tensor, as that of one projection:
    each has the number of its first element in `starts`, and the elements from one position to the next in `pitches`.

    If it is `ragged`, four more operands end the list: the numbers of queries and of keys in each sample, and where
    each sample's queries and keys start. One plan then serves all sizes up to their bounds.
    """

    scale: float
    causal: bool
    starts: tuple[int, ...]
    pitches: tuple[int, ...]
    ragged: bool
    races: bool

    routine = "cudnn_attention"

    def result_types(self, q: TensorType, *others: TensorType) -> list[TensorType]:
        batch, length, heads, _ = map(dims.bound, q.shape)
        return [q, TensorType((batch, heads, length), DataType.FLOAT32)]

    def work(self, y: Value) -> Dim:
        return 2 * y.operands[QUERIES].size * y.operands[KEYS].shape[1]

    def arguments(self, y: Value) -> tuple[dict[str, Any], tuple[Dim, ...]]:
        q, k = y.operands[:2]
        sizes = (*q.shape, *k.shape[1:3])
        settings = vars(self) | {"operands": q.dtype, "gives": "result"}
        return settings, tuple(map(dims.bound, sizes)) if self.ragged else sizes

    def workspace_bytes(self, y: Value) -> int:
        return MEBIBYTE


@dataclass(frozen=True)
class FusedAttentionGradients(FusedAttention):
    """The gradients of queries, keys and values. After those three it takes both results and the first's gradient.

    If they are `packed`, there is one result, in which they lie as the operands do in theirs.
    """

    packed: bool

    def result_types(self, q: TensorType, *others: TensorType) -> list[TensorType]:
        return [TensorType((*q.shape[:2], self.pitches[0]), q.dtype)] if self.packed else [q, *others[:2]]

    def work(self, y: Value) -> Dim:
        return 5 * super().work(y) // 2

    def arguments(self, y: Value) -> tuple[dict[str, Any], tuple[Dim, ...]]:
        settings, sizes = super().arguments(y)
        return settings | {"gives": "gradients"}, sizes

    def workspace_bytes(self, y: Value) -> int:
        """It sums gradients in float32, for each head. Without atomics, it keeps the scores' gradient instead."""
        batch, _, heads, size = map(dims.bound, y.operands[QUERIES].shape)
        queries, keys = (math.ceil(dims.bound(x.shape[1]) / TILE) * TILE for x in y.operands[:2])
        each_head = 4 * (size + 2) * (queries + 2 * keys) + (0 if self.races else 2 * queries * keys)
        return batch * heads * each_head + MEBIBYTE


def fused_attention(value: Value, precision: Precision, races: bool) -> Value | None:
    """`value`, which is an `Attention` or the gradient of an operand of one, if cuDNN can compute it."""
    op, operands = (value.op.op, value.operands[1:]) if isinstance(value.op, GradientOf) else (value.op, value.operands)
    assert isinstance(op, Attention)
    stored = {widened_from(x) for x in operands[:3]}
    dtype = (len(stored) == 1 and stored.pop()) or NARROW_TYPES.get(precision)
    if dtype is None or not _is_supported(op, *operands):
        return None

    q, k, v = (_by_position(_narrowed(x, dtype)) for x in operands[:3])
    ragged = not all(isinstance(x.shape[1], int) for x in (q, k))
    placed, starts, pitches = zip(*((not ragged and _where_it_lies(x)) or _dense(x) for x in (q, k, v)), strict=True)
    bounds = [Place()(x) for x in _bounds_of_samples(q, k)] if ragged else []
    settings = op.scale, op.causal, starts, pitches, ragged, races
    y, logarithms = parts(FusedAttention(*settings)(*placed, *bounds))
    if isinstance(value.op, GradientOf):
        dy = Place()(_by_position(_narrowed(value.operands[0], dtype)))
        packed, number = _fill_one_tensor(placed, starts, pitches), value.op.index
        gradients = parts(FusedAttentionGradients(*settings, packed)(*placed, y, logarithms, dy, *bounds))
        shape = placed[number].shape
        y = (
            reshape(section(gradients[0], 2, starts[number], shape[2] * shape[3]), shape)
            if packed
            else gradients[number]
        )
    return widened(reshape(move_axis(y, 1, 2), value.shape))


def _is_supported(op: Attention, q: Value, k: Value, v: Value, offset: Value, key: Value, *masks: Value) -> bool:
    """Our masks and dropout have no counterpart there that means the same."""
    size, lengths = q.shape[4], (q.shape[3], k.shape[2])
    square = offset.op == literal(0, offset.dtype).op and lengths[0] == lengths[1]
    plain = not (masks or op.dropout or op.unmasked) and (square or not op.causal) and q.dtype is DataType.FLOAT32
    fixed = all(isinstance(extent, int) for extent in (*q.shape[1:3], size))
    fits = fixed and size == v.shape[3] and size % ALIGNED == 0 and dims.at_most(size, WIDEST)
    within = all(dims.at_most(1, x.size) and dims.at_most(x.size, 2**31 - 1) for x in (q, k))
    return plain and fits and within and all(dims.at_most(SHORTEST, length) for length in lengths)


def _narrowed(x: Value, dtype: DataType) -> Value:
    """`x` as a view of a narrow tensor, which the other thirds of a projection share."""
    if widened_from(x) is dtype:
        return unconverted(x)
    source = source_of(x)
    return rebuild([x], {source: with_bias(source, dtype, rounds=True) or cast(source, dtype)})[0]


def _by_position(x: Value) -> Value:
    """(batch, heads..., length, size) as (batch, length, heads, size)."""
    return move_axis(reshape(x, (x.shape[0], dims.product(x.shape[1:-2]), *x.shape[-2:])), 2, 1)


def _dense(x: Value) -> tuple[Value, int, int]:
    return Place()(x), 0, dims.bound(x.shape[2] * x.shape[3])


def _where_it_lies(x: Value) -> tuple[Value, int, int] | None:
    """`x` as a view of memory, with its start and its pitch, if it has the same columns of each row of a tensor."""
    source, index = source_of(x), index_symbols(x.shape)
    pitch = source.size // (x.shape[0] * x.shape[1])
    row, column = dims.ravel(index[:2], x.shape[:2]), dims.ravel(index[2:], x.shape[2:])
    start = position_in_source(x, index) - row * pitch - column
    if not (isinstance(start, int) and isinstance(pitch, int)) or start % ALIGNED or pitch % ALIGNED:
        return None
    return (rebuild([x], {source: Place()(source)})[0], start, pitch) if pitch >= _dense(x)[2] else None


def _fill_one_tensor(operands: Sequence[Value], starts: Sequence[int], pitches: Sequence[int]) -> bool:
    spans = [(start, x.shape[2] * x.shape[3]) for start, x in zip(starts, operands, strict=True)]
    return len(set(pitches)) == len({x.shape[1] for x in operands}) == 1 and cover(spans, pitches[0])


def _bounds_of_samples(q: Value, k: Value) -> Sequence[Value]:
    """The operands that make attention `ragged`. Samples beyond the batch are empty."""
    batch = q.shape[0]
    samples, edges = (Iota(dims.bound(batch) + extra, DataType.INT64)() for extra in (0, 1))
    lengths = (where(samples < batch, x.shape[1], 0) for x in (q, k))
    starts = (each.minimum(edges, batch) * dims.product(x.shape[1:]) for x in (q, k))
    return [cast(x, DataType.INT32) for x in (*lengths, *starts)]
