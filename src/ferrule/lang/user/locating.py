"""From positions to offsets in a strided array. Offsets and strides count elements, and offsets have 64 bits.

The functions take a kernel's values or Python integers. In a grid position, `x` is the last axis, and `y` the one
before it.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

from ferrule.core import dims
from ferrule.core.arguments import dim, integer
from ferrule.core.dims import Symbolic
from ferrule.core.dtypes import DataType, limits
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError
from ferrule.lang.user.tracer import Tracer
from ferrule.lang.user.values import Value, as_index

Index = Value | int


def ceildiv(n: Any, m: Any) -> Any:
    """The ceiling of `n / m`, for `n >= 0` and `m > 0`, in their type. It does not overflow near that type's limit."""
    if not isinstance(n, Value) and not isinstance(m, Value):
        n = dim("n", n, least=0)
        return dims.ceildiv(n, dim("m", m, least=1))
    quotient = n // m
    if not quotient.dtype.is_integer:
        raise DataTypeError(f"ceildiv takes integers, but got {quotient.dtype}.")
    # The first way keeps a size a size. The second needs no sign.
    signed = all(x.dtype.is_signed for x in (n, m) if isinstance(x, Value))
    return (n - 1) // m + 1 if signed else quotient + (n % m != 0)


def elem_to_loc(e: Index | Sequence[Index], shape: Sequence[Index], strides: Sequence[Index]) -> Index:
    """The offset of element number `e`, in row-major order, of an array with `shape` and `strides`.

    `e` may also be a grid position `(x, y, z)`, in which `z` numbers the elements of all axes but the last two.
    """
    return _locations(e, shape, strides)[0]


def elem_to_loc_1(x: Index, stride: Index) -> Index:
    """The offset of `x` in an array of one axis."""
    return _offset([x], [stride])


def elem_to_loc_2(position: Sequence[Index], strides: Sequence[Index]) -> Index:
    """The offset of `(x, y)` in an array of two axes."""
    return _offset(_several("position", position, 2)[::-1], strides)


def elem_to_loc_3(position: Sequence[Index], strides: Sequence[Index]) -> Index:
    """The offset of `(x, y, z)` in an array of three axes."""
    return _offset(_several("position", position, 3)[::-1], strides)


def elem_to_loc_2_nd(
    position: Sequence[Index], shape: Sequence[Index], a_strides: Sequence[Index], b_strides: Sequence[Index]
) -> tuple[Index, ...]:
    """`elem_to_loc((x, y, z), ...)` in each of two arrays of one shape. `z` is taken apart once."""
    return _locations(_several("position", position, 3), shape, a_strides, b_strides)


def elem_to_loc_3_nd(
    position: Sequence[Index],
    shape: Sequence[Index],
    a_strides: Sequence[Index],
    b_strides: Sequence[Index],
    c_strides: Sequence[Index],
) -> tuple[Index, ...]:
    """`elem_to_loc((x, y, z), ...)` in each of three arrays of one shape. `z` is taken apart once."""
    return _locations(_several("position", position, 3), shape, a_strides, b_strides, c_strides)


class LoopedElemToLoc:
    """A cursor in a kernel, which starts at element 0 of an array with `shape` and `strides` and keeps its offset.

    A step adds a stride and carries between axes, with no division. With `rank=0` it keeps nothing, and `location`
    divides instead. `offset_type` may be "int32" if fixed lengths and strides show that all offsets fit. A `per_lane`
    cursor has a place for each lane, as after `next(k.lane)`.
    """

    def __init__(
        self,
        shape: Sequence[Index],
        strides: Sequence[Index],
        *,
        rank: int | None = None,
        offset_type: DataType | str = "int64",
        per_lane: bool = False,
    ) -> None:
        self._k, self._shape = Tracer(), _several("shape", shape)
        self._strides = _several("strides", strides, len(self._shape))
        self._rank = len(self._shape) if rank is None else integer("rank", rank)
        if self._rank not in (0, len(self._shape)):
            raise ShapeError(f"rank must be 0 or the shape's {len(self._shape)}, but is {rank}.")
        self._type = _offset_type(DataType(offset_type), self._shape, self._strides)
        self._offset, *self._index = (
            self._k.variable(0, self._type, per_lane=per_lane) for _ in range(max(self._rank, 1))
        )

    def next(self, n: Index = 1) -> None:
        """Move `n` elements on, where `n` is not negative. A longer step than 1 divides where it leaves a row."""
        if self._rank:
            self._advance(self._rank - 1, _wide("n", n), single=isinstance(n, int) and n == 1)

    def _advance(self, axis: int, n: Any, single: bool) -> None:
        self._offset.value += n * self._strides[axis]
        if axis == 0:  # Nothing is carried out of the first axis, so its index is not kept.
            return
        index, length = self._index[axis - 1], self._shape[axis]
        index.value += n
        with self._k.when(index.value >= length):
            carry = 1 if single else index.value // length
            index.value -= carry * length
            self._offset.value -= carry * length * self._strides[axis]
            self._advance(axis - 1, carry, single)

    def location(self, e: Index | None = None) -> Value:
        """The offset of the cursor's element. Only a cursor of rank 0 needs to be told that this is number `e`."""
        if self._rank or not self._shape:
            return self._offset.value
        if e is None:
            raise ArgumentError("a cursor of rank 0 keeps no place, so location needs the element's number.")
        return as_index("e", elem_to_loc(e, self._shape, self._strides)).astype(self._type)


def _offset_type(dtype: DataType, shape: Sequence[Any], strides: Sequence[Any]) -> DataType:
    if dtype is DataType.INT32:
        fixed = all(isinstance(x, int) for x in (*shape, *strides))
        if not fixed or max(math.prod(shape), dims.bound(dims.dot(shape, list(map(abs, strides))))) > limits(dtype)[1]:
            raise DataTypeError("int32 may not hold every offset of this array. Use offset_type='int64'.")
    elif dtype is not DataType.INT64:
        raise DataTypeError(f"offset_type must be int32 or int64, but is {dtype}.")
    return dtype


def _locations(e: Any, shape: Sequence[Index], *strides: Sequence[Index]) -> tuple[Index, ...]:
    lengths = _several("shape", shape)
    if isinstance(e, Sequence):
        if len(lengths) < 2:
            raise ShapeError(f"a grid position needs an array of two axes or more, but this one has {len(lengths)}.")
        x, y, z = _several("position", e, 3)
        index = [*_unravel(z, lengths[:-2]), y, x]
    else:
        index = _unravel(_wide("e", e), lengths)
    return tuple(_offset(index, each) for each in strides)


def _unravel(e: Any, shape: Sequence[Any]) -> list[Any]:
    def divide(n: Any, length: Any) -> Any:
        return n // length if isinstance(n, Value) or isinstance(length, Value) else dims.floordiv(n, length)

    return list(dims.unravel(e, shape, divide))


def _offset(index: Sequence[Any], strides: Sequence[Any]) -> Index:
    return cast(Index, dims.dot(_several("position", index), _several("strides", strides, len(index))))


def _several(role: str, items: object, count: int | None = None) -> list[Any]:
    if not isinstance(items, Sequence):
        raise DataTypeError(f"{role} must be a tuple or list of integers, but is {items!r}.")
    if count not in (None, len(items)):
        raise ShapeError(f"{role} must have {count} entries, but has {len(items)}.")
    return [_wide(f"an entry of {role}", item) for item in items]


def _wide(role: str, x: object) -> Any:
    return as_index(role, x) if isinstance(x, Value | Symbolic) else integer(role, x)
