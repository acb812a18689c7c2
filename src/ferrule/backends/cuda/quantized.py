"""Products a @ w.T with few rows of `a`, which unpack the codes of `w` in registers.

A warp takes several rows of `w`, and its lanes divide their words among them. Memory is fastest if each lane
loads four words at a time. Prefetching into the second-level cache only slows it down.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from ferrule.codegen.frame import Frame, Spot, place_of
from ferrule.codegen.quantized import Decoder
from ferrule.codegen.written import WrittenSchedule
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.ir.elements import Scheduled
from ferrule.ir.elementwise import Cast
from ferrule.ir.layout import Place
from ferrule.ir.leaves import Input
from ferrule.ir.matmul import swap
from ferrule.ir.products import source_of, unconverted
from ferrule.ir.quantized import Packing
from ferrule.ir.quantized_product import QuantizedMatMul
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import Slice, pad, reshape
from ferrule.lang import kernel as lang
from ferrule.lang.convert import from_memory
from ferrule.lang.indexing import Guards
from ferrule.lang.math import dot, spread_totals

FEW_ROWS, TILE_ROWS = 32, 4
WIDEST, WARPS_WANTED = 4, 2048  # Rows of `w` in a warp, which are fewer if that leaves too few warps.
IN_FLIGHT = 32  # Words that a lane loads before it uses any.
WORDS, HALVES = 4, 8  # What one wide load takes. A caller's own array may not be aligned for it.


@dataclass(frozen=True)
class PackedDots(Scheduled):
    """The product of activations with the matrix whose parts are the other operands, taken in runs of `run` words.

    Activations are (rows, runs, terms of a run). Those of 16 bits lie in that order, and take wide loads too. Wider
    ones would fill too many cache lines that way, so the same term of all runs is adjacent instead.
    """

    packing: Packing
    run: int

    takes_epilogue = True

    def infer(self, a: TensorType, codes: TensorType, *others: TensorType) -> TensorType:
        return TensorType((a.shape[0], codes.shape[0]), DataType.FLOAT32)

    def work(self, y: Value) -> Dim:
        return y.size * self.packing.length


def packed_dots(op: QuantizedMatMul, a: Value, parts: Sequence[Value]) -> Value | None:
    """`op` by the schedule of this file, if that suits it."""
    packing, rows = op.packing, a.shape[0]
    if not (op.transposed and packing.is_aligned and a.dtype is DataType.FLOAT32 and dims.at_most(rows, FEW_ROWS)):
        return None
    is_wide = packing.group_size % (WORDS * packing.per_word) == 0 and not isinstance(source_of(parts[0]).op, Input)
    run = WORDS if is_wide else 1
    whole, runs = (rows, packing.words * packing.per_word), (rows, packing.words // run, packing.per_word * run)
    if is_wide and _is_widened(a):
        a = reshape(_in_memory(pad(unconverted(a), (0, 0), whole)), runs)
    else:
        a = swap(Place()(swap(reshape(pad(a, (0, 0), whole), runs))))
    return PackedDots(packing, run)(a, *map(Place(), parts))


def _is_widened(a: Value) -> bool:
    """Whether `a` was 16-bit floats, in memory that is the program's own."""
    source = source_of(a)
    narrow = isinstance(source.op, Cast) and source.operands[0]
    return bool(
        narrow and narrow.dtype.is_float and narrow.dtype.bits == 16 and not isinstance(source_of(narrow).op, Input)
    )


def _in_memory(x: Value) -> Value:
    """`x` with rows that are aligned for wide loads. A part of longer rows may be that where it lies."""
    if (
        isinstance(x.op, Slice)
        and x.op.steps == (1, 1)
        and x.op.starts[1] % HALVES == x.operands[0].shape[1] % HALVES == 0
    ):
        return x.op(Place()(x.operands[0]))
    return Place()(x)


