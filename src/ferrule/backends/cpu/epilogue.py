"""What a group computes from the sums of its product, a row at a time."""

from collections.abc import Sequence

from ferrule.codegen.frame import Frame, Spot, place_of
from ferrule.codegen.nest import LINE, UNROLLED_COST
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.ir.elements import Read
from ferrule.ir.groups import Store
from ferrule.lang.indexing import Guards
from ferrule.lang.kernel import Pointer

LEAST_PREFETCHED = 2048  # Fewer elements than this are likely to be in cache.


def finish_row(frame: Frame, outer: Shape, left: Dim, width: Dim, sums: Pointer, vectors: int) -> None:
    """Run the epilogue on the `width` adjacent `sums` of the row at `outer`, from the column `left` on."""
    group, indexer = frame.group, frame.indexer

    def finish(run: Sequence[tuple[Dim, Guards]]) -> None:
        spots = [
            Spot(place_of(group.shape, (*outer, left + at)), guards, {group.supplied: indexer.load(sums, at)})
            for at, guards in run
        ]
        frame.store(group.stores, spots)

    indexer.sweep(width, vectors if vectors * group.cost <= UNROLLED_COST else 1, finish)


def prefetch_row(frame: Frame, outer: Shape, left: Dim, width: int) -> None:
    """Fetch what `finish_row` will touch, such as an optimizer's slots, while the sums are being made."""
    group, size = frame.group, dims.product(frame.group.shape)
    uses: list[Read | Store] = [*group.reads, *group.stores]
    own = {symbol for dim in (*group.index, *group.shape) for symbol in dims.symbols_of(dim)}
    large = {
        (frame.pointers[use.tensor], use.offset): None
        for use in uses
        if use.tensor.size == size and dims.symbols_of(use.offset) <= own and dims.bound(size) >= LEAST_PREFETCHED
    }
    for column in range(0, width, LINE):
        place = place_of(group.shape, (*outer, left + column))
        for pointer, offset in large:
            frame.indexer.address(pointer, dims.substitute(offset, place)).prefetch()
