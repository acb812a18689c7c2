"""The schedule of `WriteSlice`, on any device."""

from collections.abc import Sequence

from ferrule.codegen.frame import Frame
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.ir.updating import WriteSlice
from ferrule.lang.indexing import Guards


def trace_write_slice(frame: Frame) -> tuple[Dim, Dim]:
    """Trace the kernel of the frame's group. Returns its number of tasks, and its work.

    Seen as (planes, places), the slice is a run of places in each plane. A task copies a piece of a run, or of
    a whole plane if the result has memory of its own.
    """
    indexer, y = frame.indexer, frame.group.scheduled
    assert y is not None and isinstance(y.op, WriteSlice)
    (old, new, _), axis = (read.tensor for read in frame.group.operands), y.op.axis
    planes, stride = dims.product(y.shape[:axis]), dims.product(y.shape[axis + 1 :])
    extent, length = y.shape[axis], y.operands[1].shape[axis]
    in_place = frame.pointers[old] is frame.pointers[y]
    places, piece = (length if in_place else extent) * stride, frame.grid.task_elements
    grid = planes, dims.ceildiv(places, piece)
    plane, part = indexer.task(grid)

    def copy(run: Sequence[tuple[Dim, Guards]]) -> None:
        for at, guards in run:
            place = part * piece + at + (first if in_place else 0)
            within, target = place - first, plane * extent * stride + place
            inside = () if in_place else (within, length * stride - 1 - within)
            x = indexer.load(frame.pointers[new], plane * length * stride + within, guards + inside)
            if (mask := indexer.mask(inside)) is not None:
                x = mask.select(x, indexer.load(frame.pointers[old], target, guards))
            indexer.store(frame.pointers[y], target, x, guards)

    with frame.guarded():
        first = indexer.bind_clamped(frame.operand(2, ()), extent - length + 1) * stride
        indexer.sweep(dims.minimum(piece, places - part * piece), frame.grid.vectors, copy)
    return dims.product(grid), y.op.work(y) if in_place else 8 * y.size
