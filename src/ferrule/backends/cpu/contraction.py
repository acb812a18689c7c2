"""The one primitive that the CPU's matrix products and convolutions become, and the sizes of its tiles."""

import math
from dataclasses import dataclass

from ferrule.backends.cpu.pairs import PAIR
from ferrule.backends.cpu.targets import Target
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.ir.elements import Scheduled
from ferrule.ir.layout import Place
from ferrule.ir.reductions import total
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import reshape

TASKS = 32  # Tasks that a large product is divided into, at least.
TASK_RESULTS = 16384  # Results that let a task use each operand that it fetches many times.
TASK_WORK = 2**16  # Multiply-adds that make a task worth starting.
FEW_ROWS = 256  # Up to this many, a ragged last tile is a noticeable share of the work.
WIDE_PANELS = 16  # From this many, a tall product is cut into squarer blocks, which fetch less for their work.
MOST_ROWS = 8  # Each row of a tile takes a general register for its pointer.


@dataclass(frozen=True)
class Contraction(Scheduled):
    """Sums a[batch, rows, depth] * b[batch, depth, column] over depth, where all but the last are lists of axes.

    The result is (parts, batch, rows, column). With `chunk`, each part sums that much of the first depth
    axis; otherwise there is one part. The operands may be any views in which b's columns are adjacent, so
    with windows for `a` this is a direct convolution. They hold floats, or `Pairs` of bfloat16.
    """

    batch_axes: int
    row_axes: int
    chunk: int | None = None

    takes_epilogue = True

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        outer = self.batch_axes + self.row_axes
        parts = dims.ceildiv(a.shape[outer], self.chunk) if self.chunk else 1
        return TensorType((parts, *a.shape[:outer], b.shape[-1]), sum_type(a.dtype))

    def takes_sections(self, y: Value, width: Dim) -> bool:
        b = y.operands[1].op
        return isinstance(b, Place) and width % (b.tile or 1) == 0

    def work(self, y: Value) -> Dim:
        return y.operands[0].size * y.shape[-1]


def sum_type(operands: DataType) -> DataType:
    return DataType.FLOAT32 if operands is PAIR else operands


def panel_width(target: Target, columns: Dim) -> int:
    """The columns of a register tile. It depends on nothing else, so all plans pack a weight alike."""
    vectors = min(target.tile_vectors, math.ceil(dims.bound(columns) / target.lanes))
    return target.lanes * (1 << (max(vectors, 1) - 1).bit_length())


@dataclass(frozen=True)
class Tiling:
    """A register tile has `rows` by `columns`. A task takes `tiles` of those down and `panels` across."""

    rows: int
    columns: int
    tiles: int
    panels: int
    short: bool
    """Whether a block ends in tiles of four rows. That avoids the waste of a ragged tile, but doubles the code."""

    def cover(self, rows: Dim) -> tuple[tuple[int, Dim], tuple[int, Dim]]:
        """The two heights of the tiles that cover a block of `rows`, and how many there are of each."""
        if not self.short:
            return (self.rows, dims.ceildiv(rows, self.rows)), (self.rows, 0)
        pairs = dims.ceildiv(rows, 2)
        short = dims.minimum(-pairs % 3, dims.ceildiv(pairs, 2))
        return (6, dims.maximum(pairs - 2 * short, 0) // 3), (4, short)


def choose_tiling(target: Target, batch: int, rows: int, columns: Dim, depth: int) -> Tiling:
    width = panel_width(target, columns)
    vectors = width // target.lanes
    most = min(MOST_ROWS, target.tile_rows * target.tile_vectors // vectors)

    def cycles(height: int) -> float:
        # Two multiply-adds start in a cycle and take four; a smaller tile also loads more for its work.
        return math.ceil(rows / height) * (max(height * vectors / 2, 4) + (height + vectors) / 16)

    short = most == 6 and 6 < rows <= FEW_ROWS and rows * dims.bound(columns) * depth >= 2 * TASKS * TASK_WORK
    height = most if short else min(range(most, 0, -1), key=cycles)
    all_tiles, all_panels = math.ceil(rows / height), math.ceil(dims.bound(columns) / width)
    # A task's block of `a` takes a quarter of the second-level cache, and its sums an eighth.
    tiles = min(all_tiles, max(1, target.cache_bytes // (16 * target.depth_block * height)))
    if all_tiles > 4 * tiles and all_panels >= WIDE_PANELS:
        tiles = math.ceil(tiles / 2)
    panels = min(all_panels, max(1, target.cache_bytes // (32 * tiles * height * width)))
    while batch * math.ceil(all_tiles / tiles) * math.ceil(all_panels / panels) < TASKS:
        work = tiles * height * panels * width * depth
        if work < 2 * TASK_WORK or (panels == 1 and tiles < (8 if work < 8 * TASK_WORK else 4)):
            break
        if panels > 1:
            panels //= 2
        else:
            tiles = math.ceil(tiles / 2)
    return Tiling(height, width, _even(all_tiles, tiles), _even(all_panels, panels), short)


def _even(count: int, most: int) -> int:
    """The block size that covers `count` in as few blocks as `most` does, with the last no shorter than it must be."""
    return math.ceil(count / math.ceil(count / most))


def contract(target: Target, a: Value, b: Value, batch_axes: int, row_axes: int) -> Value:
    """The contraction of `a` and `b`. A deep one with a small result is summed in parts, to have tasks enough."""
    outer: Shape = a.shape[: batch_axes + row_axes]
    results = dims.bound(dims.product(outer) * b.shape[-1])
    first, depth = dims.bound(a.shape[len(outer)]), dims.bound(dims.product(a.shape[len(outer) :]))
    # A part has to be deep enough for its sums to be small beside the operands that it reads.
    parts = min(first, TASKS * TASK_RESULTS // max(results, 1), depth // (4 * target.depth_block), TASKS)
    divides = parts > 1 and not dims.is_open(a.shape[len(outer)])
    product = Contraction(batch_axes, row_axes, math.ceil(first / parts) if divides else None)(a, b)
    return reshape(total(product, [0], window=True), product.shape[1:])
