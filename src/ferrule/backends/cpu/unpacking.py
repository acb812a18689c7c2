"""Products of many rows with a quantized matrix: the ordinary contraction, on one block of floats at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.backends.cpu.contraction import Contraction, panel_width
from ferrule.backends.cpu.gemm import ContractionSchedule
from ferrule.backends.cpu.quantized import in_panels
from ferrule.backends.cpu.targets import Target
from ferrule.codegen.axes import Axis
from ferrule.codegen.frame import Frame, Spot
from ferrule.codegen.quantized import Decoder
from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.ir.layout import Place
from ferrule.ir.quantized import Packing
from ferrule.ir.quantized_product import QuantizedMatMul
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import reshape
from ferrule.lang import kernel as lang
from ferrule.lang.math import transposed

BLOCK_STEP = 64  # A block's depth is a multiple of this, and so has whole words and whole vectors.


@dataclass(frozen=True, kw_only=True)
class UnpackingContraction(Contraction):
    """A `QuantizedMatMul` whose operands are in memory, with the result of a `Contraction`."""

    packing: Packing
    transposed: bool

    def infer(self, a: TensorType, b: TensorType, *others: TensorType) -> TensorType:
        return TensorType((1, a.shape[0], b.shape[0] if self.transposed else self.packing.length), a.dtype)

    def takes_sections(self, y: Value, width: Dim) -> bool:
        return False


def unpacking_product(target: Target, op: QuantizedMatMul, a: Value, parts: Sequence[Value]) -> Value | None:
    """`op` by the schedule of this file, if its tiles take whole words."""
    packing = op.packing
    if not packing.is_aligned or (not op.transposed and panel_width(target, packing.length) % packing.per_word):
        return None
    contraction = UnpackingContraction(0, 1, packing=packing, transposed=op.transposed)
    y = contraction(Place()(a), *in_panels(target, packing, parts))
    return reshape(y, y.shape[1:])


class UnpackingSchedule(ContractionSchedule):
    """Before a task's rows pass over a block of `b`, it dequantizes that block into its scratch."""

    op: UnpackingContraction

    def __init__(self, frame: Frame, target: Target) -> None:
        self.block_depth = target.depth_block // BLOCK_STEP * BLOCK_STEP
        super().__init__(frame, target)
        self.decoder = Decoder(frame, self.op.packing)
        self.block = self.k.scratch(DataType.FLOAT32, self.block_depth * self.tiling.columns)

    def divide_depth(self, most: int) -> tuple[list[Axis], list[Axis]]:
        (extent,), symbol = self.depth_shape, dims.as_symbol(self.depth[0])
        if symbol is None:
            return [], []
        whole = Axis(symbol, extent, extent)
        outer, inner = whole.split(self.block_depth)
        return ([], [whole]) if dims.at_most(extent, self.block_depth) else ([outer], [inner])

    def begin_block(self, start: Spot, left: Dim) -> None:
        indexer, packing, lanes = self.indexer, self.op.packing, self.k.lanes
        self.top = start.locate(self.depth[0])
        depth, columns = dims.minimum(self.block_depth, self.depth_shape[0] - self.top), self.tiling.columns

        def values(row: Dim, word: Dim) -> list[lang.Value]:
            """Rows beyond the last lie in its panel. What they give reaches no term, or no result."""
            scaling = self.decoder.scaling(row + indexer.lane.dim, word * packing.per_word // packing.group_size)
            return list(self.decoder.values(self.decoder.word(row + indexer.lane.dim, word), scaling))

        def store(first_term: Dim, column: Dim, vectors: Sequence[lang.Value]) -> None:
            for term, vector in enumerate(vectors):
                indexer.store(self.block, (first_term + term) * columns + column + indexer.lane.dim, vector)

        if self.op.transposed:
            with indexer.loop(dims.ceildiv(depth, packing.per_word)) as step, indexer.loop(columns // lanes) as vector:
                word = self.top // packing.per_word + step
                store(step * packing.per_word, vector * lanes, values(left + vector * lanes, word))
            return
        span = max(lanes, packing.per_word)  # The columns that are turned at a time.
        with indexer.loop(dims.ceildiv(depth, lanes)) as step, indexer.loop(columns // span) as part:
            words = ((left + part * span + at) // packing.per_word for at in range(0, span, packing.per_word))
            row, last = self.top + step * lanes, packing.words - 1
            by_column = [x for word in words for x in values(row, dims.minimum(word, last))]
            for at in range(0, span, lanes):
                store(step * lanes, part * span + at, transposed(by_column[at : at + lanes]))

    def b_vector(self, depth: Shape, left: Dim, at: Dim, width: Dim) -> lang.Value:
        return self.indexer.load(self.block, (depth[0] - self.top) * self.tiling.columns + at)

    def prefetch_b(self, start: Spot, panel: Dim, row: Dim, height: int) -> None:
        """Codes are small beside the work that they make."""
