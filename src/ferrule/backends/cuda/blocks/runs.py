"""Runs of adjacent elements, which a thread reads and writes with one instruction.

A GPU needs several megabytes of loads in flight to keep its memory busy. With one 16-bit element a load, it cannot.
"""

from collections.abc import Mapping, Sequence

from ferrule.codegen.frame import Frame, Spot
from ferrule.core.dims import Dim
from ferrule.ir.elements import Element, Lookup, Read, walk
from ferrule.ir.groups import Store
from ferrule.ir.value import Value
from ferrule.lang import kernel as lang
from ferrule.lang.convert import from_memory, to_memory

WORD, WIDEST = 4, 16  # Bytes that one instruction moves.
UNCACHED = 2**26  # Bytes of a tensor that no cache holds.

Run = Sequence[Spot]
"""Neighbours along one axis. They have the same guards."""
Row = Mapping[Element, lang.Value]


def compute(
    frame: Frame, stores: Sequence[Store], terms: Sequence[Element], runs: Sequence[Run], *, rereads: bool = False
) -> list[list[Row]]:
    """Write `stores`, and return `terms` at each spot. All is read first, as a store may overwrite its source.

    Only the writes are guarded, so every spot must be in range. A kernel that `rereads` its sources keeps huge results
    from pushing those out of the cache.
    """
    elements = [*(store.element for store in stores), *terms]
    fetched = [fetch(frame, elements, [Spot(spot.place, (), spot.known) for spot in run]) for run in runs]
    values: list[list[Row]] = [
        [dict(zip(elements, frame.evaluate(elements, spot), strict=True)) for spot in run] for run in fetched
    ]
    for run, rows in zip(runs, values, strict=True):
        _write(frame, stores, run, rows, rereads)
    return values


def fetch(frame: Frame, elements: Sequence[Element], run: Run) -> list[Spot]:
    """`run`, knowing each read of `elements` that is adjacent along it. The others are left to each spot."""
    indexer, known = frame.indexer, [dict[Element, lang.Value]() for _ in run]
    for read in walk(elements, stop=lambda part: part in run[0].known or isinstance(part, Lookup)):
        if not isinstance(read, Read):
            continue
        offsets = [spot.locate(read.offset) for spot in run]
        guards, *others = {tuple(spot.locate(guard) // len(run) for guard in read.guards) for spot in run}
        if not others and (count := _at_a_time(read.tensor, offsets)):
            pointer, mask = frame.pointers[read.tensor], indexer.mask(guards)
            loaded = (x for at in offsets[::count] for x in pointer.gather_run(indexer.value(at), count, mask))
            for values, x in zip(known, loaded, strict=True):
                values[read] = from_memory(x, read.dtype)
    return [spot.knowing(values) for spot, values in zip(run, known, strict=True)]


def _write(frame: Frame, stores: Sequence[Store], run: Run, rows: Sequence[Row], rereads: bool) -> None:
    """Write `stores`, whose elements at each spot of `run` are in `rows`."""
    mask = frame.indexer.mask(run[0].guards)
    for store in stores:
        pointer, offsets = frame.pointers[store.tensor], [spot.locate(store.offset) for spot in run]
        values = [to_memory(row[store.element], store.tensor.dtype).splat() for row in rows]
        count = _at_a_time(store.tensor, offsets)
        streams = rereads and count * store.tensor.dtype.itemsize == WIDEST and store.tensor.type.nbytes >= UNCACHED
        for first in range(0, len(run), count or 1):
            offset = frame.indexer.value(offsets[first])
            if count:
                pointer.scatter_run(values[first : first + count], offset, mask, streams=streams)
            else:
                pointer.scatter(values[first], offset, mask)


def _at_a_time(tensor: Value, offsets: Sequence[Dim]) -> int:
    """How many of the elements at `offsets` one instruction can move, or 0 if they are no aligned run.

    The tensor's size counts too, because in a loop it may be one of many that follow each other.
    """
    size, length = tensor.dtype.itemsize, len(offsets)
    adjacent = all(offset == offsets[0] + number for number, offset in enumerate(offsets))
    aligned = offsets[0] % length == 0 and tensor.size % length == 0
    return min(length, WIDEST // size) if length > 1 and adjacent and aligned and size <= WORD <= size * length else 0
