"""Products a @ w.T with few rows of `a`, which unpack the codes of `w` in registers.

A warp takes several rows of `w`, and its lanes divide their words among them. `a` is laid out so that the terms
which meet one code of each lane's word are adjacent.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from ferrule.codegen.frame import Frame, Spot, place_of
from ferrule.codegen.quantized import Decoder
from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.ir.elements import Scheduled
from ferrule.ir.layout import Place
from ferrule.ir.matmul import swap
from ferrule.ir.quantized import Packing
from ferrule.ir.quantized_product import QuantizedMatMul
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import pad, reshape
from ferrule.lang import kernel as lang
from ferrule.lang.indexing import Guards
from ferrule.lang.math import fma, spread_totals

FEW_ROWS, TILE_ROWS = 32, 4
WIDEST, WARPS_WANTED = 4, 2048  # Rows of `w` in a warp, which are fewer if that leaves too few warps.
IN_FLIGHT = 16  # Words that a lane loads before it uses any.


@dataclass(frozen=True)
class PackedDots(Scheduled):
    """The product of activations (rows, codes in a word, words) with the matrix whose parts are the other operands."""

    packing: Packing

    takes_epilogue = True

    def infer(self, a: TensorType, codes: TensorType, *others: TensorType) -> TensorType:
        return replace(a, shape=(a.shape[0], codes.shape[0]))

    def work(self, y: Value) -> Dim:
        return y.size * self.packing.length


def packed_dots(op: QuantizedMatMul, a: Value, parts: Sequence[Value]) -> Value | None:
    """`op` by the schedule of this file, if that suits it."""
    packing, rows = op.packing, a.shape[0]
    if not (op.transposed and packing.is_aligned and dims.at_most(rows, FEW_ROWS)):
        return None
    whole = pad(a, (0, 0), (rows, packing.words * packing.per_word))
    dealt = swap(reshape(whole, (rows, packing.words, packing.per_word)))
    return PackedDots(packing)(*map(Place(), (dealt, *parts)))


def trace_packed_dots(frame: Frame) -> tuple[Dim, Dim]:
    """Trace the kernel of the frame's group. Returns its number of tasks, and its work."""
    k, indexer, group, y = frame.kernel, frame.indexer, frame.group, frame.group.scheduled
    assert y is not None and isinstance(y.op, PackedDots)
    packing, (rows, columns) = y.op.packing, y.shape
    decoder, height, width = Decoder(frame, packing), min(dims.bound(rows), TILE_ROWS), WIDEST
    while width > 1 and dims.bound(dims.ceildiv(rows, height) * columns) < WARPS_WANTED * width:
        width //= 2
    grid = dims.ceildiv(columns, width), dims.ceildiv(rows, height)
    left, top = (block * side for block, side in zip(indexer.task(grid), (width, height), strict=True))
    # Those beyond the last repeat it. The epilogue leaves them out.
    of_a = [dims.minimum(top + row, rows - 1) for row in range(height)]
    of_w = [dims.minimum(left + column, columns - 1) for column in range(width)]

    def multiply(run: Sequence[tuple[Dim, Guards]]) -> None:
        loaded = [[decoder.word(row, word, guards) for row in of_w] for word, guards in run]
        for (word, guards), words in zip(run, loaded, strict=True):
            for column, (row_of_w, codes) in enumerate(zip(of_w, words, strict=True)):
                scaling = decoder.scaling(row_of_w, word * packing.per_word // packing.group_size, guards)
                levels = list(decoder.levels(codes))
                for row, line in zip(of_a, sums, strict=True):
                    terms = [frame.operand(0, (row, number, word), guards) for number in range(packing.per_word)]
                    dot = levels[0] * terms[0]
                    for level, term in zip(levels[1:], terms[1:], strict=True):
                        dot = fma(level, term, dot)
                    line[column].value = scaling.add_to(line[column].value, dot, reduce(add, terms))

    with frame.guarded():
        zero = k.constant(0, y.dtype, vector=True)
        sums = [[lang.Variable(zero) for _ in of_w] for _ in of_a]
        indexer.sweep(packing.words, min(max(IN_FLIGHT // (width * height), 1), frame.grid.vectors), multiply)
        totals = [total.value for line in sums for total in line]
        (total,) = spread_totals(totals)
        lane = indexer.lane.dim
        row, column = top + lane // width, left + lane % width
        guards = (len(totals) - 1 - lane, rows - 1 - row, columns - 1 - column)
        frame.store(group.stores, [Spot(place_of(y.shape, (row, column)), guards, {group.supplied: total})])
    return dims.product(grid), y.op.work(y)
