"""The schedule of a scatter, on any device.

Each task owns a part of the result. It fills that part, then walks the indices in order and applies those that
fall in it. So there are no atomics, and neither a sum nor the winner among duplicates depends on the threads.
Lanes run along the columns, and never meet in one element.
"""

from collections.abc import Callable, Sequence
from operator import or_

from ferrule.codegen.frame import Frame
from ferrule.codegen.written import WrittenSchedule
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.ir.indexing import ScatterRows
from ferrule.lang.convert import from_memory, to_memory
from ferrule.lang.indexing import Guards
from ferrule.lang.kernel import Value
from ferrule.lang.math import across_lanes

Run = Sequence[tuple[Dim, Guards]]
INDICES, UPDATES, BACKGROUND = range(3)
SCAN_COST = 2  # Of looking at an index that belongs to another task, in elements written.


def _power_of_two(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)


class ScatterSchedule(WrittenSchedule[ScatterRows]):
    """A task takes `depth` planes and `width` columns of one part. Runs of `run` rows are dealt out in turn to
    `owners` tasks, which spreads the frequent rows at the start of a vocabulary."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        result = self.result
        parts, self.planes, self.rows, self.columns = result.shape
        self.count = result.operands[INDICES].shape[1]

        grid, rows = frame.grid, max(dims.bound(self.rows), 1)
        walked = self.op.chunk or max(dims.bound(self.count), 1)
        self.width = min(max(dims.bound(self.columns), 1), max(grid.lanes * grid.vectors, grid.task_elements // 4))
        work = (rows + walked) * self.width
        self.depth = max(grid.task_elements // work, 1)
        others = (parts, dims.ceildiv(self.planes, self.depth), dims.ceildiv(self.columns, self.width))
        self.run = _power_of_two(grid.task_elements // (4 * self.width))
        useful = min(grid.tasks // max(dims.bound(dims.product(others)), 1), work // grid.task_elements)
        whole_rows = result.operands[INDICES].shape[2] == 1
        self.owners = _power_of_two(min(useful, rows // self.run, work // (SCAN_COST * walked)) if whole_rows else 1)
        if self.owners == 1:
            self.run = rows
        self.grid = (*others, self.owners)
        self.part, self.planes_block, self.columns_block, self.owner = self.indexer.task(self.grid)

    def task(self) -> None:
        first = self.planes_block * self.depth
        with self.indexer.when(self.rows - 1), self.indexer.loop(dims.minimum(self.depth, self.planes - first)) as step:
            self._fill(first + step)
            self._walk(first + step)

    def _fill(self, plane: Dim) -> None:
        def fill(places: Sequence[tuple[Dim, Dim, Guards]]) -> None:
            for row, column, guards in places:
                value = self.k.constant(0, self.result.dtype)
                if len(self.result.operands) > BACKGROUND:
                    value = self.frame.operand(BACKGROUND, (plane, row, column), guards)
                self._write(plane, row, column, guards, value)

        indexer = self.indexer
        with indexer.loop(dims.ceildiv(self.rows - self.owner * self.run, self.owners * self.run)) as turn:
            first = (turn * self.owners + self.owner) * self.run
            length = dims.minimum(self.run, self.rows - first)
            if self.columns == 1:
                indexer.sweep(length, 1, lambda run: fill([(first + at, 0, guards) for at, guards in run]))
                fill([(first, 0, ())])  # Only a scalar store makes the lanes' stores visible to scalar loads.
            else:
                with indexer.loop(length) as row:
                    self._across(1, lambda run: fill([(first + row, at, guards) for at, guards in run]))

    def _walk(self, plane: Dim) -> None:
        indexer, lanes = self.indexer, self.k.lanes
        start = self.part * (self.op.chunk or 0)
        count = dims.minimum(self.op.chunk, self.count - start) if self.op.chunk else self.count
        if self.owners == 1:
            with indexer.loop(count) as step:
                self._apply(plane, start + step)
            return
        # Most indices belong to other tasks, and are passed over a vector at a time.
        with indexer.loop(dims.ceildiv(count, lanes)) as block:
            first, left = start + block * lanes, count - block * lanes
            row = self._row(plane, first + indexer.lane.dim, 0, (left - 1 - indexer.lane.dim,))
            hits = self._owns(row).cast(DataType.INT32).splat() << self.k.lane(DataType.INT32)
            hits = across_lanes(or_, hits).first()
            with self.k.when(hits.differs(0)), indexer.loop(dims.minimum(lanes, left)) as step:
                hit = (hits >> indexer.value(step, DataType.INT32)) & 1
                with self.k.when(hit.differs(0)):
                    self._apply(plane, first + step)

    def _owns(self, row: Dim) -> Value:
        return (self.indexer.value(row // self.run) & (self.owners - 1)).equals(self.indexer.value(self.owner))

    def _apply(self, plane: Dim, number: Dim) -> None:
        """Apply row `number` of the updates."""

        def apply(run: Run) -> None:
            writes = []
            for column, guards in run:
                row = self._row(plane, number, column, guards)
                value = self.frame.operand(UPDATES, (plane, number, column), guards)
                if not self.op.overwrite:
                    old = self.indexer.load(self.frame.pointers[self.result], self._offset(plane, row, column), guards)
                    value = self.op.combine.emit(from_memory(old, self.result.dtype), value)
                writes.append((row, column, guards, value))
            for write in writes:  # After all loads, which can then be in flight together.
                self._write(plane, *write)

        self._across(self.frame.grid.vectors, apply)

    def _across(self, vectors: int, body: Callable[[Run], None]) -> None:
        """Visit the task's columns."""
        if self.columns == 1:
            body([(0, ())])
            return
        first = self.columns_block * self.width
        length = dims.minimum(self.width, self.columns - first)
        self.indexer.sweep(length, vectors, lambda run: body([(first + at, guards) for at, guards in run]))

    def _row(self, plane: Dim, number: Dim, column: Dim, guards: Guards) -> Dim:
        index = self.frame.operand(INDICES, (plane, number, column), guards)
        return self.indexer.bind_clamped(index, self.rows)

    def _offset(self, plane: Dim, row: Dim, column: Dim) -> Dim:
        return dims.ravel((self.part, plane, row, column), self.result.shape)

    def _write(self, plane: Dim, row: Dim, column: Dim, guards: Guards, value: Value) -> None:
        stored = to_memory(value, self.result.dtype)
        self.indexer.store(self.frame.pointers[self.result], self._offset(plane, row, column), stored, guards)
