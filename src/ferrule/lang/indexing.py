"""Loops and memory access in terms of `Dim`s.

A schedule describes positions as polynomials over its loop counters and the symbol `lane`. How an
offset depends on `lane` decides the access: not at all, one scalar; with coefficient 1, one vector;
with another coefficient, a strided vector; in any other way, or through a symbol for a vector, a gather.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import count
from operator import add, and_, mul

from ferrule.core import dims
from ferrule.core.dims import Atom, Compound, Dim, Symbol
from ferrule.core.dtypes import DataType
from ferrule.lang.kernel import Kernel, Pointer, Value

Guards = tuple[Dim, ...]
"""Conditions on a position. Each holds where it is not negative."""


def undecided(guards: Sequence[Dim]) -> Guards | None:
    """The guards that may or may not hold, or None if one of them never does."""
    if any(dims.at_most(guard, -1) for guard in guards):
        return None
    return tuple(dict.fromkeys(guard for guard in guards if not dims.at_most(0, guard)))


class Indexer:
    """Gives symbols their values in one kernel. A symbol that no loop has bound is a size argument."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lane = Symbol("$lane", 0, kernel.lanes - 1)
        self.arguments: list[Symbol] = []
        self._values: dict[Atom, Value] = {}
        self._vectors: set[Symbol] = set()
        self._names = (f"$n{number}" for number in count())

    def bind(self, value: Value, extent: Dim) -> Dim:
        """A symbol for `value`, which lies from 0 up to `extent`."""
        return self._bound(dims.counter(next(self._names), extent), value)

    def bind_clamped(self, value: Value, extent: Dim) -> Dim:
        """A symbol for the integer `value`, moved to the nearer end if it is outside `extent`."""
        last, value = self.value(extent - 1), value.cast(self.kernel.index_type)
        value = (last < value).select(last, value)
        return self.bind((value < 0).select(0, value), extent)

    def bind_unknown(self, value: Value) -> Dim:
        """A symbol for `value`, which may be any integer."""
        return self._bound(Symbol(next(self._names), -math.inf).dim, value)

    def _bound(self, position: Dim, value: Value) -> Dim:
        if symbol := dims.as_symbol(position):
            self._values[symbol] = value
            if value.vector:
                self._vectors.add(symbol)
        return position

    def stride(self, dim: Dim) -> Dim | None:
        """How much `dim` grows from each lane to the next, or None if that is not the same for all."""
        return self._along_lanes(dim)[1]

    def varies(self, dim: Dim) -> bool:
        """Whether `dim` may differ from lane to lane."""
        return self.stride(dim) != 0

    def task(self, extents: Sequence[Dim]) -> tuple[Dim, ...]:
        """The running task's place in a grid of `extents`."""
        return self.place(self.kernel.task, extents)

    def place(self, number: Value, extents: Sequence[Dim]) -> tuple[Dim, ...]:
        """The place with this row-major `number` in a grid of `extents`."""
        coordinates = dims.unravel(self.bind(number, dims.product(extents)), extents)
        return tuple(self.bind(self.value(at), extent) for at, extent in zip(coordinates, extents, strict=True))

    @contextmanager
    def loop(self, extent: Dim, *, certain: bool = False) -> Iterator[Dim]:
        """Visit the positions from 0 up to `extent`. Pass `certain` if there is always at least one."""
        if extent == 1:
            yield 0
            return
        with self.kernel.loop(0, self.value(extent), certain=certain or dims.at_most(1, extent)) as counter:
            yield self.bind(counter, extent)

    @contextmanager
    def when(self, *guards: Dim) -> Iterator[None]:
        """Run the block only where `guards` hold. See `Kernel.when` for those that depend on the lane."""
        condition = self.mask(guards)
        if condition is None:
            yield
        else:
            with self.kernel.when(condition):
                yield

    def sweep(self, extent: Dim, width: int, body: Callable[[Sequence[tuple[Dim, Guards]]], None]) -> None:
        """Cover `extent` with vectors: runs of `width` whole ones, then single ones, then a masked tail.

        `body` receives, for each vector of a run, its position and the guards of its valid lanes.
        """
        lanes = self.kernel.lanes
        done: Dim = 0
        for vectors in dict.fromkeys((width, 1)):
            steps = (extent - done) // (vectors * lanes)
            if not dims.at_most(steps, 0):
                with self.loop(steps) as step:
                    first = done + step * (vectors * lanes) + self.lane.dim
                    body([(first + vector * lanes, ()) for vector in range(vectors)])
                done = extent // (vectors * lanes) * (vectors * lanes)
        if not dims.at_most(extent, done):
            with self.when(extent - done - 1):
                body([(done + self.lane.dim, (extent - done - self.lane.dim - 1,))])

    def value(self, dim: Dim, dtype: DataType | None = None) -> Value:
        """`dim` as a value of the index type or of the integer type `dtype`; a vector if it has `lane`."""
        dtype = dtype or self.kernel.index_type
        base, stride = self._along_lanes(dim)
        if stride is None or stride == 0:
            return reduce(add, self._terms(dim) or [self.kernel.index(0)]).cast(dtype)
        # Only this last step is done in vectors, and in `dtype`, which may be narrower than an index.
        return self.value(base, dtype) + self.kernel.lane(dtype) * self.value(stride, dtype)

    def mask(self, guards: Sequence[Dim]) -> Value | None:
        """Where all of `guards` hold, or None if that is everywhere."""
        remaining = undecided(guards)
        if remaining is None:
            return self.kernel.constant(False, DataType.BOOL)
        conditions = []
        for guard in remaining:
            if self.lane not in dims.symbols_of(guard // self.kernel.lanes):
                guard //= self.kernel.lanes  # It has the same sign, and shows that all lanes agree.
            narrow = max(map(abs, dims.interval_of(guard))) < 2**31 and self.lane in dims.symbols_of(guard)
            conditions.append(self.value(guard, DataType.INT32 if narrow else None) >= 0)
        return reduce(and_, sorted(conditions, key=_depth)) if conditions else None

    def address(self, pointer: Pointer, offset: Dim) -> Pointer:
        """`pointer` advanced by `offset`, outermost terms first so that loops hoist what they can."""
        constant = dims.terms_of(offset).get((), 0)
        return reduce(Pointer.__add__, self._terms(offset - constant), pointer) + constant

    def load(self, pointer: Pointer, offset: Dim, guards: Guards = ()) -> Value:
        """The element at `offset` where `guards` hold, and 0 elsewhere."""
        mask = self.mask(guards)
        base, stride = self._along_lanes(offset)
        if stride is None:
            return pointer.gather(self.value(offset), mask)
        if stride == 0 and (mask is None or not mask.vector):
            return self.address(pointer, base).load(mask)
        return self.address(pointer, base).load_vector(mask, None if stride == 1 else self.value(stride))

    def store(self, pointer: Pointer, offset: Dim, value: Value, guards: Guards = ()) -> None:
        """Write `value` at `offset` where `guards` hold. A vector needs an offset for each lane."""
        self.store_masked(pointer, offset, value, self.mask(guards))

    def store_masked(self, pointer: Pointer, offset: Dim, value: Value, mask: Value | None) -> None:
        base, stride = self._along_lanes(offset)
        if stride is None:
            pointer.scatter(value.splat(), self.value(offset), mask)
        elif stride == 0:
            # A vector mask here is the tail of an axis of length 1, and lets only the first lane write.
            self.address(pointer, base).store(value.splat() if mask and mask.vector else value, mask)
        else:
            self.address(pointer, base).store(value.splat(), mask, None if stride == 1 else self.value(stride))

    def _along_lanes(self, dim: Dim) -> tuple[Dim, Dim | None]:
        """`base` and `stride` with `dim == base + stride * lane`; `stride` is None if there are none."""
        stride = dims.coefficient(dim, self.lane) if self._vectors.isdisjoint(dims.symbols_of(dim)) else None
        return (dim, None) if stride is None else (dim - stride * self.lane.dim, stride)

    def _terms(self, dim: Dim) -> list[Value]:
        terms = []
        for atoms, factor in dims.terms_of(dim).items():
            factors = [self._atom(atom) for atom in atoms]
            if factor != 1 or not atoms:
                factors.append(self.kernel.index(factor))
            terms.append(reduce(mul, sorted(factors, key=_depth)))
        return sorted(terms, key=_depth)

    def _atom(self, atom: Atom) -> Value:
        if atom == self.lane:
            return self.kernel.lane(self.kernel.index_type)
        if atom not in self._values:
            if isinstance(atom, Symbol):
                self.arguments.append(atom)
                self._values[atom] = self.kernel.size()
            else:
                assert isinstance(atom, Compound)
                self._values[atom] = self._compound(atom.function, *atom.operands)
        return self._values[atom]

    def _compound(self, function: str, left: Dim, right: Dim) -> Value:
        a, b = self.value(left), self.value(right)
        if function != "floordiv":
            return (a < b if function == "min" else b < a).select(a, b)
        if not isinstance(right, int):
            b = (b < 1).select(1, b)  # Hoisting may run this division where its tensor is empty.
        elif right.bit_count() == 1:
            return a >> (right.bit_length() - 1)
        if not dims.at_most(0, left):
            return (a < 0).select(a - b + 1, a) // b
        unsigned = DataType(f"u{a.dtype}")
        return (a.cast(unsigned) // b.cast(unsigned)).cast(a.dtype)


def _depth(value: Value) -> int:
    return value.block.depth