class PackedDotsSchedule(WrittenSchedule[PackedDots]):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.k.await_sources()
        self.decoder = Decoder(frame, self.op.packing)
        self.terms = self.op.run * self.op.packing.per_word
        rows, columns = self.result.shape
        height, width = min(dims.bound(rows), TILE_ROWS), WIDEST
        while width > 1 and dims.bound(dims.ceildiv(rows, height) * columns) < WARPS_WANTED * width:
            width //= 2
        self.grid = dims.ceildiv(columns, width), dims.ceildiv(rows, height)
        across, down = self.indexer.task(self.grid)
        self.top, self.left = down * height, across * width
        # Those beyond the last repeat it. The epilogue leaves them out.
        self.rows = [dims.minimum(self.top + row, rows - 1) for row in range(height)]
        self.columns = [dims.minimum(self.left + column, columns - 1) for column in range(width)]

    def task(self) -> None:
        frame, y, lane, width = self.frame, self.result, self.indexer.lane.dim, len(self.columns)
        count = len(self.rows) * width
        sums = [lang.Variable(frame.kernel.constant(0, y.dtype, vector=True)) for _ in range(count)]
        in_flight = min(max(IN_FLIGHT // (count * self.op.run), 1), frame.grid.vectors)
        self.indexer.sweep(y.operands[0].shape[1], in_flight, lambda runs: self._multiply(sums, runs))
        (total,) = spread_totals([total.value for total in sums])
        row, column = self.top + lane // width, self.left + lane % width
        guards = (count - 1 - lane, y.shape[0] - 1 - row, y.shape[1] - 1 - column)
        frame.store(frame.group.stores, [Spot(place_of(y.shape, (row, column)), guards, {frame.group.supplied: total})])

    def _multiply(self, sums: Sequence[lang.Variable], runs: Sequence[tuple[Dim, Guards]]) -> None:
        decoder, size = self.decoder, self.op.packing.group_size
        words = [[self._codes(column, at, guards) for column in self.columns] for at, guards in runs]
        scalings = [[decoder.scaling(x, at * self.terms // size, guards) for x in self.columns] for at, guards in runs]
        for (at, guards), *loaded in zip(runs, words, scalings, strict=True):
            # If a row is a single run, no read depends on the lane. So all lanes have it, and one must count it.
            alone = self.indexer.mask(guards) if self.result.operands[0].shape[1] == 1 else None
            for number, (codes, scaling) in enumerate(zip(*loaded, strict=True)):
                levels = [level for word in codes for level in decoder.levels(word)]
                for row, total in zip(self.rows, sums[number :: len(self.columns)], strict=True):
                    terms = self._activations(row, at, guards)
                    added = scaling.add_to(total.value, dot(levels, terms), reduce(add, terms))
                    total.value = added if alone is None else alone.select(added, total.value)

    def _codes(self, column: Dim, run: Dim, guards: Guards) -> list[lang.Value]:
        if self.op.run == 1:
            return [self.decoder.word(column, run, guards)]
        first = self.frame.address(self.decoder.numbers.codes, (column, run * WORDS))
        return first.load_words(1, self.indexer.mask(guards), once=True)

    def _activations(self, row: Dim, run: Dim, guards: Guards) -> list[lang.Value]:
        dtype = self.result.operands[0].dtype
        if dtype is DataType.FLOAT32:
            return [self.frame.operand(0, (row, run, term), guards) for term in range(self.terms)]
        starts = (self.frame.address(0, (row, run, first)) for first in range(0, self.terms, HALVES))
        words = [word for start in starts for word in start.load_words(self.terms // HALVES, self.indexer.mask(guards))]
        if dtype is DataType.BFLOAT16:
            return [half.bitcast(DataType.FLOAT32) for word in words for half in (word << 16, word & 0xFFFF0000)]
        return [from_memory(half.cast(DataType.UINT16), dtype) for word in words for half in (word, word >> 16)]
