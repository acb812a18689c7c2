"""One kernel under construction: its arguments, and the group's formulas at any place in its loops."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape, Symbol
from ferrule.core.dtypes import DataType, working_type
from ferrule.core.errors import CompilerError
from ferrule.ir.elements import Apply, Choose, Element, Lookup, Position, Read, Scalar, walk
from ferrule.ir.groups import Group, Store, index_symbols
from ferrule.ir.user import UserKernel
from ferrule.ir.value import Value
from ferrule.lang import kernel as lang
from ferrule.lang.convert import from_memory, memory_type, to_memory
from ferrule.lang.indexing import Guards, Indexer
from ferrule.lang.user.script import LANES
from ferrule.target.backend import Grid
from ferrule.target.program import SPLITS, Buffer, Launch

NAME = "KERNEL"
"""What an emitter calls a kernel, until the hash of its text gives it a name."""
LARGEST_NARROW = 2**30  # Leaves room for the positions of lanes beyond the end.


@dataclass(frozen=True)
class Spot:
    """A place in the loops: the position of each axis, which lanes are in range, and what is known there."""

    place: Mapping[Symbol, Dim]
    guards: Guards = ()
    known: Mapping[Element, lang.Value] = field(default_factory=dict)

    def locate(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self.place)

    def moved(self, symbol: Symbol, distance: Dim, guards: Guards = ()) -> "Spot":
        return Spot({**self.place, symbol: self.place[symbol] + distance}, self.guards + guards, self.known)

    def knowing(self, known: Mapping[Element, lang.Value]) -> "Spot":
        return Spot(self.place, self.guards, {**self.known, **known})


def place_of(shape: Shape, index: Sequence[Dim]) -> dict[Symbol, Dim]:
    """The place at `index`, for formulas in terms of the `index_symbols` of `shape`."""
    symbols = map(dims.as_symbol, index_symbols(shape))
    return {symbol: at for symbol, at in zip(symbols, index, strict=True) if symbol}


class Frame:
    def __init__(self, group: Group, buffers: Mapping[Value, Buffer], grid: Grid) -> None:
        self.group, self.grid, self._splits = group, grid, 1
        tensors = [*group.sources, *(store.tensor for store in group.stores)]
        largest = max(dims.bound(dims.product(group.shape)), *(buffers[x].nbytes // x.dtype.itemsize for x in tensors))
        narrow = grid.narrow_indices and largest < LARGEST_NARROW and not group.is_open
        lanes, index_type = grid.lanes, DataType.INT32 if narrow else DataType.INT64
        if group.scheduled and isinstance(group.scheduled.op, UserKernel):
            lanes, index_type = LANES, DataType.INT64  # It means the same on every device.
        self.kernel = lang.Kernel(lanes, index_type, native_halves=grid.native_halves)
        self.indexer = Indexer(self.kernel)

        # A state that is updated in place is read and written through one pointer.
        self._written = {buffers[store.tensor]: store.tensor.dtype for store in group.stores}
        read = {buffers[x]: x.dtype for x in group.sources if buffers[x] not in self._written}
        self._arguments = {
            buffer: self.kernel.pointer(memory_type(dtype), readonly=buffer in read)
            for buffer, dtype in (read | self._written).items()
        }
        self.pointers = {tensor: self._arguments[buffers[tensor]] for tensor in tensors}

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Skip the block if the group has a guard and a check has failed."""
        if self.group.guard is None:
            yield
        else:
            with self.kernel.when(self.pointers[self.group.guard].load().equals(0)):
                yield

    def splits(self, most: int) -> Dim:
        """An axis for the grid of tasks, which the launcher makes just long enough for its threads.

        It serves a schedule whose smaller tasks would cost more. The results must not depend on it.
        """
        self._splits = most
        return Symbol(SPLITS, 1, most).dim if most > 1 else 1

    def evaluate(self, elements: Sequence[Element], spot: Spot) -> list[lang.Value]:
        values = dict(spot.known)
        for element in walk(elements, stop=lambda part: part in spot.known or isinstance(part, Lookup)):
            if element in values:
                continue
            if isinstance(element, Lookup):
                values[element] = self._look_up(element, spot)
            else:
                values[element] = self._value(element, [values[part] for part in element.parts], spot)
        return [values[element] for element in elements]

    def operand(self, number: int, index: Sequence[Dim], guards: Guards = ()) -> lang.Value:
        """The element at `index` of an operand of the group's scheduled primitive, and 0 where `guards` fail."""
        assert self.group.scheduled is not None
        place = place_of(self.group.scheduled.operands[number].shape, index)
        return self.evaluate([self.group.operands[number]], Spot(place, guards))[0]

    def address(self, number: int, index: Sequence[Dim]) -> lang.Pointer:
        """Where the first lane's element at `index` of that operand lies."""
        assert self.group.scheduled is not None
        read, place = self.group.operands[number], place_of(self.group.scheduled.operands[number].shape, index)
        offset = dims.substitute(dims.substitute(read.offset, place), {self.indexer.lane: 0})
        return self.indexer.address(self.pointers[read.tensor], offset)

    def _look_up(self, lookup: Lookup, spot: Spot) -> lang.Value:
        assert lookup.symbol.extent is not None
        (position,) = self.evaluate([lookup.position], spot)
        place = {**spot.place, lookup.symbol: self.indexer.bind_clamped(position, lookup.symbol.extent)}
        if position.vector and self.grid.prefetches:
            self._prefetch_next_row(lookup, spot)
        return self.evaluate([lookup.body], replace(spot, place=place))[0]

    def _prefetch_next_row(self, lookup: Lookup, spot: Spot) -> None:
        """Lanes that pick from a row at random hide from the hardware that the next comes soon. Walk along that."""
        indexer, symbol = self.indexer, lookup.symbol
        along = next((at for at in spot.place.values() if dims.coefficient(at, indexer.lane) == 1), None)
        if along is None or symbol.extent is None:
            return
        ahead = Spot({**spot.place, symbol: symbol.extent + along})
        for read in walk([lookup.body], stop=lambda part: isinstance(part, Lookup)):
            if isinstance(read, Read) and dims.coefficient(read.offset, symbol) == 1:
                offset = dims.substitute(ahead.locate(read.offset), {indexer.lane: 0})
                if not indexer.varies(offset):
                    indexer.address(self.pointers[read.tensor], offset).prefetch()

    def _value(self, element: Element, parts: list[lang.Value], spot: Spot) -> lang.Value:
        match element:
            case Scalar():
                return self.kernel.constant(element.number, working_type(element.dtype))
            case Position():
                return self.indexer.value(spot.locate(element.dim), element.dtype)
            case Read():
                offset, guards = spot.locate(element.offset), tuple(map(spot.locate, element.guards))
                # An element that all lanes share needs no mask for the tail: the first lane is always valid.
                varies = any(map(self.indexer.varies, (offset, *guards)))
                guards += tuple(guard for guard in spot.guards if varies or not self.indexer.varies(guard))
                return from_memory(self.indexer.load(self.pointers[element.tensor], offset, guards), element.dtype)
            case Apply():
                return element.function(*parts)
            case Choose():
                inside = self.indexer.mask([spot.locate(guard) for guard in element.guards])
                return parts[0] if inside is None else inside.select(*parts)
        raise CompilerError(f"{element} has no value at this place in the kernel")

    def store(self, stores: Sequence[Store], spots: Sequence[Spot]) -> None:
        """Compute `stores` at all `spots`, and only then write them: they may overwrite what they read."""
        elements = [store.element for store in stores]
        self.write(stores, spots, [self.evaluate(elements, spot) for spot in spots])

    def write(self, stores: Sequence[Store], spots: Sequence[Spot], values: Sequence[Sequence[lang.Value]]) -> None:
        for spot, row in zip(spots, values, strict=True):
            for store, value in zip(stores, row, strict=False):
                stored = to_memory(value, store.tensor.dtype)
                self.indexer.store(self.pointers[store.tensor], spot.locate(store.offset), stored, spot.guards)

    def finish(self, tasks: Dim, work: Dim, emit: Callable[[lang.Kernel], str]) -> tuple[Launch, str]:
        """The launch of the traced kernel and its source. Equal kernels get one name, so they compile once."""
        text = emit(self.kernel)
        name = "k" + hashlib.sha256(text.encode()).hexdigest()[:24]
        launch = Launch(
            routine=name,
            label=self.group.label,
            buffers=tuple(self._arguments),
            written=len(self._written),
            sizes=tuple(symbol.dim for symbol in self.indexer.arguments),
            tasks=dims.substitute(tasks, {Symbol(SPLITS, 1, self._splits): 1}),
            splits=self._splits,
            work=work if dims.is_open(work) else dims.bound(work),
            scratch_bytes=self.kernel.scratch_bytes,
            starts_early=self.kernel.starts_early,
        )
        return launch, text.replace(NAME, name)
