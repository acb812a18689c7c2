"""Choosing the loops of a group: which axes merge, their order, and which one runs along the lanes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ferrule.core import dims
from ferrule.core.dims import Dim, Symbol
from ferrule.ir.elements import Choose, Element, Lookup, Position, Read, walk
from ferrule.ir.groups import Group, Store, slowest_first
from ferrule.target.backend import Grid

UNROLLED_COST = 100  # Instructions up to which a loop's body is repeated for several vectors.
LINE = 16  # Elements in a cache line.
LONGEST_STRIDED = 128  # Cache lines that stay in cache even if they lie a power of two apart.


@dataclass(frozen=True)
class Axis:
    """A loop that moves `symbol` on by `step`, `count` times or until it reaches `limit`."""

    symbol: Symbol
    limit: Dim
    count: Dim
    step: int = 1
    in_lanes: bool = False

    @property
    def is_block(self) -> bool:
        """Whether this loop stays within one block of an earlier split. Splitting it again would overrun that."""
        return self.count != dims.ceildiv(self.limit, self.step)

    def split(self, block: int) -> tuple["Axis", "Axis"]:
        """A loop over blocks of `block` steps, and a loop within one block."""
        return Axis(self.symbol, self.limit, dims.ceildiv(self.count, block), self.step * block), replace(
            self, count=block
        )


@dataclass(frozen=True)
class Nest:
    """Outermost first. The last of `kept` or of `reduced` is in lanes, with `width` vectors to a step."""

    kept: list[Axis]
    reduced: list[Axis]
    width: int


def choose_nest(group: Group, grid: Grid) -> Nest:
    parts = walk(store.element for store in group.stores)
    reads = [part for part in parts if isinstance(part, Read)]
    uses: list[Store | Read] = [*group.stores, *reads]
    largest = max(uses, key=lambda use: dims.bound(use.tensor.size))
    used = [use.offset for use in uses]
    used += [guard for part in parts if isinstance(part, Read | Choose) for guard in part.guards]
    used += [part.dim for part in parts if isinstance(part, Position)]

    kept: list[Axis] = []
    reduced: list[Axis] = []
    for number in slowest_first(largest.offset, group.index):
        if symbol := dims.as_symbol(group.index[number]):
            (reduced if number in group.reduced else kept).append(
                Axis(symbol, group.shape[number], group.shape[number])
            )
    kept, reduced = merge_axes(kept, used), merge_axes(reduced, used)

    vector = min(reversed(kept + reduced), key=lambda a: _cost_in_lanes(a, a in reduced, group, grid), default=None)
    for axes in (kept, reduced):
        if vector in axes:
            axes.remove(vector)
            axes.append(replace(vector, in_lanes=True))

    if group.chunk:
        _split_into(kept, reduced, group.index[group.reduced[0]], group.chunk)
    for store in group.stores:
        if store is largest and store.layout.tile:  # Write one panel after another.
            _split_into(kept, kept, store.index[store.layout.order[-1]], store.layout.tile)
    if kept and kept[-1].in_lanes and not reduced and _transposes(kept, uses, largest):
        _split_into(kept, kept, kept[-1].symbol.dim, max(grid.lanes, LINE))
    widths = [width for width in (1, 2, 4, 8) if width <= grid.vectors and width * group.cost <= UNROLLED_COST]
    lengths = [dims.bound(axis.count) for axis in kept + reduced if axis.in_lanes]
    return Nest(kept, reduced, max((w for w in widths if w * grid.lanes <= sum(lengths)), default=1))


def merge_axes(axes: Sequence[Axis], used: Sequence[Dim]) -> list[Axis]:
    """Join neighbours that every one of `used` runs through as if they were one axis.

    The inner symbol then runs through both, and the outer one stays 0.
    """
    merged: list[Axis] = []
    for inner in axes:
        if merged and all(_continues(dim, merged[-1], inner) for dim in used):
            length = merged.pop().count * inner.count
            inner = Axis(inner.symbol, length, length)
        merged.append(inner)
    return merged


def _continues(dim: Dim, outer: Axis, inner: Axis) -> bool:
    rate = dims.coefficient(dim, inner.symbol)
    return rate is not None and dims.coefficient(dim, outer.symbol) == rate * inner.count


def _transposes(kept: Sequence[Axis], uses: Sequence[Store | Read], largest: Store | Read) -> bool:
    """Whether each lane needs a cache line of its own, whose other elements belong to a step of an outer loop.

    A long run along the lanes would evict those lines before they are used again.
    """
    *outer, inner = kept
    return dims.bound(inner.count) > LONGEST_STRIDED and any(
        2 * dims.bound(use.tensor.size) >= dims.bound(largest.tensor.size)
        and dims.bound(dims.coefficient(use.offset, inner.symbol) or 0) >= LINE
        and any(dims.coefficient(use.offset, axis.symbol) == 1 for axis in outer)
        for use in uses
    )


def _split_into(outer: list[Axis], axes: list[Axis], position: Dim, block: int) -> None:
    """Cut the one of `axes` that moves `position` into blocks, whose loop goes first in `outer`."""
    for number, axis in enumerate(axes):
        if axis.symbol.dim == position and axis.step == 1 and not axis.is_block:
            blocks, axes[number] = axis.split(block)
            outer.insert(0, blocks)
            return


def _cost_in_lanes(axis: Axis, reduced: bool, group: Group, grid: Grid) -> float:
    """About the instructions for each element if `axis` runs along the lanes."""
    lane = Symbol("$lane", 0, grid.lanes - 1)
    vectorised = {axis.symbol: Symbol("$vector").dim * grid.lanes + lane.dim}
    varying = {axis.symbol}
    for part in reversed(walk(store.element for store in group.stores)):  # Outer lookups first.
        if isinstance(part, Lookup) and not varying.isdisjoint(_symbols_in(part.position)):
            varying.add(part.symbol)

    def is_scattered(offset: Dim) -> bool:
        if not dims.symbols_of(offset).isdisjoint(varying - {axis.symbol}):
            return True
        return dims.coefficient(dims.substitute(offset, vectorised), lane) not in (0, 1)

    length = max(dims.bound(axis.count), 1)
    terms = max(dims.bound(dims.product(group.shape[number] for number in group.reduced)), 1)
    cost = group.cost + grid.strided_cost * sum(is_scattered(read.offset) for read in group.reads)
    for store in group.stores:
        scattered = 2 * grid.strided_cost * is_scattered(store.offset)
        across_lanes = 2 * math.log2(grid.lanes) * grid.lanes * reduced
        cost += (scattered + across_lanes) / terms if store.per_total else scattered
    return cost * math.ceil(length / grid.lanes) / length


def _symbols_in(element: Element) -> set[Symbol]:
    used = (
        part.offset if isinstance(part, Read) else part.dim
        for part in walk([element])
        if isinstance(part, Read | Position)
    )
    return {symbol for dim in used for symbol in dims.symbols_of(dim)}
