"""Sizes and strides as arguments of a plan, and the few kinds of layout that plans tell apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from ferrule.core.dims import OPEN, Dim, Shape, Symbol
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ShapeError
from ferrule.ir.bits import Argument, halves
from ferrule.ir.elementwise import cast
from ferrule.ir.indexing import positions
from ferrule.ir.joining import section, with_length
from ferrule.ir.layout import Layout
from ferrule.ir.leaves import Input, Iota, State
from ferrule.ir.resampling import repeat
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import Strided, inverse, transpose
from ferrule.kernels.arrangement import WORD_BYTES, Arrangement
from ferrule.kernels.operand import Operand, lowest_bits


@cache
def _symbol(name: str, low: int, high: int) -> Dim:
    return Symbol(name, low, high).dim


class Unknowns:
    """Hands out symbols for numbers that a plan should not depend on, and remembers their `sizes` in this call."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}

    def _new(self, kind: str, value: int, low: int, high: int = OPEN) -> Dim:
        """The cache of programs knows a symbol by its name, so each `kind` has one range."""
        if abs(value) > OPEN:
            raise ShapeError(f"lengths, strides and offsets can be at most {OPEN:,}, but one is {value:,}.")
        self.sizes[name := f"{kind}{len(self.sizes)}"] = value
        return _symbol(name, low, high)

    def length(self, length: int) -> Dim:
        return self._new("length", length, 1) if length else 0

    def at_most(self, most: int, length: int) -> Dim:
        """A length from 1 up to `most`."""
        return self._new(f"at_most{most}_", length, 1, most)

    def shape(self, shape: Sequence[int]) -> Shape:
        return tuple(map(self.length, shape))

    def place(self, place: int) -> Dim:
        """A number that is not negative."""
        return self._new("place", place, 0)

    def offset(self, offset: int) -> Dim:
        """Any integer. Shapes may depend on it: a cached program takes each of its sizes not to be negative."""
        return self.place(max(offset, 0)) - self.place(max(-offset, 0))

    def stride(self, stride: int) -> Dim:
        return self._new("signed", stride, -OPEN)

    def number(self, number: float) -> float | Argument:
        """A float. 0 and 1 stay what they are, because they save work."""
        return number if number in (0, 1) else Argument(*map(self.stride, halves(number)))

    def alike(self, shapes: Sequence[tuple[int, ...]]) -> list[Shape]:
        """`shapes` with one symbol for all axes of the same length. A length of 1 stays, because it may broadcast."""
        lengths = dict.fromkeys(length for shape in shapes for length in shape)
        symbols = {length: 1 if length == 1 else self.length(length) for length in lengths}
        return [tuple(symbols[length] for length in shape) for shape in shapes]

    def broadcasting(self, shapes: Sequence[tuple[int, ...]]) -> list[Shape]:
        """`shapes`, which broadcast together, with a symbol for each axis of the result."""
        results: list[list[Dim]] = [[] for _ in shapes]
        for axis in range(-max(map(len, shapes)), 0):
            present = [number for number, shape in enumerate(shapes) if len(shape) >= -axis]
            whole = next((shapes[number][axis] for number in present if shapes[number][axis] != 1), 1)
            symbol = self.length(whole)
            for number in present:
                results[number].append(symbol if shapes[number][axis] == whole else 1)
        return list(map(tuple, results))


@dataclass(frozen=True)
class Access:
    """How a plan reaches an array: dense with its axes in `order`, or else by `strides`, of which one may be 1.

    Sub-byte elements start `offset` elements from the address. If their rows along the axis `in_words` are
    whole words, the strides count words, and a vector of elements takes a single load.
    """

    dtype: DataType
    shape: Shape
    order: tuple[int, ...]
    strides: Shape | None = None
    offset: Dim = 0
    in_words: int | None = None
    stored: bool = False

    @staticmethod
    def to(array: Arrangement, shape: Shape, unknowns: Unknowns, *, any_order: bool = True) -> Access:
        """The access to `array`, whose shape the plan knows as `shape`."""
        axes = tuple(range(len(shape)))
        by_stride = tuple(sorted(axes, key=lambda axis: -array.strides[axis]))
        for order in (axes, by_stride)[: 1 + any_order] if array.dtype.bits >= 8 else ():
            if array.is_dense_in(order):
                return Access(array.dtype, shape, order, stored=array.stored)
        adjacent = [axis for axis in axes if array.strides[axis] == 1 and shape[axis] != 1]
        unit = max(reversed(adjacent), key=lambda axis: array.shape[axis] > 1, default=None)
        per_word = 8 * WORD_BYTES // array.dtype.bits
        steps = [array.shape[axis] if axis == unit else array.strides[axis] for axis in axes if shape[axis] != 1]
        words = array.dtype.bits < 8 and unit is not None and not any(n % per_word for n in (array.offset, *steps))
        strides = tuple(
            0 if shape[axis] == 1 else 1 if axis == unit else unknowns.stride(stride // (per_word if words else 1))
            for axis, stride in enumerate(array.strides)
        )
        offset = unknowns.place(array.offset) if array.dtype.bits < 8 and not words else 0
        order = tuple(sorted(axes, key=lambda axis: axis == unit))
        return Access(array.dtype, shape, order, strides, offset, unit if words else None)

    @property
    def type(self) -> TensorType:
        """What the plan's input is."""
        if self.strides is None:
            return TensorType(tuple(self.shape[axis] for axis in self.order), self.dtype.carrier)
        packed = DataType.UINT8 if self.in_words is None else DataType.UINT64
        return TensorType((OPEN,), packed if self.dtype.bits < 8 else self.dtype.carrier)

    @property
    def layout(self) -> Layout | None:
        """That of a destination, unless it is row-major."""
        return None if self.strides is None else Layout(self.order, None, self.strides)

    def read(self, number: int) -> Operand:
        """The elements of the plan's input `number`."""
        x = (State if self.stored else Input)(number, self.type)()
        if self.strides is None:
            return Operand(transpose(x, inverse(self.order)), self.dtype)
        return Operand(Strided(self.shape, self.strides, 0)(x) if self.dtype.bits >= 8 else self._unpack(x), self.dtype)

    def _unpack(self, x: Value) -> Value:
        assert self.strides is not None
        axis, bits = self.in_words, self.dtype.bits
        count = x.dtype.bits // bits
        if axis is None:
            view = Strided(self.shape, self.strides, self.offset)
            holders, places = cast(view(repeat(x, 0, count)), DataType.INT32), view(Iota(OPEN, DataType.INT32)())
        else:
            length = self.shape[axis]
            words = Strided(with_length(self.shape, axis, length // count), self.strides, 0)(x)
            holders, places = section(repeat(words, axis, count), axis, 0, length), positions(self.shape, axis, x.dtype)
        return lowest_bits(holders >> ((places & (count - 1)) * bits), self.dtype)

    def __str__(self) -> str:
        if self.strides is not None:
            return f"{self.dtype} with strides {self.strides}{' in words' * (self.in_words is not None)}"
        return f"{self.dtype} {'contiguous' if list(self.order) == sorted(self.order) else f'in order {self.order}'}"
