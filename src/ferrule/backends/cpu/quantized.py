"""Products a @ w.T that unpack the codes of `w` in registers.

Each lane has a row of `w`, so nothing is summed across lanes, and each word that a lane loads has several terms.
The parts of `w` lie in panels of rows. With one row of `a` the product is as fast as they can be read, in one
stream that runs on from panel to panel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from ferrule.backends.cpu.epilogue import finish_row
from ferrule.backends.cpu.memory import CACHE_LINE
from ferrule.backends.cpu.rounding import RoundBlocks
from ferrule.backends.cpu.targets import Target
from ferrule.codegen.frame import Frame
from ferrule.codegen.quantized import Decoder
from ferrule.codegen.written import WrittenSchedule
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.ir.elements import Scheduled
from ferrule.ir.layout import Place
from ferrule.ir.matmul import swap
from ferrule.ir.quantized import Packing
from ferrule.ir.quantized_product import QuantizedMatMul
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import pad
from ferrule.lang import kernel as lang
from ferrule.lang.math import fma

FLOAT = DataType.FLOAT32
PANEL_VECTORS = 4
TILE_ROWS = 4
FEW_ROWS = 8  # Beyond these, it pays to dequantize a block of floats once for all rows.
BLOCKS = (32, 16)  # The lengths of the blocks in which activations may be rounded, the better first.
AHEAD = 512  # Words by which the prefetches run ahead of the codes.
TASKS, TASK_BYTES, ACTIVATION_BYTES = 64, 2**13, 2**17


@dataclass(frozen=True)
class PackedProduct(Scheduled):
    """The product of `rows` activations with the matrix whose parts are the other operands.

    The first operand is floats that cover whole groups, or with `rounding` what that made of them.
    """

    packing: Packing
    rows: Dim
    height: int
    rounding: RoundBlocks | None

    takes_epilogue = True

    def infer(self, a: TensorType, codes: TensorType, *others: TensorType) -> TensorType:
        return TensorType((self.rows, codes.shape[0]), FLOAT)

    def work(self, y: Value) -> Dim:
        return (self.rows + 3) * y.shape[1] * self.packing.length  # A code takes longer to fetch than to use.


def panel_rows(target: Target) -> int:
    """It depends on nothing else, so all plans lay a matrix out alike."""
    return PANEL_VECTORS * target.lanes


def in_panels(target: Target, packing: Packing, parts: Sequence[Value]) -> list[Value]:
    named = packing.parts(parts).present().items()
    return [Place()(x) if name == "table" else swap(Place(panel_rows(target))(swap(x))) for name, x in named]


def packed_product(target: Target, op: QuantizedMatMul, a: Value, parts: Sequence[Value]) -> Value | None:
    """`op` by the schedule of this file, if that suits it."""
    packing, rows = op.packing, a.shape[0]
    block = next((size for size in BLOCKS if packing.group_size % size == 0), None)
    rounds = op.rounds and target.byte_dot and "table" not in packing.extras and block
    if not (op.transposed and packing.is_aligned and (rounds or dims.at_most(rows, FEW_ROWS))):
        return None
    height = min(dims.bound(rows), TILE_ROWS)
    a = Place()(pad(a, (0, 0), (rows, packing.groups * packing.group_size)))
    rounding = RoundBlocks(block, 8 // packing.bits, height) if rounds and block else None
    return PackedProduct(packing, rows, height, rounding)(
        rounding(a) if rounding else a, *in_panels(target, packing, parts)
    )


class PackedSchedule(WrittenSchedule[PackedProduct]):
    """A task takes `panels` panels and `tiles` tiles of rows. A tile is as wide as its sums leave registers for."""

    def __init__(self, frame: Frame, target: Target) -> None:
        super().__init__(frame)
        self.target, self.packing = target, self.op.packing
        self.decoder, self.width = Decoder(frame, self.packing), panel_rows(target)
        self.vectors = PANEL_VECTORS if self.op.height == 1 else target.tile_vectors

        self.all_tiles = dims.ceildiv(self.op.rows, self.op.height)
        self.all_panels = dims.ceildiv(self.result.shape[1], self.width)
        self.tiles = max(ACTIVATION_BYTES // (self.op.height * self.packing.length), 1)
        row_blocks = dims.ceildiv(self.all_tiles, self.tiles)
        least = math.ceil(TASK_BYTES / (4 * self.packing.words * self.width))
        self.panels = max(dims.bound(self.all_panels * row_blocks) // TASKS, least)
        self.grid = row_blocks, dims.ceildiv(self.all_panels, self.panels)

    def task(self) -> None:
        indexer, span = self.indexer, self.vectors * self.k.lanes
        row_block, column_block = indexer.task(self.grid)
        first_tile, first_panel = row_block * self.tiles, column_block * self.panels
        with (
            indexer.loop(dims.minimum(self.panels, self.all_panels - first_panel), certain=True) as panel,
            indexer.loop(self.width // span) as part,
            indexer.loop(dims.minimum(self.tiles, self.all_tiles - first_tile), certain=True) as tile,
        ):
            self._tile(first_tile + tile, (first_panel + panel) * self.width + part * span)

    def _tile(self, tile: Dim, left: Dim) -> None:
        """The last panel has its full width in memory. What lies beyond the matrix reaches lanes that are dropped."""
        k, indexer, height = self.k, self.indexer, self.op.height
        columns = [left + vector * k.lanes + indexer.lane.dim for vector in range(self.vectors)]
        sums = [[lang.Variable(k.constant(0, FLOAT, vector=True)) for _ in columns] for _ in range(height)]
        add = self._add_integers if self.op.rounding else self._add_one_row if height == 1 else self._add_floats
        with indexer.loop(self.packing.groups) as group:
            add(sums, tile, columns, group)

        # A loop over the sums in memory keeps the code of a long epilogue short.
        (rows, count), span = self.result.shape, self.vectors * k.lanes
        kept = k.scratch(FLOAT, height * span)
        for number, total in enumerate(total for line in sums for total in line):
            (kept + number * k.lanes).store(total.value)
        with indexer.loop(dims.minimum(height, rows - tile * height)) as row:
            width = span if count % self.width == 0 else dims.maximum(dims.minimum(span, count - left), 0)
            finish_row(self.frame, (tile * height + row,), left, width, indexer.address(kept, row * span), self.vectors)

    def _words(self, columns: Sequence[Dim], word: Dim) -> list[lang.Value]:
        """Load that word of each column's row, and with one row of activations ask for those to come."""
        if self.op.height == 1:
            first = self.frame.address(self.decoder.numbers.codes, (columns[0], word))
            for line in range(0, self.width, CACHE_LINE // first.dtype.itemsize):
                (first + (AHEAD + line)).prefetch()
        return [self.decoder.word(column, word) for column in columns]

    def _add_floats(self, sums: list[list[lang.Variable]], tile: Dim, columns: Sequence[Dim], group: Dim) -> None:
        packing, height = self.packing, self.op.height
        rows = [dims.minimum(tile * height + row, self.op.rows - 1) for row in range(height)]
        scalings = [self.decoder.scaling(column, group) for column in columns]
        words = packing.group_size // packing.per_word
        with self.indexer.loop(words) as step:
            word = group * words + step
            values = map(self.decoder.values, self._words(columns, word), scalings)
            for number, weights in enumerate(zip(*values, strict=True)):
                for row, line in zip(rows, sums, strict=True):
                    term = self.frame.operand(0, (row, word * packing.per_word + number))
                    for total, weight in zip(line, weights, strict=True):
                        total.value = fma(term, weight, total.value)

    def _add_one_row(self, sums: list[list[lang.Variable]], row: Dim, columns: Sequence[Dim], group: Dim) -> None:
        """With no other row to share dequantized weights with, it is cheaper to scale a group's sum."""
        packing, none = self.packing, self.k.constant(0, FLOAT, vector=True)
        words, (plain, *dots) = packing.group_size // packing.per_word, (lang.Variable(none) for _ in [0, *columns])
        with self.indexer.loop(words) as step:
            word = group * words + step
            levels = map(self.decoder.unsigned_levels, self._words(columns, word))
            for number, weights in enumerate(zip(*levels, strict=True)):
                term = self.frame.operand(0, (row, word * packing.per_word + number))
                plain.value += term
                for dot, weight in zip(dots, weights, strict=True):
                    dot.value = fma(term, weight, dot.value)
        for total, dot, column in zip(sums[0], dots, columns, strict=True):
            centred = fma(-packing.zero, plain.value, dot.value) if packing.zero else dot.value
            total.value = self.decoder.scaling(column, group).add_to(total.value, centred, plain.value)

    def _add_integers(self, sums: list[list[lang.Variable]], tile: Dim, columns: Sequence[Dim], group: Dim) -> None:
        """Codes stay unsigned. The sum of a block's activations makes up for their zero."""
        packing, rounding, rows = self.packing, self.op.rounding, range(self.op.height)
        assert rounding is not None
        blocks, words = packing.group_size // rounding.size, rounding.size // packing.per_word
        scalings = [self.decoder.scaling(column, group) for column in columns]
        # Codes of 8 bits could overflow a sum of 16, or be taken as signed. They go in halves, the lower first.
        bits = packing.bits if self.target.byte_dot == "vnni" else min(packing.bits, 4)
        halves, mask = packing.bits // bits, 0x01010101 * (2**bits - 1)
        with self.indexer.loop(blocks) as step:
            block = group * blocks + step

            def field(row: int, number: Dim) -> lang.Value:
                return self.frame.operand(0, (tile, block, row, number))

            none = self.k.constant(0, DataType.INT32, vector=True)
            dots = {key: lang.Variable(none) for key in product(rows, range(len(columns)), range(halves))}
            # Written out for several rows, this loop makes LLVM unpack all words first, and run out of registers.
            unroll = words if len(rows) == 1 else 1
            with self.indexer.loop(words // unroll) as run:
                for word in (run * unroll + number for number in range(unroll)):
                    codes = self._words(columns, block * words + word)
                    for plane in range(8 // bits):
                        planes = [(x >> plane * bits if plane else x) & mask for x in codes]
                        for row in rows:
                            terms = field(row, word * rounding.planes + plane // halves)
                            for vector, unsigned in enumerate(planes):
                                running = dots[row, vector, plane % halves]
                                running.value = running.value.add_byte_products(unsigned, terms)
            for row, line in enumerate(sums):
                scale, plain = (field(row, rounding.words + number).bitcast(FLOAT) for number in range(2))
                for vector, (total, scaling) in enumerate(zip(line, scalings, strict=True)):
                    low, *high = (dots[row, vector, half].value.byte_products() for half in range(halves))
                    dot = (low + (high[0] << bits) if high else low).cast(FLOAT)
                    dot = fma(dot, scale, plain * -packing.zero) if packing.zero else dot * scale
                    total.value = scaling.add_to(total.value, dot, plain)
