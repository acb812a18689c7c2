"""What a group computes from the sums of its product, a row at a time."""

from collections.abc import Sequence

from ferrule.codegen.frame import Frame, Spot, place_of
from ferrule.codegen.nest import LINE, UNROLLED_COST
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.ir.elements import Element, Read, Supplied, walk
from ferrule.ir.groups import Store
from ferrule.lang.indexing import Guards
from ferrule.lang.kernel import Pointer, Value

LEAST_PREFETCHED = 2048  # Fewer elements than this are likely to be in cache.


def finish_row(frame: Frame, outer: Shape, left: Dim, width: Dim, sums: Pointer, vectors: int, apart: int = 0) -> None:
    """Run the epilogue on the `width` adjacent `sums` of the row at `outer`, from the column `left` on.

    Those of further sections lie `apart`.
    """
    group, indexer = frame.group, frame.indexer
    supplied = [x for x in walk(store.element for store in group.stores) if isinstance(x, Supplied)]

    def finish(run: Sequence[tuple[Dim, Guards]]) -> None:
        spots = []
        for at, guards in run:
            known: dict[Element, Value] = {x: indexer.load(sums, x.section * apart + at) for x in supplied}
            spots.append(Spot(place_of(group.shape, (*outer, left + at)), guards, known))
        frame.store(group.stores, spots)

    indexer.sweep(width, vectors if vectors * group.cost <= 2 * UNROLLED_COST else 1, finish)


def prefetch_row(frame: Frame, outer: Shape, left: Dim, width: int) -> None:
    """Fetch what `finish_row` will touch, such as an optimizer's slots, while the sums are being made."""
    group, size = frame.group, dims.product(frame.group.shape)
    uses: list[Read | Store] = [*group.reads, *group.stores]
    own = {symbol for dim in (*group.index, *group.shape) for symbol in dims.symbols_of(dim)}
    large = {
        (frame.pointers[use.tensor], use.offset): None
        for use in uses
        if dims.at_most(size, use.tensor.size)
        and dims.symbols_of(use.offset) <= own
        and dims.bound(size) >= LEAST_PREFETCHED
    }
    for column in range(0, width, LINE):
        place = place_of(group.shape, (*outer, left + column))
        for pointer, offset in large:
            frame.indexer.address(pointer, dims.substitute(offset, place)).prefetch()
