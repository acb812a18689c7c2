"""Matrices whose elements are codes of a few bits, with a scale for each group of them along a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType, limits
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import cast
from ferrule.ir.indexing import take
from ferrule.ir.joining import section
from ferrule.ir.leaves import Iota
from ferrule.ir.reductions import total
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import broadcast, full, pad, reshape

WORD = 32
"""Bits in the words that hold a row's codes."""
T = TypeVar("T")


class Parts(NamedTuple, Generic[T]):
    """What a quantized matrix consists of. Each but `table` has one row for each of the matrix's."""

    codes: T
    """uint32 words, filled from their lowest bits, which cover whole groups."""
    scales: T
    zero_points: T | None = None
    minima: T | None = None
    table: T | None = None
    """The 2^bits levels that codes stand for."""

    def present(self) -> dict[str, T]:
        return {name: part for name, part in zip(self._fields, self, strict=True) if part is not None}


@dataclass(frozen=True)
class Packing:
    """How rows of `length` values are coded: value = scale * (level - zero point) + minimum, in float32.

    A code's level is its entry in the table if there is one, and otherwise the unsigned code less `zero`.
    `extras` names the optional `Parts` that there are. The last group may be short.
    """

    bits: int
    group_size: int
    length: int
    zero: int = 0
    extras: tuple[str, ...] = ()

    @property
    def groups(self) -> int:
        return -(-self.length // self.group_size)

    @property
    def words(self) -> int:
        """The words of a row."""
        return -(-self.groups * self.group_size // self.per_word)

    @property
    def per_word(self) -> int:
        return WORD // self.bits

    @property
    def is_aligned(self) -> bool:
        """Whether each group starts a word, as the written schedules need."""
        return self.group_size % self.per_word == 0

    def parts(self, operands: Sequence[T]) -> Parts[T]:
        """`operands`, which are the present parts in order, by name."""
        return Parts(**dict(zip(("codes", "scales", *self.extras), operands, strict=True)))

    def each_by_rows(self, change: Callable[[T], T], operands: Sequence[T]) -> list[T]:
        """`operands` after a `change` to each that has the matrix's rows."""
        return [x if name == "table" else change(x) for name, x in self.parts(operands).present().items()]


@dataclass(frozen=True)
class Dequantize(Composite):
    """The float32 matrix (rows, length) that the present `Parts` stand for.

    A product with it, or a lookup of its rows, never computes the whole of it: see `passes/quantized.py`.
    """

    packing: Packing

    def infer(self, codes: TensorType, *others: TensorType) -> TensorType:
        return TensorType((codes.shape[0], self.packing.length), DataType.FLOAT32)

    def decompose(self, *operands: Value) -> Value:
        packing, parts = self.packing, self.packing.parts(operands)
        grouped = (parts.codes.shape[0], packing.groups, packing.group_size)

        def of_group(part: Value) -> Value:
            return broadcast(reshape(cast(part, DataType.FLOAT32), (*grouped[:2], 1)), grouped)

        codes = cast(unpack(parts.codes, packing.bits, packing.groups * packing.group_size), DataType.INT32)
        codes = reshape(codes, grouped)
        y = cast(codes - packing.zero if parts.table is None else take(parts.table, codes, 0), DataType.FLOAT32)
        y = (y if parts.zero_points is None else y - of_group(parts.zero_points)) * of_group(parts.scales)
        y = y if parts.minima is None else y + of_group(parts.minima)
        return section(reshape(y, (grouped[0], dims.product(grouped[1:]))), 1, 0, packing.length)


def centred_codes(codes: Value, zero_points: Value) -> Value:
    """A matrix of 8-bit integers less a column of `zero_points`, as a `Dequantize`, so that products read bytes."""
    rows, length = codes.shape
    assert isinstance(length, int)
    zero = -int(limits(codes.dtype)[0])
    packing = Packing(8, -(-length // WORD) * WORD, length, zero, ("zero_points",))
    unsigned = pad(cast(cast(codes, DataType.INT32) + zero, DataType.UINT32), (0, 0), (rows, packing.group_size))
    fields = reshape(unsigned, (rows, packing.words, packing.per_word))
    words = total(fields << (Iota(packing.per_word, DataType.UINT32)() * packing.bits), [2])
    scales = full((rows, 1), 1, DataType.FLOAT32)
    return Dequantize(packing)(reshape(words, (rows, packing.words)), scales, cast(zero_points, DataType.FLOAT32))


def unpack(words: Value, bits: int, length: Dim, *, signed: bool = False) -> Value:
    """The first `length` codes along the last axis of unsigned `words`, lowest bits first, as uint8 or int8."""
    count = 8 * words.dtype.itemsize // bits
    fields = (reshape(words, (*words.shape, 1)) >> (Iota(count, words.dtype)() * bits)) & (2**bits - 1)
    codes = section(reshape(fields, (*words.shape[:-1], words.shape[-1] * count)), words.ndim - 1, 0, length)
    if not signed:
        return cast(codes, DataType.UINT8)
    return cast((cast(codes, DataType.INT32) ^ 2 ** (bits - 1)) - 2 ** (bits - 1), DataType.INT8)
