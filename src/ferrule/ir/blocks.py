"""Dequantizing codes of any rank, whose scales or tables each serve a block of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ShapeError
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import cast
from ferrule.ir.indexing import Gather, scatter_add
from ferrule.ir.leaves import Iota
from ferrule.ir.resampling import repeat
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import Slice, assume_shape, broadcast, move_axis, reshape

Blocks = tuple[int | None, ...]
"""A block's length along each axis. None stands for all of the axis."""


def blocks_of(shape: Shape, entries: Shape, noun: str) -> Blocks:
    """The whole blocks that give a tensor of `shape` as many `entries` along each axis. A scalar serves all."""
    message = (
        f"the {noun} has shape {entries}, but must be a scalar or divide each axis of {shape} into whole blocks. "
        "A last block that is short takes a block_shape."
    )
    if len(entries) not in (0, len(shape)):
        raise ShapeError(message)

    def block(length: Dim, count: Dim) -> int | None:
        if count in (1, length):
            return None if count == 1 else 1
        ratio = length // count if count != 0 else 0
        if isinstance(ratio, int) and (ratio == 0 or ratio * count != length):
            raise ShapeError(message)
        return ratio if isinstance(ratio, int) else 1  # With a named axis, each call checks that the two are equal.

    return tuple(map(block, shape, entries or (1,) * len(shape)))


def entries_of(shape: Shape, blocks: Blocks) -> Shape:
    """How many `blocks` there are along each axis of `shape`."""
    return tuple(dims.ceildiv(length, block) if block else 1 for length, block in zip(shape, blocks, strict=True))


def spread(x: Value, shape: Shape, blocks: Blocks | None = None, noun: str = "scale") -> Value:
    """`x` with each entry repeated over its block of `shape`: y[i] = x[i // blocks]. The last block may be short.

    `x` is a scalar or has an axis for each of `shape`. Further axes of `x` are kept, after those.
    """
    if blocks is not None and len(blocks) != len(shape):
        raise ShapeError(f"block_shape is {blocks}, but must have a length for each axis of {shape}.")
    if x.ndim == 0:
        return broadcast(x, shape)
    own = x.shape[len(shape) :]
    blocks = blocks_of(shape, x.shape[: len(shape)], noun) if blocks is None else blocks
    entries = entries_of(shape, blocks) + own
    message = f"the {noun} has shape {x.shape}, but shape {shape} in blocks of {blocks} needs one of shape {entries}."
    x = assume_shape(x, entries, message)
    for axis, block in enumerate(blocks):
        x = repeat(x, axis, block or 1)
    covered = (*(length if block else 1 for length, block in zip(shape, blocks, strict=True)), *own)
    return broadcast(x if x.shape == covered else Slice((0,) * x.ndim, (1,) * x.ndim, covered)(x), shape + own)


def check_rank(x: Value, shape: Shape, noun: str) -> None:
    if x.ndim not in (0, len(shape)):
        raise ShapeError(f"the {noun} has shape {x.shape}, but must be a scalar or have the rank of {shape}.")


def dequantize_affine(
    codes: Value, scale: Value, zero_point: Value | None, minimum: Value | None, blocks: Blocks | None = None
) -> Value:
    """scale * (codes - zero_point) + minimum, in float32. All but the codes are `spread` over `blocks`."""

    def each(x: Value, noun: str) -> Value:
        check_rank(x, codes.shape, noun)
        return spread(cast(x, DataType.FLOAT32), codes.shape, blocks, noun)

    y = cast(codes, DataType.FLOAT32)
    y = (y if zero_point is None else y - each(zero_point, "zero point")) * each(scale, "scale")
    return y if minimum is None else y + each(minimum, "minimum")


@dataclass(frozen=True)
class LookUp(Composite):
    """y[i, v] = table[i // groups, codes[i], v]. The table has an axis for each of the codes', and two more."""

    groups: Blocks

    def infer(self, table: TensorType, codes: TensorType) -> TensorType:
        return replace(table, shape=(*codes.shape, table.shape[-1]))

    def decompose(self, table: Value, codes: Value) -> Value:
        tables = spread(table, codes.shape, self.groups, "table")
        return reshape(
            Gather(codes.ndim)(tables, reshape(codes, (*codes.shape, 1, 1))), (*codes.shape, table.shape[-1])
        )

    def gradient(self, dy: Value, y: Value, table: Value, codes: Value) -> tuple[Value | None, ...]:
        # That of the decomposition would hold a whole table for each code.
        *grid, entries, width = table.shape
        numbers = reshape(Iota(dims.product(grid), DataType.INT64)(), grid)
        rows = spread(numbers, codes.shape, self.groups) * entries + cast(codes, DataType.INT64)
        flat = reshape(rows, (codes.size, 1)), reshape(dy, (codes.size, width))
        return reshape(scatter_add(*flat, 0, dims.product(grid) * entries), table.shape), None


def look_up(codes: Value, table: Value, groups: Sequence[int | None], axis: int | None) -> Value:
    """The vectors of `table`, (groups..., entries, V), that `codes` pick. `axis` grows V times; without one, V is 1."""
    y = LookUp(tuple(groups))(table, codes)
    if axis is None:
        return reshape(y, codes.shape)
    shape = (length * table.shape[-1] if number == axis else length for number, length in enumerate(codes.shape))
    return reshape(move_axis(y, -1, axis + 1), shape)
