"""Choosing the axis of a group that runs along the lanes, by what each choice would cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ferrule.codegen.axes import Axis
from ferrule.core import dims
from ferrule.core.dims import Compound, Dim, Symbol
from ferrule.core.dtypes import working_type
from ferrule.ir.elements import Element, Lookup, Position, Read, walk
from ferrule.ir.groups import Group
from ferrule.target.backend import Grid

FAR = 512  # Elements between lanes from which each needs a page, and all compete for the same set of the cache.
MOST_PHASES = 4
ALTERNATE_COST = 3  # Reading every other element takes two adjacent loads and a shuffle.


class LaneChoice:
    """The costs for one group, whose loops are `kept` and `reduced`."""

    def __init__(self, group: Group, grid: Grid, kept: Sequence[Axis], reduced: Sequence[Axis]) -> None:
        self._group, self._grid, self._kept, self._reduced = group, grid, kept, reduced
        self._parts = walk(store.element for store in group.stores)
        self._reads = [part for part in self._parts if isinstance(part, Read)]

    def best(self) -> Axis | None:
        """The cheapest axis, the innermost among equals. It may take only every few positions of one."""
        candidates = [*reversed(self._reduced), *reversed(self._kept)]
        return min([*candidates, *self._phased()], key=self._cost, default=None)

    def turnable(self, axis: Axis) -> tuple[Axis, list[Read]] | None:
        """Reads that are scattered along `axis` but adjacent or alternate along another, which is given with them.

        Reading them in tiles and transposing those in registers is faster than reading them lane by lane.
        """
        looks_up = any(isinstance(part, Lookup) for part in self._parts)
        if self._reduced or looks_up or axis.step != 1 or not (self._grid.turns_tiles or self._group.is_open):
            return None
        words = [x for x in self._reads if working_type(x.dtype).itemsize == 4]
        scattered = [x for x in words if self._stride(x.offset, axis) not in (0, 1, 2)]
        options = [
            (other, [read for read in scattered if self._stride(read.offset, other) in (1, 2)])
            for other in self._kept
            if other.symbol != axis.symbol and dims.bound(other.count) >= self._grid.lanes
        ]
        return max((option for option in options if option[1]), key=lambda option: len(option[1]), default=None)

    def _phased(self) -> Iterator[Axis]:
        """Where an offset divides an axis by s, as a stride's gradient does, every s-th position is adjacent."""
        atoms = {atom for read in self._reads for product in dims.terms_of(read.offset) for atom in product}
        for axis in () if self._reduced else self._kept:
            divisors = {
                atom.operands[1]
                for atom in atoms
                if isinstance(atom, Compound) and atom.function == "floordiv" and axis.symbol in atom.symbols
            }
            for step in sorted(x for x in divisors if isinstance(x, int) and x <= MOST_PHASES):
                yield replace(axis, count=dims.ceildiv(axis.count, step), step=step)

    def _stride(self, offset: Dim, axis: Axis) -> Dim | None:
        """How far `offset` moves from lane to lane, or None if not evenly."""
        lanes, looked_up = self._grid.lanes, {axis.symbol}
        for part in reversed(self._parts):  # Outer lookups first.
            if isinstance(part, Lookup) and not looked_up.isdisjoint(_symbols_in(part.position)):
                looked_up.add(part.symbol)
        if not dims.symbols_of(offset).isdisjoint(looked_up - {axis.symbol}):
            return None
        lane = Symbol("$lane", 0, lanes - 1)
        position = (Symbol("$vector").dim * lanes + lane.dim) * axis.step + dims.counter("$phase", axis.step)
        return dims.coefficient(dims.substitute(offset, {axis.symbol: position}), lane)

    def _access_cost(self, offset: Dim, axis: Axis, *, reads: bool = False) -> float:
        stride = self._stride(offset, axis)
        if stride in (0, 1):
            return 0
        if stride == 2 and reads:
            return ALTERNATE_COST
        return self._grid.strided_cost * (2 if stride is None or max(map(abs, dims.interval_of(stride))) >= FAR else 1)

    def _cost(self, axis: Axis) -> float:
        """About the instructions for each element."""
        group, lanes = self._group, self._grid.lanes
        _, turned = self.turnable(axis) or (None, [])
        cost = group.cost + sum(
            lanes / 2 if x in turned else self._access_cost(x.offset, axis, reads=True) for x in self._reads
        )
        terms = max(dims.bound(dims.product(group.shape[number] for number in group.reduced)), 1)
        across_lanes = 2 * math.log2(lanes) * lanes * (axis in self._reduced)
        for store in group.stores:
            scattered = 2 * self._access_cost(store.offset, axis)
            cost += (scattered + across_lanes) / terms if store.per_total else scattered
        length = max(dims.bound(axis.count), 1)
        return cost * math.ceil(length / lanes) / length


def _symbols_in(element: Element) -> set[Symbol]:
    used = (x.offset if isinstance(x, Read) else x.dim for x in walk([element]) if isinstance(x, Read | Position))
    return {symbol for dim in used for symbol in dims.symbols_of(dim)}
