"""Choosing the loops of a group: which axes merge, their order, and how they are cut."""

from dataclasses import dataclass, replace

from ferrule.codegen.axes import Axis, merge_axes
from ferrule.codegen.lanes import LaneChoice
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.ir.elements import Choose, Position, Read, walk
from ferrule.ir.groups import Group, Store, slowest_first
from ferrule.target.backend import Grid

UNROLLED_COST = 140  # Instructions up to which a loop's body is repeated for several vectors.
LARGE_TILE = 64  # The side of a tile of an array that may lie beyond the caches.
LINE = 16  # float32 elements in a cache line.


@dataclass(frozen=True)
class Nest:
    """Outermost first. The last of `kept` or of `reduced` is in lanes, with `width` vectors to a step.

    If any reads are `turned`, the last two of `kept` are a tile, and those reads are adjacent along the first.
    """

    kept: list[Axis]
    reduced: list[Axis]
    width: int
    turned: list[Read]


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

    choice = LaneChoice(group, grid, kept, reduced)
    vector = choice.best()
    down, turned = (vector and choice.turnable(vector)) or (None, [])
    if vector:
        axes = reduced if vector in reduced else kept
        axes[:] = [axis for axis in axes if axis.symbol != vector.symbol]
        phases = [Axis(vector.symbol, vector.limit, vector.step)] if vector.step > 1 else []
        axes += [*phases, replace(vector, in_lanes=True)]

    if group.chunk:
        _split_into(kept, reduced, group.index[group.reduced[0]], group.chunk)
    for store in group.stores:
        if store is largest and store.layout.tile and not (down and down.symbol.dim == _tiled_position(store)):
            _split_into(kept, kept, _tiled_position(store), store.layout.tile)  # Write one panel after another.
    if down:
        kept.remove(down)
        kept[-1:] = _tiled(down, kept[-1], LARGE_TILE if group.is_open and grid.turns_tiles else max(grid.lanes, LINE))
    widths = [width for width in (1, 2, 4, 8) if width <= grid.vectors and width * group.cost <= UNROLLED_COST]
    lengths = [dims.bound(axis.count) for axis in kept + reduced if axis.in_lanes]
    return Nest(kept, reduced, max((w for w in widths if w * grid.lanes <= sum(lengths)), default=1), turned)


def _tiled_position(store: Store) -> Dim:
    return store.index[store.layout.order[-1]]


def _tiled(down: Axis, across: Axis, side: int) -> list[Axis]:
    """Loops over tiles that use whole cache lines both ways, and then the two within a tile."""
    rows, down = down.split(4 * side if side == LARGE_TILE else side)
    if across.is_block:
        return [rows, down, across]
    columns, across = across.split(side)
    # From memory, it is the reads that gain most if the next tile continues their rows.
    return [columns, rows, down, across] if side == LARGE_TILE else [rows, columns, down, across]


def _split_into(outer: list[Axis], axes: list[Axis], position: Dim, block: int) -> None:
    """Cut the one of `axes` that moves `position` into blocks, whose loop goes first in `outer`."""
    for number, axis in enumerate(axes):
        if axis.symbol.dim == position and axis.step == 1 and not axis.is_block:
            blocks, axes[number] = axis.split(block)
            outer.insert(0, blocks)
            return
