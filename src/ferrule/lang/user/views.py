"""The sources and results of a user's kernel, as its code reads and writes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Never

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape, Symbol
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError
from ferrule.lang.user.recording import current
from ferrule.lang.user.script import Access
from ferrule.lang.user.values import Misused, Operand, Value, as_index, as_size, assigned, register_of, step


class View(Misused):
    """A source, which a kernel reads with `x[i, j]`, or a result, which it writes with `y[i, j] = value`.

    It takes an integer for each axis, which may differ from lane to lane. Outside the view, and that includes every
    negative index, a read gives 0 and a write does nothing. What no task writes is 0.
    """

    def __init__(self, number: int, shape: Shape, dtype: DataType, *, is_result: bool) -> None:
        self._number, self._shape, self._dtype, self._is_result = number, shape, dtype, is_result
        self._recording = current()

    @property
    def shape(self) -> tuple[Value | int, ...]:
        """The length of each axis: an integer, or a uniform value if it may vary."""
        return tuple(map(self._length, self._shape))

    @property
    def size(self) -> Value | int:
        """The number of elements."""
        return self._length(dims.product(self._shape))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def dtype(self) -> DataType:
        """The type of the elements."""
        return self._dtype

    def _length(self, dim: Dim) -> Value | int:
        current(self._recording)
        return dim if isinstance(dim, int) else Value(dim)

    def reshape(self, *shape: Any) -> View:
        """The same elements in the same row-major order. One length may be -1."""
        current(self._recording)
        given = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        asked, size = tuple(as_size("a length", length) for length in given), dims.product(self._shape)
        rest = dims.product(length for length in asked if length != -1)
        lengths = tuple(dims.floordiv(size, rest) if length == -1 else length for length in asked)
        possible = all(length in self._shape or dims.at_most(0, length) for length in asked if length != -1)
        if asked.count(-1) > 1 or (-1 in asked and rest == 0):
            raise ShapeError(f"cannot reshape {self} to {asked}: the length that -1 stands for is ambiguous.")
        if dims.product(lengths) != size or not possible:
            raise ShapeError(f"cannot reshape {self} to {asked}, which may have another number of elements.")
        return View(self._number, lengths, self._dtype, is_result=self._is_result)

    def load(self, *index: Value | int, fill: Operand = 0) -> Value:
        """The element at `index`, or `fill` where that is outside the view."""
        if self._is_result:
            raise ArgumentError(f"{self} cannot be read, as other tasks may be writing it. Keep a sum in a k.variable.")
        outside = assigned(f"the fill of {self}", fill, self._dtype)
        return step("load", [outside, *self._positions(index)], self._dtype, Access(self._number, self._shape))

    def __getitem__(self, index: Any) -> Value:
        return self.load(*(index if isinstance(index, tuple) else [index]))

    def __setitem__(self, index: Any, value: Operand) -> None:
        if not self._is_result:
            raise ArgumentError(f"{self} cannot be written. The results follow the sources among the arguments.")
        positions = self._positions(index if isinstance(index, tuple) else [index])
        stored = assigned(self, value, self._dtype)
        scopes = self._recording.scopes
        mask, spread = scopes[-1].mask, any(position._per_lane for position in positions)
        if stored._per_lane and not spread and mask is None:
            raise ArgumentError(
                f"all 32 lanes would write their own values to one element of {self}. Index it by k.lane, combine "
                "the lanes with .sum() or .max(), or pick one with fr.lang.shuffle."
            )
        counters = {symbol: extent for scope in scopes for symbol, extent in scope.counters.items()}
        covers = not any(scope.conditional for scope in scopes) and _covers(positions, self._shape, counters)
        operands = [*map(register_of, (stored, *positions)), *([mask] if mask else [])]
        access = Access(self._number, self._shape, covers)
        self._recording.written.add(self._number)
        self._recording.add("store", operands, self._dtype, spread or mask is not None, access)

    def _positions(self, index: Sequence[Any]) -> list[Value]:
        recording = current(self._recording)
        if len(index) != self.ndim or any(isinstance(at, slice) or at is ... for at in index):
            raise ShapeError(f"{self} takes one integer for each of its {self.ndim} axes, but got {tuple(index)}.")
        positions = [as_index(f"an index of {self}", at) for at in index]
        for position in positions:
            recording.reach(position._form or 0)
        return positions

    def __iter__(self) -> Never:
        raise DataTypeError(f"{self} cannot be iterated. Index it inside a k.loop.")

    def __repr__(self) -> str:
        role = "result" if self._is_result else "source"
        return f"{role} {self._number} ({self._dtype}[{', '.join(map(repr, self._shape))}])"


def _covers(index: Sequence[Value], shape: Shape, counters: Mapping[Symbol, Dim]) -> bool:
    """Whether `index` is sure to visit all of `shape` as `counters` run: on each axis, they are a number's digits."""
    unused = dict(counters)
    for position, length in zip(index, shape, strict=True):
        rest, enough = position._form, length == 1
        if rest is None:
            return False
        unit: Dim = 1
        while digit := next((symbol for symbol in unused if dims.coefficient(rest, symbol) == unit), None):
            extent = unused.pop(digit)
            if not dims.at_most(0, extent):
                return False
            rounds_up = dims.at_most(1, unit) and extent == dims.ceildiv(length, unit)
            enough = rounds_up or dims.at_most(length, unit * extent)
            rest, unit = rest - digit.dim * unit, unit * extent
        if rest != 0 or not enough:
            return False
    return all(dims.at_most(1, extent) for extent in unused.values())
