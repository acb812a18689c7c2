"""The schedule of a contraction: one register tile inside loops that keep its operands in cache.

A task owns a block of rows and a few panels of columns, and their sums stay in its scratch until the
epilogue has them. For each block of depth, one panel of `b` stays in the first-level cache while the
rows of `a` stream past it from the second. Every row has its own pointer, so a tile can cross the rows
and images of a convolution; rows beyond the last repeat the last, and the epilogue leaves them out.

If the group's loops cover one section of the columns, a panel stands for its like in every section.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, cycle

from ferrule.backends.cpu.contraction import Contraction, choose_tiling
from ferrule.backends.cpu.epilogue import LEAST_PREFETCHED, finish_row, prefetch_row
from ferrule.backends.cpu.pairs import PAIR, dot_pairs
from ferrule.backends.cpu.targets import Target
from ferrule.backends.cpu.tiles import start_tile, store_tile
from ferrule.codegen.axes import Axis, merge_axes, steps_of, visit
from ferrule.codegen.frame import Frame, Spot, place_of
from ferrule.codegen.nest import LINE
from ferrule.codegen.written import WrittenSchedule
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.ir.elements import Read
from ferrule.ir.groups import index_symbols
from ferrule.lang.kernel import Pointer, Value
from ferrule.lang.math import fma
from ferrule.passes.sections import count_sections

LONGEST_BURST = 32  # Cache lines.
IN_FLIGHT = 8  # Independent multiply-adds that keep a core busy.


class ContractionSchedule(WrittenSchedule[Contraction]):
    """A subclass may get `b` in another way, through the methods whose names are public."""

    section: Dim

    def __init__(self, frame: Frame, target: Target) -> None:
        super().__init__(frame)
        result, self.unroll = self.result, target.unroll
        self.a, self.b = frame.group.operands[:2]
        self.multiply_add = dot_pairs if self.a.dtype is PAIR else fma
        a_shape, first_row = result.operands[0].shape, self.op.batch_axes
        self.row_shape = a_shape[first_row : first_row + self.op.row_axes]
        self.depth_shape = a_shape[first_row + self.op.row_axes :]
        self.rows, self.columns = dims.product(self.row_shape), frame.group.shape[-1]
        self.sections = count_sections(result.shape, frame.group.shape) or 1

        outer = result.shape[: 1 + first_row]
        depth = dims.bound(dims.product(self.depth_shape)) // max(dims.bound(outer[0]), 1)
        self.tiling = choose_tiling(
            target, dims.bound(dims.product(outer)), max(dims.bound(self.rows), 1), self.columns, depth * self.sections
        )
        self.block_rows = self.tiling.tiles * self.tiling.rows
        blocks = (
            dims.ceildiv(self.rows, self.block_rows),
            dims.ceildiv(self.columns, self.tiling.panels * self.tiling.columns),
        )
        # A thread starts on neighbouring tasks. Give it the same weights, or the same samples, in every kernel.
        writes_panels = any(store.layout.tile for store in frame.group.stores[:1])
        turn = -1 if writes_panels or dims.bound(self.columns) > dims.bound(self.rows) else 1
        self.grid = (*outer, *blocks[::turn])
        coordinates = self.indexer.task(self.grid)
        self.part, *self.batch = coordinates[:-2]
        row_block, column_block = coordinates[-2:][::turn]
        self.first_row, self.first_panel = row_block * self.block_rows, column_block * self.tiling.panels
        self.row_count = dims.minimum(self.block_rows, self.rows - self.first_row)
        self.depth = index_symbols(self.depth_shape, "$depth")
        self.blocks, self.within = self.divide_depth(target.depth_block)

    def _a_offset(self, row: Shape, depth: Shape) -> Dim:
        return self._offset(self.a, 0, (*self.batch, *row, *depth))

    def _b_offset(self, depth: Shape, column: Dim) -> Dim:
        return self._offset(self.b, 1, (*self.batch, *depth, column))

    def _offset(self, read: Read, operand: int, index: Shape) -> Dim:
        return dims.substitute(read.offset, place_of(self.result.operands[operand].shape, index))

    def divide_depth(self, most: int) -> tuple[list[Axis], list[Axis]]:
        """The depth axes that count blocks of about `most` terms, and those within a block."""
        axes = [
            Axis(symbol, extent, extent)
            for symbol, extent in zip(map(dims.as_symbol, self.depth), self.depth_shape, strict=True)
            if symbol
        ]
        used = [self._a_offset(index_symbols(self.row_shape), self.depth), self._b_offset(self.depth, 0)]
        if self.op.chunk:
            end = dims.minimum(axes[0].limit, (self.part + 1) * self.op.chunk)
            axes = [replace(axes[0], limit=end, count=self.op.chunk), *merge_axes(axes[1:], used)]
        else:
            axes = merge_axes(axes, used)
        room = most * 5 // 4
        for number in reversed(range(len(axes))):
            length = max(dims.bound(axes[number].count), 1)
            if length > room:
                unit = self.unroll if number == len(axes) - 1 else 1
                outer, inner = axes[number].split(math.ceil(length / math.ceil(length / room) / unit) * unit)
                return [*axes[:number], outer], [inner, *axes[number + 1 :]]
            room //= length
        return [], axes

    def work(self) -> Dim:
        return super().work() + dims.product(self.frame.group.shape) * self.frame.group.cost

    def task(self) -> None:
        tiling, indexer = self.tiling, self.indexer
        self.row_offsets = self.k.scratch(DataType.INT64, self.block_rows)
        self.sums = self.k.scratch(
            self.result.dtype, self.sections * self.block_rows * tiling.columns * (tiling.panels if self.blocks else 1)
        )
        with indexer.loop(self.block_rows) as row:
            index = dims.unravel(
                self.named(dims.minimum(self.first_row + row, self.rows - 1), self.rows), self.row_shape
            )
            indexer.store(self.row_offsets, row, indexer.value(self._a_offset(index, (0,) * len(self.depth))))

        start = Spot(dict.fromkeys(filter(None, map(dims.as_symbol, self.depth)), 0))
        if self.op.chunk and (first := dims.as_symbol(self.depth[0])):
            start = start.moved(first, self.part * self.op.chunk)
        counts = [steps_of(axis, start) for axis in self.blocks]
        count = dims.product(counts)
        # Without terms there is still one block, which sums nothing, so that the epilogue runs.
        has_terms = dims.at_most(1, dims.product(self.depth_shape))
        with indexer.loop(count if has_terms else dims.maximum(count, 1), certain=True) as block:
            for axis, position in zip(self.blocks, dims.unravel(block, counts), strict=True):
                start = start.moved(axis.symbol, self.named(position, axis.count) * axis.step)
            whole = dims.minimum(tiling.panels, self.columns // tiling.columns - self.first_panel)
            guards = (block - 1, block + 1 - count, 0 if has_terms else count - 1)
            if not dims.at_most(whole, 0):
                with indexer.loop(whole) as panel, indexer.loop(self.sections) as self.section:
                    self._panel(start, panel, self.first_panel + panel, tiling.columns, guards)
            if self.columns % tiling.columns != 0:
                last = self.columns // tiling.columns
                with (
                    indexer.when(tiling.panels - 1 - (last - self.first_panel), self.columns % tiling.columns - 1),
                    indexer.loop(self.sections) as self.section,
                ):
                    self._panel(start, last - self.first_panel, last, self.columns % tiling.columns, guards)

    def _panel(self, start: Spot, slot: Dim, panel: Dim, width: Dim, guards: tuple[Dim, Dim, Dim]) -> None:
        """Add one block of depth to the sums of one panel; after the last block, run the epilogue on them."""
        continues, is_last, has_terms = guards
        tiling, indexer = self.tiling, self.indexer
        size, section, sections = self.block_rows * tiling.columns, self.section, self.sections
        sums = indexer.address(self.sums, slot * sections * size if self.blocks else 0)
        own = indexer.address(sums, section * size)
        with indexer.when(has_terms):
            self.begin_block(start, panel * tiling.columns)
        # Tall tiles come first, and then any short ones. They share one copy of the epilogue.
        (tall, talls), (short, shorts) = tiling.cover(self.row_count)
        with indexer.loop(talls + shorts) as tile:
            first = self.named(tile * tall - dims.maximum(tile - talls, 0) * (tall - short), self.block_rows)
            height = tall if shorts == 0 else tall - dims.minimum(dims.maximum(tile + 1 - talls, 0), 1) * (tall - short)
            rows, left = dims.minimum(height, self.row_count - first), panel * tiling.columns
            self.prefetch_b(start, panel, first, tall)
            # The last passes over a tile each fetch a row for the epilogue. All at once, they would stall the core.
            passes = min(dims.bound(dims.product(axis.count for axis in self.blocks)) * sections, tall)
            left_to_do = sections - 1 - section - is_last * sections
            with indexer.when(passes - 1 - left_to_do), indexer.loop(dims.ceildiv(rows - left_to_do, passes)) as row:
                prefetch_row(self.frame, self._outer_index(first + row * passes + left_to_do), left, tiling.columns)
            for high, count, applies in ((tall, talls, talls - 1 - tile), (short, shorts, tile - talls)):
                if count != 0:
                    with indexer.when(0 if count == talls + shorts else applies):
                        self._tile(start, own, first, high, section * self.columns + left, width, continues, has_terms)
            with indexer.when(is_last, section + 1 - sections), indexer.loop(rows) as row:
                line, vectors = indexer.address(sums, (first + row) * tiling.columns), tiling.columns // self.k.lanes
                finish_row(self.frame, self._outer_index(first + row), left, width, line, vectors, size)

    def _tile(
        self, start: Spot, sums: Pointer, row: Dim, height: int, column: Dim, width: Dim, continues: Dim, has_terms: Dim
    ) -> None:
        indexer, lanes, no_row = self.indexer, self.k.lanes, (0,) * len(self.row_shape)
        lanes_at = [first + indexer.lane.dim for first in range(0, dims.bound(width), lanes)]
        places = [[r * self.tiling.columns + at for at in lanes_at] for r in range(height)]
        corner = indexer.address(sums, row * self.tiling.columns)
        accumulators = start_tile(indexer, corner, places, continues if self.blocks else -1)
        # A flat tile would wait for its own sums, so successive terms go to different copies of it.
        copies = min(IN_FLIGHT // (height * len(lanes_at)), self.unroll)
        chains = [accumulators, *(start_tile(indexer, corner, places, -1) for _ in range(copies - 1))]
        a_rows = [self.frame.pointers[self.a.tensor] + indexer.load(self.row_offsets, row + r) for r in range(height)]

        def multiply(spots: Sequence[Spot]) -> None:
            for spot, tile in zip(spots, cycle(chains)):
                depth = tuple(map(spot.locate, self.depth))
                vectors = [self.b_vector(depth, column, at, width) for at in lanes_at]
                along = self._a_offset(no_row, depth) - self._a_offset(no_row, (0,) * len(depth))
                for pointer, line in zip(a_rows, tile, strict=True):
                    scalar = indexer.load(pointer, along)
                    for accumulator, vector in zip(line, vectors, strict=True):
                        accumulator.value = self.multiply_add(scalar, vector, accumulator.value)

        def innermost(spots: Sequence[Spot]) -> None:
            (spot,), axis = spots, self.within[-1]
            steps = steps_of(axis, spot)
            done: Dim = 0
            for unroll in [steps] if isinstance(steps, int) and steps <= self.unroll**2 else [self.unroll, 1]:
                if (runs := (steps - done) // unroll) != 0:
                    with indexer.loop(runs) as run:
                        multiply([spot.moved(axis.symbol, done + run * unroll + step) for step in range(unroll)])
                    done += runs * unroll

        with indexer.when(has_terms):
            visit(indexer, self.within[:-1], 1, [start], innermost if self.within else multiply)
        for other in chains[1:]:
            for total, part in zip(chain(*accumulators), chain(*other), strict=True):
                total.value += part.value
        store_tile(indexer, corner, places, accumulators)

    def begin_block(self, start: Spot, left: Dim) -> None:
        """Make the block of `b` ready that begins at the depth `start` and the column `left`."""

    def b_vector(self, depth: Shape, left: Dim, at: Dim, width: Dim) -> Value:
        """The terms of `b` in the columns `at` of the panel that begins at `left`, and has `width` columns."""
        pointer = self.frame.pointers[self.b.tensor]
        return self.indexer.load(pointer, self._b_offset(depth, left + at), (width - 1 - at,))

    def prefetch_b(self, start: Spot, panel: Dim, row: Dim, height: int) -> None:
        """Each row of a task fetches its share of the block of `b` that comes next."""
        columns, indexer = self.tiling.columns, self.indexer
        size = dims.bound(dims.product(axis.count for axis in self.within)) * columns
        if size < LEAST_PREFETCHED:
            return
        depth, share = tuple(map(start.locate, self.depth)), math.ceil(size / LINE / self.block_rows)
        if share * height > LONGEST_BURST and dims.bound(self.rows) > self.block_rows:
            return  # So many lines would stall the core, and other tasks have brought them near.
        several = self.tiling.panels > 1
        section, moves = (self.section + 1) % self.sections, (self.section + 1) // self.sections
        left = section * self.columns + (panel + several * moves) * columns
        following = self._b_offset(depth, left) + (0 if several else size * moves)
        with indexer.loop(share * height) as line:
            indexer.address(self.frame.pointers[self.b.tensor], following + (row * share + line) * LINE).prefetch()

    def _outer_index(self, row: Dim) -> Shape:
        """The result's index, but for its column, in the task's `row`."""
        return self.part, *self.batch, *dims.unravel(self.named(self.first_row + row, self.rows), self.row_shape)
