"""Element-wise work on a tile, some of whose operands lie in memory the other way round."""

from collections.abc import Sequence
from functools import partial

from ferrule.codegen.axes import Axis, steps_of, visit
from ferrule.codegen.frame import Frame, Spot
from ferrule.codegen.nest import LARGE_TILE
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import working_type
from ferrule.ir.elements import Read
from ferrule.ir.groups import Store
from ferrule.lang.indexing import Guards
from ferrule.lang.math import transposed

READ_AHEAD, WRITE_AHEAD = 8, 8  # In rows. Many more, a power of two apart, would evict each other.


def trace_tile(frame: Frame, corner: Spot, down: Axis, across: Axis, turned: Sequence[Read], width: int) -> None:
    """Transpose the `turned` reads into scratch, and then run the group with its lanes `across`."""
    k, indexer = frame.kernel, frame.indexer
    height, pitch = (dims.ceildiv(axis.count, k.lanes) * k.lanes for axis in (down, across))
    tiles = {read: k.scratch(working_type(read.dtype), dims.bound(height * pitch)) for read in turned}
    columns = steps_of(across, corner)

    def prefetch(use: Read | Store, spots: Sequence[Spot]) -> None:
        """Ask for the rows that come soon. They are too short for the hardware to do that in time."""
        symbol, ahead = (across.symbol, READ_AHEAD) if isinstance(use, Read) else (down.symbol, WRITE_AHEAD)
        for spot in spots if across.count == LARGE_TILE else ():
            offset = dims.substitute(spot.moved(symbol, ahead).locate(use.offset), {indexer.lane: 0})
            indexer.address(frame.pointers[use.tensor], offset).prefetch()

    def fill(block: Dim, run: Sequence[tuple[Dim, Guards]]) -> None:
        for rows, guards in run:
            # Columns beyond the last repeat it.
            places = [dims.minimum(block * k.lanes + lane, columns - 1) for lane in range(k.lanes)]
            spots = [corner.moved(down.symbol, rows, guards).moved(across.symbol, place) for place in places]
            for read, tile in tiles.items():
                prefetch(read, spots)
                vectors = transposed([frame.evaluate([read], spot)[0].splat() for spot in spots])
                for row, vector in enumerate(vectors):
                    first = (rows - indexer.lane.dim + row) * pitch + block * k.lanes
                    indexer.store(tile, first + indexer.lane.dim, vector)

    def compute(spots: Sequence[Spot]) -> None:
        def fetched(spot: Spot) -> Spot:
            row, column = (spot.place[axis.symbol] - corner.place[axis.symbol] for axis in (down, across))
            return spot.knowing({read: indexer.load(tile, row * pitch + column) for read, tile in tiles.items()})

        for store in frame.group.stores:
            prefetch(store, spots)
        frame.store(frame.group.stores, list(map(fetched, spots)))

    with indexer.when(columns - 1):
        with indexer.loop(dims.ceildiv(columns, k.lanes), certain=True) as block:
            indexer.sweep(steps_of(down, corner), 1, partial(fill, block))
        visit(indexer, [down, across], width, [corner], compute)
